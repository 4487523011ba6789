"""`load_weights`: matching a module's tensors with those of a source."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from ..errors import CheckpointError, MisconfigurationException
from ..integrations.transformers import outdated_key_patterns
from ..plugins.io.weight_files import StoredWeight, find_weights
from ..utils.libraries import check_built_empty
from ..utils.messages import nearest
from ..utils.storage import Path
from . import adapters
from .layout import module_in, named_tensors
from .meta_init import direct_tensors
from .plan import Planned, read_share, set_planned
from .state_dicts import clean_name
from .unfilled import fill_skipped, forget_skipped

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
) -> None:
    """Give a module pretrained weights. Every rank has to call this.

    Names and shapes are checked now. Tensors on the meta device are filled when a strategy places the module, and all
    others at once. A rank reads only the part of each tensor that it holds.

    Args:
        module: Any module. For one that `peft` has wrapped, the source is an adapter.
        source: A safetensors file, a folder with one or with an index of several, or a model's name on the hub.
        new: The tensors or submodules that keep their own initialisation, as names or patterns with `*`.
        unused: In the same way, the source's tensors for which the module has no place.
        rename: Turns a name in the source into the module's. `unused` goes by its results.
        revision: The branch, tag or commit on the hub.
    """
    module = module_in(module, "load_weights")
    check_built_empty(module)
    if not reads_weights.get():
        return
    stored = _renamed(find_weights(source, revision), rename)
    tensors = named_tensors(module)
    if adapters.is_peft_model(module):
        tensors = {name: tensors[key] for name, key in adapters.names_in_file(module, tensors).items()}
    elif rename is None:
        stored = _renamed(stored, _base_prefix_rule(module, tensors, stored))
    left_new = _chosen("new", new, tensors, "the module")
    left_out = _chosen("unused", unused, stored, str(source))
    # Older files hold tables, such as positions, that their models now compute or do without.
    computed = {clean_name(name) for name, _ in module.named_buffers(remove_duplicate=False)} - tensors.keys()
    outdated = outdated_key_patterns(module)
    computed |= {name for name in stored.keys() - tensors.keys() if any(re.search(each, name) for each in outdated)}
    skipped = left_new | left_out | computed
    stored = {name: each for name, each in stored.items() if name not in skipped}
    matched = _matched(module, {name: each for name, each in tensors.items() if name not in left_new}, stored, source)
    for name in left_new:
        if isinstance(tensors[name], Tensor) and tensors[name] in matched:
            raise MisconfigurationException(
                f"{name} is in `new`, but is tied to {matched[tensors[name]].name}, which is loaded. Name both, or "
                "untie them."
            )
    forget_skipped(matched)
    for tensor, weight in matched.items():
        if not tensor.is_meta:
            read_share(weight, tensor)
    for owner in module.modules():
        for _, name, tensor in direct_tensors(owner):
            if tensor in matched:
                set_planned(owner, name, Planned(matched[tensor]) if tensor.is_meta else None)
    fill_skipped(module)


def _renamed(stored: dict[str, StoredWeight], rename: Callable[[str], str] | None) -> dict[str, StoredWeight]:
    renamed: dict[str, StoredWeight] = {}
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
    module: nn.Module, tensors: dict[str, Any], stored: dict[str, StoredWeight], source: Path
) -> dict[Tensor, StoredWeight]:
    """The stored values for each tensor. It raises unless both sides fit together entirely."""
    own = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        if id(tensor) not in own or nn.parameter.is_lazy(tensor):
            raise MisconfigurationException(
                f"{name} is no parameter or buffer with a shape, so it cannot be loaded in place. Name it in `new`."
            )
        names[tensor].append(name)
    matched: dict[Tensor, StoredWeight] = {}
    missing = []
    unlike = []
    for tensor, tied in names.items():
        if not (found := [name for name in tied if name in stored]):
            missing.append(tied[0])
        elif faults := [fault for name in found if (fault := _difference(name, tensor, stored[name]))]:
            unlike += faults
        elif other := next((name for name in found[1:] if not stored[name].equals(stored[found[0]])), None):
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


def _difference(name: str, tensor: Tensor, stored: StoredWeight) -> str | None:
    if stored.shape != tuple(tensor.shape):
        return f"{name} has the shape {stored.shape} there and {tuple(tensor.shape)} here"
    if stored.is_float != (tensor.is_floating_point() or tensor.is_complex()):
        return f"{name} holds {'floats' if stored.is_float else 'integers'} there and {tensor.dtype} here"
    return None


def _listed(items: list[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")
