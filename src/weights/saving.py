"""`save_weights`: gathering a module tensor by tensor, and writing it file by file."""

import ctypes
import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import MisconfigurationException
from ..integrations.dtensor import Region, is_sharded
from ..plugins.io.sharded_checkpoint import StoredTensor
from ..plugins.io.weight_folder import WeightFolder, into_files
from ..utils.shards import gather_whole, is_partial, source_rank
from ..utils.sizes import byte_count
from ..utils.storage import Path
from .layout import Layout, layout_of, module_in, named_tensors
from .writers import Writers

DEFAULT_FILE_SIZE = "2GB"

_LARGE_TENSOR = 1 << 20
_MOST_SLABS = 8


def save_weights(
    module: nn.Module,
    path: Path,
    *,
    dtype: torch.dtype | None = None,
    max_file_size: float | str = DEFAULT_FILE_SIZE,
    merge: bool = False,
) -> None:
    """Write a module's weights as a folder of safetensors files, with its Hugging Face config if it has one.

    Every rank has to call this, in a hook between steps or after the run. Rank zero writes, and holds one file's
    tensors at a time. Weights that the folder holds already are replaced in one step, and its other files stay.

    Args:
        module: Any module. Of one that `peft` has wrapped, the active adapter is written.
        path: A local folder.
        dtype: What floating-point tensors are converted to. By default they stay as they are.
        max_file_size: The bytes of tensors in one file, such as `"500MB"`. A larger tensor gets a file of its own.
        merge: For a `peft` model, write the base with the LoRA added in, which loads without `peft`.
    """
    module = module_in(module, "save_weights")
    tensors = named_tensors(module)
    layout = layout_of(module, tensors, merge)
    if layout.stem == "adapter_model":
        kept = {id(tensors[key]) for key in layout.names.values()}
        if lost := [name for name, each in module.named_parameters() if each.requires_grad and id(each) not in kept]:
            raise MisconfigurationException(
                f"{lost[:8]} are trained, but are no part of the adapter, so {path} would lack them. Pass "
                "merge=True, name their layers in the adapter's modules_to_save, or freeze them to leave them out."
            )
    write_weights(layout, tensors, path, dtype, max_file_size, Writers.of_this_run(path))


def write_weights(
    layout: Layout,
    tensors: Mapping[str, Any],
    path: Path,
    dtype: torch.dtype | None,
    max_file_size: float | str,
    writers: Writers,
) -> None:
    """Write the folder from a state dict, whose tensors may be sharded or still in storage."""
    _check(layout, tensors, dtype)
    most_bytes = byte_count(max_file_size, "max_file_size")
    sources = {name: tensors[key] for name, key in layout.names.items()}
    dtypes = {name: dtype if dtype and each.is_floating_point() else each.dtype for name, each in sources.items()}
    sizes = {name: each.numel() * dtypes[name].itemsize for name, each in sources.items()}
    files = into_files(sizes, most_bytes if layout.stem == "model" else math.inf)  # peft reads no index
    writers.meet(must_all_come=any(is_partial(tensors[key]) for key in _keys(layout)))
    folder: Any = None

    def start() -> None:
        nonlocal folder
        folder = WeightFolder(path, layout.stem, len(files))

    def add(file: dict[str, Tensor], name: str, slab: Region, whole: list[Tensor]) -> None:
        update = layout.updates.get(layout.names[name])
        value = _merged(whole[0], whole[1], whole[2], *update[2:]) if update else whole[0]
        if name not in file:
            file[name] = torch.empty(sources[name].shape, dtype=dtypes[name], device="cpu")
        _convert(name, value, file[name][slab])

    try:
        writers.on_rank_zero(start)
        for number, names in enumerate(files):
            file: dict[str, Tensor] = {}
            for name in names:
                factors = layout.updates.get(layout.names[name], ())[:2]
                for slab in [()] if factors else _slabs(sources[name], most_bytes):
                    whole = [_whole(sources[name], slab), *(_whole(tensors[key]) for key in factors)]
                    writers.on_rank_zero(add, file, name, slab, whole, tells=False)
                    del whole
                    if sizes[name] >= _LARGE_TENSOR:
                        _return_freed_memory()
            writers.on_rank_zero(lambda: folder.write(number, file))  # noqa: B023
        by_size = sorted((name for name in sizes if dtypes[name].is_floating_point), key=sizes.__getitem__)
        writers.on_rank_zero(lambda: folder.finish(layout.texts_for(dtypes[by_size[-1]] if by_size else None)))
    except BaseException:
        if folder is not None:
            folder.abandon()
        raise


def _keys(layout: Layout) -> list[str]:
    return [*layout.names.values(), *(key for update in layout.updates.values() for key in update[:2])]


def _check(layout: Layout, tensors: Mapping[str, Any], dtype: Any) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise MisconfigurationException(f"dtype={dtype!r} is not valid. Give a float type, such as torch.bfloat16.")
    if not layout.names:
        raise MisconfigurationException("The module has no weights to save.")
    for key in _keys(layout):
        if not isinstance(tensors[key], Tensor) or tensors[key].layout != torch.strided:
            raise MisconfigurationException(f"{key} is no dense tensor, which is all that a safetensors file holds.")
        if tensors[key].is_meta or nn.parameter.is_lazy(tensors[key]):
            raise MisconfigurationException(f"{key} has no values yet. Save the module once a strategy has placed it.")


def _slabs(tensor: Any, file_size: float) -> list[Region]:
    """The regions to gather a tensor in. Gathering takes twice the result's memory, on every rank."""
    if not is_sharded(tensor) or source_rank(tensor) is not None:  # a pipeline's other stages do not know its split
        return [()]
    split = {getattr(each, "dim", None) for each in tensor.placements}
    dimension = next((each for each in range(tensor.ndim) if each not in split), None)
    count = min(math.ceil(_MOST_SLABS * tensor.numel() * tensor.dtype.itemsize / file_size), _MOST_SLABS)
    if dimension is None or count < 2:
        return [()]
    length = tensor.size(dimension)
    step = math.ceil(tensor.size(dimension) / count)
    return [(*[slice(None)] * dimension, slice(start, start + step)) for start in range(0, length, step)]


def _whole(tensor: Tensor, slab: Region = ()) -> Tensor:
    if slab:
        return gather_whole(tensor.detach()[slab].contiguous())
    if isinstance(tensor, StoredTensor):
        return tensor.read()  # any other use would keep it in memory
    if is_partial(tensor):
        return gather_whole(tensor)
    return tensor.detach()


def _return_freed_memory() -> None:
    """glibc keeps what gathered tensors leave behind, which comes to several files' worth."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def _merged(weight: Tensor, b: Tensor, a: Tensor, scale: float, is_transposed: bool) -> Tensor:
    exact = torch.promote_types(weight.dtype, torch.float32)
    with torch.autocast("cpu", enabled=False):
        update = b.to("cpu", exact) @ a.to("cpu", exact) * scale
    return weight.to("cpu", exact) + (update.T if is_transposed else update)


def _convert(name: str, value: Tensor, target: Tensor) -> None:
    target.copy_(value)
    can_overflow = target.dtype == torch.float16 != value.dtype
    if can_overflow and target.isinf().sum() > value.isinf().sum().cpu():
        raise MisconfigurationException(f"{name} has values too large for {target.dtype}. Save it as torch.bfloat16.")
