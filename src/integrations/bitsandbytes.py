"""The quantized layers of `bitsandbytes`. Their scales are in the state dict, but are no parameters or buffers."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_OF_8_BIT = ("SCB", "weight_format")


def quantized_layers(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """With their names."""
    library = sys.modules.get("bitsandbytes.nn")
    if library is not None:
        for name, layer in root.named_modules():
            if isinstance(layer, (library.Linear4bit, library.Linear8bitLt)):
                yield name, layer


def is_8_bit(layer: nn.Module) -> bool:
    """Or else it is 4-bit."""
    return isinstance(layer, sys.modules["bitsandbytes.nn"].Linear8bitLt)


def prepare_for_sharding(layer: Any, gathered_dtype: torch.dtype | None) -> bool:
    """Returns whether the layer's weight can be sharded, and then be gathered in that dtype."""
    if is_8_bit(layer):  # it keeps a reference of its own to the weight's memory
        return False
    if layer.weight.is_floating_point() and gathered_dtype not in (None, layer.weight.dtype):
        return False  # the floats are only a container for its bits
    # On some CPUs it would rearrange the gathered weight once, and take all later ones for rearranged.
    layer.support_avx512bf16_for_cpu = False
    return True


def is_scale_key(name: str) -> bool:
    """Whether a key of a layer's own state dict is part of how its weight is quantized."""
    return name.startswith("weight.") or name in _OF_8_BIT


def load_scales(layer: Any, scales: dict[str, Tensor]) -> None:
    """Load those keys. A 4-bit layer would call them unexpected, and an 8-bit one fails once it has run."""
    if is_8_bit(layer):
        _scales_of_8_bit(layer).copy_(scales["SCB"])
        return
    kind = sys.modules["bitsandbytes.functional"].QuantState
    device = layer.quant_state.absmax.device
    layer.quant_state = kind.from_dict({name: each.to("cpu", copy=True) for name, each in scales.items()}, device)
    if hasattr(layer.weight, "quant_state"):
        layer.weight.quant_state = layer.quant_state


def _scales_of_8_bit(layer: Any) -> Tensor:
    scales: Tensor = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
    return scales


def dequantized_weight(layer: Any, stored: Tensor) -> Tensor:
    """The layer's matrix, from the whole of its `weight`."""
    if is_8_bit(layer):
        return stored.to("cpu", torch.float32) * _scales_of_8_bit(layer).cpu()[:, None] / 127
    state = layer.quant_state
    matrix: Tensor = sys.modules["bitsandbytes.functional"].dequantize_4bit(stored.to(state.absmax.device), state)
    return matrix.cpu()
