"""Moving the positions that are computed into one row, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..checks.probing import Arguments, map_arguments


def positions_to_compute(mask: Tensor, labels: Tensor | None, pads_ignore_pads: bool) -> Tensor:
    """The real ones, and the padded ones that have a label or predict one, as the last of the padding on the left does.

    Args:
        pads_ignore_pads: Whether a padded position with nothing to attend to gets zeros, and not the mean of its row.
    """
    is_real = mask != 0
    is_kept = is_real.clone()
    if labels is not None:
        has_label = labels != -100
        is_kept |= has_label
        is_kept[:, :-1] |= has_label[:, 1:]
    if not pads_ignore_pads:
        is_kept |= (is_kept != is_real).any(1, keepdim=True)
    if not is_kept.any():  # a layer cannot tell its shapes from a tensor without elements
        is_kept[0] = True
    return is_kept


@dataclass
class Packing:
    """Which positions of a batch are packed.

    Attributes:
        is_kept: On the host, by row and position.
        index: On the device, their places in the flattened batch.
        has_only_real: Whether no padded one is among them.
        is_shuffled: Whether they are in a random order, as for a check.
    """

    is_kept: Tensor
    index: Tensor
    has_only_real: bool
    is_shuffled: bool = False

    @classmethod
    def of(cls, is_kept: Tensor, mask: Tensor, device: torch.device) -> "Packing":
        index = is_kept.flatten().nonzero().squeeze(1).to(device, non_blocking=True)
        return cls(is_kept, index, has_only_real=torch.equal(is_kept, mask != 0))

    def shuffled(self) -> "Packing":
        """With it, any layer that mixes positions gives another result."""
        order = torch.randperm(self.count, generator=torch.Generator().manual_seed(0), device="cpu")
        return Packing(self.is_kept, self.index[order.to(self.index.device)], self.has_only_real, is_shuffled=True)

    @property
    def count(self) -> int:
        return len(self.index)

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and the length of the padded batch."""
        return self.is_kept.size(0), self.is_kept.size(1)

    @cached_property
    def lengths(self) -> list[int]:
        """What is kept of each row."""
        lengths: list[int] = self.is_kept.sum(1).tolist()
        return lengths

    @cached_property
    def spans(self) -> list[slice] | None:
        """Where that lies in each row, unless one has gaps."""
        starts = self.is_kept.byte().argmax(1).tolist()
        spans = [slice(start, start + length) for start, length in zip(starts, self.lengths, strict=True)]
        if all(row[span].all() for row, span in zip(self.is_kept, spans, strict=True)):
            return spans
        return None

    def pack(self, padded: Tensor, dimension: int = 0) -> Tensor:
        """The rows lie along `dimension`, and the positions along the next. One row may stand for all."""
        index = self.index if padded.size(dimension) == self.shape[0] else self.index % self.shape[1]
        return padded.flatten(dimension, dimension + 1).index_select(dimension, index).unsqueeze(dimension)

    def unpack(self, packed: Tensor, fill: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The inverse, for the first two dimensions. The other positions get zeros, or what `fill` gives."""
        padded: Tensor = _Unpack.apply(packed, self, fill)  # type: ignore[no-untyped-call]
        return padded

    def unpack_heads(self, packed: Tensor) -> Tensor:
        """The same for a query, key or value, which has its heads before its positions."""
        if packed.ndim != 4 or (len(packed), packed.size(2)) != (1, self.count):
            raise RuntimeError("its attention is not over the tokens alone")
        return self.unpack(packed.transpose(1, 2)).transpose(1, 2)

    def pack_arguments(self, args: Any, kwargs: dict[str, Any]) -> Arguments:
        """Those of a block that have a value for each position, such as its input and the rotary embeddings."""
        return map_arguments(self._packed_argument, args, kwargs, copies=False)

    def _packed_argument(self, place: Any, value: Any) -> Any:
        rows, length = self.shape
        if not isinstance(value, Tensor) or "mask" in str(place) or is_over_pairs(value, length):
            return value
        for dimension in range(min(value.ndim - 1, 2)):  # multimodal rotary embeddings have their axes first
            if value.size(dimension) in (1, rows) and value.size(dimension + 1) == length:
                return self.pack(value, dimension)
        if value.ndim and len(value) == length:
            return value.index_select(0, self.index % length)
        return value


def is_over_pairs(value: object, length: int) -> bool:
    """Whether it is a mask or a bias for attention."""
    return isinstance(value, Tensor) and value.ndim == 4 and value.size(3) == length and value.size(2) in (1, length)


def filler_for(tensor: Tensor) -> Tensor:
    """The features of a position that was not computed. Zeros would give NaN to code that divides by their norm."""
    return torch.arange(1, tensor.size(-1) + 1, device=tensor.device).sin().to(tensor.dtype)


class _Unpack(torch.autograd.Function):
    """Unlike `index_copy`, it keeps nothing for the backward pass but the index."""

    @staticmethod
    def forward(context: Any, packed: Tensor, packing: Packing, fill: Callable[[Tensor], Tensor] | None) -> Tensor:
        context.packing = packing
        padded = packed.new_empty(*packing.shape, *packed.shape[2:])
        if fill is None:
            padded.zero_()
        else:
            padded.copy_(fill(packed))
        padded.flatten(0, 1).index_copy_(0, packing.index, packed[0])
        return padded

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return context.packing.pack(gradients[0]), None, None
