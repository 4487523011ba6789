"""The arithmetic of an accumulation window.

An update is the weighted mean of the gradients of a window's batches on all ranks. Each loss is divided by the weight
that the window is expected to have. If it turns out otherwise, the gradients are corrected once, at its end.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Number = Any
"""A float, or a tensor on the device, which must not be read."""


class Window(NamedTuple):
    """The batches whose gradients wait for the next optimizer step, or one batch's part of that.

    Attributes:
        batches: How many there are.
        without_loss: How many of them gave this rank no loss. A micro-batch counts as its share of a batch.
        weight: Their summed `loss_weight`, averaged over ranks.
        divisor: What their weighted losses were divided by, or `None` without weights.
        tokens: Without weights, how many tokens of a cross-entropy count as one batch. All ranks have the same.
        surplus: How many batches more than `batches` this rank's cross-entropies have counted for, if it had any.
        own_count: Of one batch: this rank's tokens or `loss_weight`, if its losses count by one.
    """

    batches: int = 0
    without_loss: float = 0
    weight: Number = 0.0
    divisor: Number | None = None
    tokens: Number | None = None
    surplus: Number | None = None
    own_count: Number | None = None

    def plus(self, part: "Window") -> "Window":
        """This window after a further batch."""
        return Window(
            batches=self.batches + part.batches,
            without_loss=self.without_loss + part.without_loss,
            weight=self.weight + part.weight,
            divisor=part.divisor if self.divisor is None else self.divisor,
            tokens=part.tokens if self.tokens is None else self.tokens,
            surplus=_sum(self.surplus, part.surplus),
            own_count=_sum(self.own_count, part.own_count),
        )

    def correction(
        self, accumulation_steps: int, mean_without_loss: float, mean_surplus: Number | None
    ) -> Number | None:
        """The factor that turns the full window's gradients into their mean, or `None` if nothing counts."""
        if self.divisor is not None:
            if isinstance(self.weight, Tensor) or self.weight:
                return self.divisor / or_one(self.weight)
            return None
        actual = self.batches - mean_without_loss
        if not actual:
            return None
        if mean_surplus is not None:  # without any tokens the gradients are zero, as on one device
            actual = or_one(actual + mean_surplus)
        return accumulation_steps / actual


EMPTY = Window()


def _sum(one: Number | None, other: Number | None) -> Number | None:
    if one is None or other is None:
        return other if one is None else one
    return one + other


def or_one(weight: Number) -> Number:
    """One in place of zero, without reading a tensor on a device."""
    return weight + (weight == 0)


def as_number(count: Tensor) -> Number:
    """A float where reading it costs nothing, or else a copy in the widest dtype of its device."""
    if count.is_cpu:
        return float(count.detach())
    return count.detach().reshape(()).to(widest_dtype(count.device), copy=True)


def widest_dtype(device: torch.device) -> torch.dtype:
    """Counts are exact in it."""
    if device.type == "mps":
        return torch.float32
    return torch.float64
