"""`load_weights`: matching a module's tensors with those of a source."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, MisconfigurationException
from ..integrations.transformers import outdated_key_patterns, unsaved_keys
from ..integrations.weight_conversions import is_pretrained_model
from ..plugins.io.weight_files import StoredWeight, find_weights, reading_weights
from ..utils.libraries import check_built_empty
from ..utils.messages import nearest, rank_zero_info
from ..utils.storage import Path
from . import adapters
from .awaiting import ResizeEmbeddings, await_values
from .converted import Weight, files_weights, in_models_terms, read_whole
from .layout import module_in, named_tensors
from .meta_init import direct_tensors
from .plan import Planned, read_share, set_planned
from .sources import check_adapter_config, note_source, take_generation_config
from .state_dicts import clean_name
from .unfilled import fill_skipped, forget_skipped

W = TypeVar("W", bound=Weight)

_MOST_LISTED = 8

reads_weights = ContextVar("reads_weights", default=True)
"""An estimate turns it off, as it needs no values and should start no download."""


def load_weights(
    module: nn.Module,
    source: Path,
    *,
    new: str | Iterable[str] = (),
    unused: str | Iterable[str] = (),
    rename: Callable[[str], str] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> None:
    """Give a module pretrained weights. Every rank has to call this.

    Names and shapes are checked now. Tensors on the meta device are filled when a strategy places the module, and all
    others at once. A rank reads only the part of each tensor that it holds. A model of transformers or diffusers
    gets what `from_pretrained` would give it.

    Args:
        module: Any module. For one that `peft` has wrapped, the source is an adapter.
        source: A safetensors file, a folder with one or with an index of several, or a model's name on the hub.
        new: The tensors or submodules that keep their own initialisation, as names or patterns with `*`.
        unused: In the same way, the source's tensors for which the module has no place.
        rename: Turns a name in the source into another, before a library's own conversions. `unused` goes by that.
        revision: The branch, tag or commit on the hub.
        subfolder: The folder inside the source that has the weights, such as a diffusion pipeline's `"unet"`.
    """
    module = module_in(module, "load_weights")
    check_built_empty(module)
    if not reads_weights.get():
        return
    in_files = _renamed(find_weights(source, revision, subfolder), rename)
    if not in_files:
        raise CheckpointError(f"{source} holds no tensors.")
    any_weight = next(iter(in_files.values()))
    tensors = named_tensors(module)
    stored: dict[str, Weight]
    if adapters.is_peft_model(module):
        check_adapter_config(module.active_peft_config, any_weight)
        tensors = adapters.tensors_for_file(module, tensors, in_files)
        stored = dict(in_files)
    else:
        stored = in_models_terms(module, in_files)
        if rename is None and not is_pretrained_model(module):
            stored = _renamed(stored, _base_prefix_rule(module, tensors, stored))

    left_new = _chosen("new", new, tensors, "the module") | _computed_by_model(module, tensors, stored)
    left_out = _chosen("unused", unused, {*stored, *in_files}, str(source)) | _not_needed(module, tensors, stored)
    stored = {name: each for name, each in stored.items() if name not in left_new and name not in left_out}
    matched = _matched(module, {name: each for name, each in tensors.items() if name not in left_new}, stored, source)
    _check_scales(matched, in_files)
    for name in left_new:
        if isinstance(tensors[name], Tensor) and tensors[name] in matched:
            raise MisconfigurationException(
                f"{name} is in `new`, but is tied to {matched[tensors[name]].name}, which is loaded. Name both, or "
                "untie them."
            )

    if not adapters.is_peft_model(module):
        take_generation_config(module, any_weight)
        note_source(module, any_weight)
    _fill_or_plan(module, matched)


def _fill_or_plan(module: nn.Module, matched: dict[Tensor, Weight]) -> None:
    forget_skipped(matched)
    plans: dict[Tensor, Planned] = {}
    buffers: dict[Tensor, Tensor] = {}
    with reading_weights():
        for tensor, weight in matched.items():
            if not tensor.is_meta:
                read_share(weight, tensor)
            elif isinstance(tensor, nn.Parameter):
                plans[tensor] = Planned(weight)
                await_values(tensor, plans[tensor])
            else:  # no strategy shards a buffer
                buffers[tensor] = read_whole(weight, tensor.dtype)
    for owner in module.modules():
        for holder, name, tensor in direct_tensors(owner):
            if tensor in matched:
                set_planned(owner, name, plans.get(tensor))
                holder[name] = buffers.get(tensor, tensor)
        if plans and hasattr(type(owner), "resize_token_embeddings"):
            vars(owner)["resize_token_embeddings"] = ResizeEmbeddings(owner)
    fill_skipped(module)


def _computed_by_model(module: nn.Module, tensors: Mapping[str, Any], stored: Mapping[str, Weight]) -> set[str]:
    """The tensors that the model's library leaves out of its files, such as tables of sines."""
    loaded = {id(tensors[name]) for name in stored if name in tensors}
    return {name for name in unsaved_keys(module) if name in tensors and id(tensors[name]) not in loaded}


def _not_needed(module: nn.Module, tensors: Mapping[str, Any], stored: Mapping[str, Weight]) -> set[str]:
    """The source's tensors that a model is known to have no place for."""
    extra = stored.keys() - tensors.keys()
    # Older files hold tables, such as positions, that their models now compute or do without.
    computed = {clean_name(name) for name, _ in module.named_buffers(remove_duplicate=False)}
    patterns = outdated_key_patterns(module)
    outdated = {name for name in extra if name in computed or any(re.search(each, name) for each in patterns)}
    heads = set()
    if is_pretrained_model(module):
        heads = _of_other_heads(module, tensors, stored, extra - outdated)
    if heads:
        rank_zero_info(f"{type(module).__name__} leaves out the source's {_listed(sorted(heads))}.")
    return outdated | heads


