"""torchao's optimizers, whose state is quantized block by block. Nothing here imports that library.

A rank's blocks start at its own shard, so only the plain values can be put together, or cut in another way.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .dtensor import is_sharded, local_part, with_local_shard

_SMALLEST_SCALE = 1e-12  # which the library gives a block of zeros


def quantizes_state(optimizer: Optimizer) -> bool:
    """Whether it is one of those optimizers."""
    is_of_library = any(kind.__module__.startswith("torchao.optim") for kind in type(optimizer).__mro__)
    return is_of_library and hasattr(optimizer, "_new_buffer")


def dequantized(state: Any) -> Tensor:
    """A tensor of such an optimizer's state as plain values. Shards are float32, as only some may be quantized."""
    part: Any = local_part(state)
    if not state.ndim or not (is_sharded(state) or _is_quantized(part)):
        return state  # type: ignore[no-any-return]
    values: Tensor = part.dequantize() if _is_quantized(part) else part.float()
    return with_local_shard(state, values) if is_sharded(state) else values


def requantize(optimizer: Any, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
    """Give the optimizer these states, by parameter, in its own kind of tensors."""
    for parameter, state in states.items():
        for name, values in state.items():
            if not isinstance(values, Tensor) or not values.ndim:
                continue
            buffer = optimizer._new_buffer(parameter, name == "exp_avg")
            target = local_part(buffer)
            part = local_part(dequantized(values)).to(target.device)
            if type(target).__name__ == "OptimState8bit":
                _fill_exactly(target, part)
            else:
                target.copy_(part)
            optimizer.state[parameter][name] = buffer


def _is_quantized(tensor: Tensor) -> bool:
    return type(tensor).__module__.startswith("torchao.")


def _fill_exactly(target: Any, values: Tensor) -> None:
    """Values that were 8-bit get back their codes. The library would take another scale if the largest is negative."""
    table = target.qmap
    blocks = values.reshape(-1, target.block_size)
    largest = blocks.abs().amax(-1, keepdim=True).clamp(min=_SMALLEST_SCALE)
    of_negative = largest / -table[0].clamp(max=-0.5)  # the table's negative end is a little above -1
    others = [of_negative, of_negative.nextafter(of_negative * 2), of_negative.nextafter(of_negative / 2)]

    def codes_for(scale: Tensor) -> Tensor:
        return torch.bucketize(blocks / scale, (table[1:] + table[:-1]) / 2, out_int32=True)

    scale = largest
    for other in [*others, largest]:
        is_exact = (table[codes_for(other)] * other == blocks).all(-1, keepdim=True)
        scale = torch.where(is_exact, other, scale)
    target.scale.copy_(scale.flatten())
    target.codes.copy_(codes_for(scale).view(target.codes.shape))
