"""Checksums of weights that do not depend on the device, or on how the weights are sharded."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..integrations.dtensor import is_sharded, local_part, local_region

Checksum = tuple[str, tuple[int, ...], int]
"""The dtype, the shape, and a sum over the values' bits, each times a factor for its position."""

_SUMMED_AT_ONCE = 1 << 22


def checksums(
    tensors: Mapping[str, Tensor],
    all_gather: Callable[[Any], list[Any]] = lambda own: [own],
    like: Mapping[str, Checksum] | None = None,
) -> dict[str, Checksum]:
    """Those of tensors by name. Every rank has to call this. With `like`, values are first rounded to its dtypes."""
    dtypes = {name: like[name][0] if like else dtype_name(tensor) for name, tensor in tensors.items()}
    own = {name: _of_part(tensor, getattr(torch, dtypes[name])) for name, tensor in tensors.items()}
    of_ranks = all_gather(own)[::-1]  # of ranks with the same part, the first counts
    return {
        name: (dtypes[name], tuple(tensor.shape), sum(dict(each[name] for each in of_ranks).values()) % 2**64)
        for name, tensor in tensors.items()
    }


def dtype_name(tensor: Tensor) -> str:
    """As `torch` calls it."""
    return str(tensor.dtype).removeprefix("torch.")


def _of_part(tensor: Tensor, dtype: torch.dtype) -> tuple[tuple[int, ...] | None, int]:
    """Where this rank's part starts, and what it adds to the sum."""
    part = local_part(tensor).detach()
    if not part.numel():
        return None, 0
    if is_sharded(tensor):
        starts = tuple(each.start for each in local_region(tensor))
    else:
        starts = (0,) * part.ndim
    total = torch.zeros((), dtype=torch.int64, device=part.device)
    part = torch.atleast_1d(part)
    (row, *rest) = starts or (0,)
    for rows in part.split(max(1, _SUMMED_AT_ONCE // part[0].numel())):
        sums, offsets = _words(rows.to(dtype), (row, *rest))
        while sums.ndim:
            sums = _weighed(sums, offsets[sums.ndim - 1])
        total = total + sums
        row = row + len(rows)
    return starts, int(total)


def _words(values: Tensor, starts: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...]]:
    """The bits in words of 64, and where those start. Zeros stand in where a word reaches into another rank's part."""
    if values.is_complex():
        values = torch.view_as_real(values)
        starts = (*starts, 0)
    if not values.is_floating_point():
        return values.long(), starts
    bits = values.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()])
    per_word = 8 // bits.element_size()
    before = starts[-1] % per_word
    after = -(starts[-1] + bits.size(-1)) % per_word
    if before or after or bits.storage_offset() % per_word or not bits.is_contiguous():
        padded = bits.new_zeros(*bits.shape[:-1], before + bits.size(-1) + after)
        padded.narrow(-1, before, bits.size(-1)).copy_(bits)
        bits = padded
    return bits.view(-1).view(torch.int64).view(*bits.shape[:-1], -1), (*starts[:-1], starts[-1] // per_word)


def _weighed(values: Tensor, start: int) -> Tensor:
    """The sums along the last dimension, each value times the factor for its position."""
    place = (values.ndim, start, values.shape[-1])
    if not values.is_cpu:
        return (values * _factors(*place, values.device)).sum(-1)
    # Every save reads the whole base. This takes one pass over it, where torch takes two.
    return torch.from_numpy(np.asarray(np.einsum("...j,j", values.numpy(), _factors_on_host(*place))))


@functools.lru_cache(128)
def _factors_on_host(dimension: int, start: int, length: int) -> Any:
    return _factors(dimension, start, length, torch.device("cpu")).numpy()


def _factors(dimension: int, start: int, length: int, device: torch.device) -> Tensor:
    """Scrambled positions. They are odd, so that no change of one value can cancel, modulo 2**64."""
    mixed = torch.arange(start, start + length, device=device) + (dimension << 48)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        mixed = mixed * multiplier
        mixed = mixed ^ (mixed >> 29)
    return mixed | 1
