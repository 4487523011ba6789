"""State dicts whose keys do not depend on whether parts of the module were compiled."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..integrations.bitsandbytes import is_scale_key, load_scales, quantized_layers
from ..integrations.compiler import COMPILED_CHILD
from ..integrations.modules import renamed_state_dict


def clean_name(name: str) -> str:
    """A parameter's or submodule's name without the parts that `torch.compile` adds."""
    if COMPILED_CHILD not in name:
        return name
    return ".".join(part for part in name.split(".") if part != COMPILED_CHILD)


def clean_state_dict(module: nn.Module) -> dict[str, Any]:
    """The module's state dict with clean names."""
    return renamed_state_dict(module.state_dict(), clean_name)


def load_clean_state_dict(module: nn.Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    """Load a state dict, whichever of its writer and `module` had compiled parts."""
    # Inner names come later, so they replace those of the wrappers around them.
    owners = {clean_name(name): name for name, _ in module.named_modules(remove_duplicate=False)}

    def rename(key: str) -> str:
        key = clean_name(key)
        owner, _, leaf = key.rpartition(".")
        return owners.get(key) or (f"{owners[owner]}.{leaf}" if owner and owner in owners else key)

    renamed = renamed_state_dict(state, rename)
    _load_scales(module, renamed)
    return module.load_state_dict(renamed, strict=strict)


def _load_scales(module: nn.Module, state: dict[str, Any]) -> None:
    """Take the scales of quantized layers out of the state dict, and give them to those."""
    layers = {clean_name(path): layer for path, layer in quantized_layers(module)}
    if not layers:
        return
    scales: dict[str, dict[str, Any]] = {}
    for key in list(state):
        path, found, rest = clean_name(key).rpartition(".weight.")
        name = f"weight.{rest}"
        if not found:
            path, _, name = rest.rpartition(".")
        if path in layers and is_scale_key(name):
            scales.setdefault(path, {})[name] = state.pop(key)
    for path, of_layer in scales.items():
        load_scales(layers[path], of_layer)
