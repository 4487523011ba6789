"""`save_weights`: gathering a module tensor by tensor, and writing it file by file."""

import ctypes
import math
import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import MisconfigurationException
from ..integrations.dtensor import Region, is_sharded
from ..integrations.weight_conversions import as_in_files, is_pretrained_model
from ..plugins.io.sharded_checkpoint import StoredTensor
from ..plugins.io.weight_folder import WeightFolder, into_files
from ..utils.casting import overflows
from ..utils.shards import gather_whole, is_partial, source_rank
from ..utils.sizes import byte_count
from ..utils.storage import Path, absolute, is_local
from .adapters import is_peft_model
from .file_tensors import file_tensors
from .layout import Layout, layout_of, module_in, named_tensors
from .quantized import quantized_keys, with_dense_weights
from .sources import source_folders
from .writers import Writers

DEFAULT_FILE_SIZE = "2GB"

_LARGE_TENSOR = 1 << 20
_MOST_SLABS = 8
_DENSE = torch.contiguous_format


def save_weights(
    module: nn.Module,
    path: Path,
    *,
    dtype: torch.dtype | None = None,
    max_file_size: float | str = DEFAULT_FILE_SIZE,
    merge: bool = False,
) -> None:
    """Write a module's weights as a folder of safetensors files, as `save_pretrained` would if the module has that.

    Every rank has to call this, in a hook between steps or after the run. Rank zero writes, and holds one file's
    tensors at a time. Weights that the folder holds already are replaced in one step, and its other files stay.

    Args:
        module: Any module. Of one that `peft` has wrapped, the active adapter is written.
        path: A local folder. Rank zero's counts.
        dtype: What floating-point tensors are converted to. By default they stay as they are.
        max_file_size: The bytes of tensors in one file, such as `"500MB"`. A larger tensor gets a file of its own.
        merge: For a `peft` model, write the base with the LoRA added in, which loads without `peft`.
    """
    module = module_in(module, "save_weights")
    tensors = named_tensors(module)
    if merge:
        tensors = with_dense_weights(module, tensors)
    layout = layout_of(module, tensors, merge)
    if dtype is not None and not merge and not quantized_keys(module).isdisjoint(layout.names.values()):
        raise MisconfigurationException(
            f"The model is quantized, so its weights cannot be converted to {dtype}. Remove dtype."
        )
    model: Any = module.get_base_model() if is_peft_model(module) else module  # type: ignore[operator]
    if layout.stem == "adapter_model" or not is_pretrained_model(model):
        model = None
    # Adapters, and checkpoints under save_trained_only, hold nothing of a frozen weight.
    has_base = not all(each.requires_grad for each in module.parameters())
    bases = source_folders(module) if has_base else set()
    writers = Writers.of_this_run(sys._getframe(1))
    write_weights(layout, tensors, path, dtype, max_file_size, writers, model, bases)


def write_weights(
    layout: Layout,
    tensors: Mapping[str, Any],
    path: Path,
    dtype: torch.dtype | None,
    max_file_size: float | str,
    writers: Writers,
    model: nn.Module | None,
    bases: Collection[str],
) -> None:
    """Write the folder from a state dict, whose tensors may be sharded or still in storage.

    Args:
        model: The model of transformers whose conversions apply, if there is one. It needs no weights.
        bases: The real paths of the folders that must stay as they are.
    """
    _check(layout, tensors, dtype)
    most_bytes = byte_count(max_file_size, "max_file_size")
    gatherer = _Gatherer(layout, tensors, dtype, most_bytes, writers)
    outputs = file_tensors(model, {name: tuple(tensors[key].shape) for name, key in layout.names.items()})
    dtypes = {name: gatherer.dtype_of(each.inputs[0]) for name, each in outputs.items()}
    sizes = {name: math.prod(each.shape) * dtypes[name].itemsize for name, each in outputs.items()}
    files = into_files(sizes, math.inf if layout.stem == "adapter_model" else most_bytes)  # peft reads no index
    writers.meet(must_all_come=any(is_partial(tensors[key]) for key in _keys(layout)))
    folder: Any = None

    def start() -> None:
        nonlocal folder
        if is_local(path) and os.path.realpath(absolute(path)) in bases:
            raise MisconfigurationException(
                f"{path} holds the base of this model, which its adapters and checkpoints may need. Name another "
                "folder."
            )
        folder = WeightFolder(path, layout.stem, len(files), layout.texts)

    # On rank zero: the files' tensors that have been made, and are not written yet.
    ready: dict[str, Tensor] = {}

    def make(name: str, inputs: dict[str, Tensor]) -> None:
        if model is not None and outputs[name].is_computed:
            # Copies, as the parts of one tensor would share its memory.
            ready.update({key: each.clone(memory_format=_DENSE) for key, each in as_in_files(model, inputs).items()})
        else:
            (ready[name],) = inputs.values()

    def write(number: int, names: list[str]) -> None:
        folder.write(number, {name: ready.pop(name) for name in names})

    try:
        writers.on_rank_zero(start)
        latest_inputs = None
        for number, names in enumerate(files):
            for name in names:
                if outputs[name].inputs != latest_inputs:
                    latest_inputs = outputs[name].inputs
                    writers.on_rank_zero(
                        make, name, {each: gatherer.gather(each) for each in latest_inputs}, tells=False
                    )
            writers.on_rank_zero(write, number, names)
        by_size = sorted((name for name in sizes if dtypes[name].is_floating_point), key=sizes.__getitem__)
        writers.on_rank_zero(lambda: folder.finish(layout.texts_for(dtypes[by_size[-1]] if by_size else None)))
    except BaseException:
        if folder is not None:
            folder.abandon()
        raise
    writers.leave()


class _Gatherer:
    """Brings one tensor of the exported model after the other to rank zero's host. Every rank takes part."""

    def __init__(
        self, layout: Layout, tensors: Mapping[str, Any], dtype: torch.dtype | None, file_size: float, writers: Writers
    ) -> None:
        self._layout = layout
        self._tensors = tensors
        self._dtype = dtype
        self._file_size = file_size
        self._writers = writers

    def dtype_of(self, name: str) -> torch.dtype:
        source: Tensor = self._tensors[self._layout.names[name]]
        if self._dtype is not None and source.is_floating_point():
            return self._dtype
        return source.dtype

    def gather(self, name: str) -> Tensor:
        """Other ranks get an empty tensor."""
        key = self._layout.names[name]
        source = self._tensors[key]
        changes = self._layout.changes
        others = {each: _whole(self._tensors[each]) for each in changes.keys_for(key)}
        shape = source.shape if self._writers.is_rank_zero else (0,)
        target = torch.empty(shape, dtype=self.dtype_of(name), device="cpu")

        def put(slab: Region, values: Tensor) -> None:
            if others:
                values = changes.apply(key, values, others)
            if overflows(values, target.dtype):
                raise MisconfigurationException(
                    f"{name} has values too large for {target.dtype}. Save it as torch.bfloat16."
                )
            target[slab].copy_(values)

        for slab in [()] if others else _slabs(source, self._file_size):
            self._writers.on_rank_zero(put, slab, _whole(source, slab), tells=False)
            if source.numel() * target.element_size() >= _LARGE_TENSOR:
                _return_freed_memory()
        return target


def _keys(layout: Layout) -> list[str]:
    return [each for key in layout.names.values() for each in (key, *layout.changes.keys_for(key))]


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
