"""Which parameters are frozen and which layers are in training mode, where that has changed during a run."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ...weights.state_dicts import clean_name

Switches = dict[str, bool]


def trainable(module: Any) -> Switches:
    """Whether each parameter is trained. A toggled optimizer freezes others only for the moment."""
    toggled = module._requires_grad_before_toggle
    return {clean_name(name): toggled.get(each, each.requires_grad) for name, each in module.named_parameters()}


def modes(module: nn.Module) -> Switches:
    """Whether each layer is in training mode."""
    return {clean_name(name): layer.training for name, layer in module.named_modules()}


def changed(now: Switches, before: Switches) -> Switches:
    """Only these are saved, so that what a new script freezes from the start stays frozen."""
    return {name: value for name, value in now.items() if before.get(name, value) != value}


def set_switches(module: nn.Module, trainable: Mapping[str, bool], modes: Mapping[str, bool]) -> None:
    """Set those that are named."""
    for name, parameter in module.named_parameters():
        if (is_trained := trainable.get(clean_name(name))) is not None:
            parameter.requires_grad = is_trained
    for name, layer in module.named_modules():
        layer.training = modes.get(clean_name(name), layer.training)