def _of_other_heads(model: Any, own: Iterable[str], stored: Mapping[str, Weight], extra: set[str]) -> set[str]:
    """A source may have been trained for another task. All of its base model has to be used, but for a pooler."""
    base = f"{model.base_model_prefix}."
    has_prefix = any(each.name.startswith(base) for weight in stored.values() for each in files_weights(weight))
    own_parts = {name.partition(".")[0] for name in own}
    heads = set()
    for name in extra:
        part = name.removeprefix(base).partition(".")[0]
        if part == "pooler" or (has_prefix and not name.startswith(base) and (part not in own_parts or part == "cls")):
            heads.add(name)
    return heads


def _check_scales(matched: Mapping[Tensor, Weight], in_files: Mapping[str, StoredWeight]) -> None:
    """Weights in float8 are stored divided by a scale."""
    scales = {name.rpartition(".")[0]: name for name in in_files if "scale" in name.rpartition(".")[2]}
    for tensor, weight in matched.items():
        for stored in files_weights(weight):
            scale = scales.get(stored.name.rpartition(".")[0])
            if stored.is_float8 and tensor.element_size() > 1 and scale is not None:
                raise CheckpointError(
                    f"{stored.name} is quantized to float8, and is wrong without {scale}. Load a source that is not "
                    "quantized, or use from_pretrained."
                )


def _renamed(stored: dict[str, W], rename: Callable[[str], str] | None) -> dict[str, W]:
    renamed: dict[str, W] = {}
    for name, each in stored.items():
        if not isinstance(new := rename(name) if rename else name, str):
            raise MisconfigurationException(f"rename gave {new!r} for {name}. Return a name; see also `unused`.")
        if renamed.setdefault(new, each) is not each:
            raise MisconfigurationException(f"rename gave {new!r} for both {renamed[new].name} and {name}.")
    return renamed


def _base_prefix_rule(module: nn.Module, own: Iterable[str], stored: Iterable[str]) -> Callable[[str], str] | None:
    """A Hugging Face model with a head has its base under a prefix, which the base by itself has not."""
    if not (base := getattr(module, "base_model_prefix", "")):
        return None
    is_here, is_there = (any(name.startswith(f"{base}.") for name in names) for names in (own, stored))
    if is_here == is_there or not set(own).isdisjoint(stored):
        return None
    if is_here:
        return lambda name: f"{base}.{name}"
    return lambda name: name.removeprefix(f"{base}.")


def _chosen(argument: str, patterns: str | Iterable[str], names: Iterable[str], where: str) -> set[str]:
    chosen: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise MisconfigurationException(f"`{argument}` takes names, but got a {type(pattern).__name__}.")
        if not (found := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            raise MisconfigurationException(
                f"{argument}={pattern!r} matches nothing in {where}.{nearest(pattern, names)}"
            )
        chosen |= found
    return chosen


def _matched(
    module: nn.Module, tensors: dict[str, Any], stored: dict[str, Weight], source: Path
) -> dict[Tensor, Weight]:
    """The stored values for each tensor. It raises unless both sides fit together entirely."""
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        if id(tensor) not in own or nn.parameter.is_lazy(tensor):
            raise MisconfigurationException(
                f"{name} is no parameter or buffer with a shape, so it cannot be loaded in place. Name it in `new`."
            )
        names[tensor].append(name)
    matched: dict[Tensor, Weight] = {}
    missing = []
    unlike = []
    for tensor, tied in names.items():
        if not (found := [name for name in tied if name in stored]):
            missing.append(tied[0])
        elif faults := [fault for name in found if (fault := _difference(name, tensor, stored[name]))]:
            unlike += faults
        elif other := next((name for name in found[1:] if not _are_equal(stored[name], stored[found[0]])), None):
            unlike.append(f"{found[0]} and {other} differ there, and are tied here")
        else:
            matched[tensor] = stored[found[0]]
    extra = [name for name in stored if name not in tensors]
    lines = [
        f"{title}: {_listed(items)}. {advice}"
        for title, items, advice in (
            ("Missing from it", missing, "To keep their own initialisation, name them in `new`."),
            ("Not in the module", extra, "To leave them out, name them in `unused`; or pass `rename`."),
            ("Different", unlike, "Build the module as it was saved, or name them in `new`."),
        )
        if items
    ]
    if lines and any(".base_layer." in name for name in map(str, dict(module.named_parameters()))):
        lines.append("Load a base model before peft wraps it.")
    if lines:
        raise CheckpointError("\n".join([f"{source} does not match this {type(module).__name__}.", *lines]))
    return matched


def _are_equal(first: Weight, second: Weight) -> bool:
    if isinstance(first, StoredWeight) and isinstance(second, StoredWeight):
        return first.equals(second)
    return torch.equal(read_whole(first, torch.float32), read_whole(second, torch.float32))


def _difference(name: str, tensor: Tensor, stored: Weight) -> str | None:
    if stored.shape != tuple(tensor.shape):
        return f"{name} has the shape {stored.shape} there and {tuple(tensor.shape)} here"
    if stored.is_float != (tensor.is_floating_point() or tensor.is_complex()):
        return f"{name} holds {'floats' if stored.is_float else 'integers'} there and {tensor.dtype} here"
    return None


def _listed(items: list[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")
