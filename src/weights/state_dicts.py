"""State dicts whose keys do not depend on whether parts of the module were compiled."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

_COMPILED = "_orig_mod"


def clean_name(name: str) -> str:
    """A parameter's or submodule's name without the parts that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != _COMPILED) if _COMPILED in name else name


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    renamed = OrderedDict((rename(key), value) for key, value in state.items())
    if hasattr(state, "_metadata"):  # the versions of layers, by the name of the submodule
        renamed._metadata = _renamed(state._metadata, rename)  # type: ignore[attr-defined]
    return renamed


def clean_state_dict(module: nn.Module) -> dict[str, Any]:
    """The module's state dict with clean names."""
    return _renamed(module.state_dict(), clean_name)


def load_clean_state_dict(module: nn.Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    """Load a state dict, whichever of its writer and `module` had compiled parts."""
    # Inner names come later, so they replace those of the wrappers around them.
    owners = {clean_name(name): name for name, _ in module.named_modules(remove_duplicate=False)}

    def rename(key: str) -> str:
        key = clean_name(key)
        owner, _, leaf = key.rpartition(".")
        return owners.get(key) or (f"{owners[owner]}.{leaf}" if owner and owner in owners else key)

    return module.load_state_dict(_renamed(state, rename), strict=strict)
