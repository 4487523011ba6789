"""The arithmetic of an accumulation window.

An update is the weighted mean of the gradients of a window's batches on all ranks. Each loss is divided by the weight
that the window is expected to have. If it turns out otherwise, the gradients are corrected once, at its end.
"""

from typing import Any, NamedTuple

from torch import Tensor


class Window(NamedTuple):
    """The batches whose gradients wait for the next optimizer step, or one batch's part of that.

    Attributes:
        batches: How many there are.
        absent: How many of them gave this rank no loss. A micro-batch counts as its share of a batch.
        weight: Their summed `loss_weight`, averaged over ranks: a number, or a tensor on the device.
        divisor: What their weighted losses were divided by, or `None` without weights.
    """

    batches: int = 0
    absent: float = 0
    weight: Any = 0.0
    divisor: Any = None

    def plus(self, part: "Window") -> "Window":
        """This window after a further batch."""
        divisor = part.divisor if self.divisor is None else self.divisor
        return Window(self.batches + part.batches, self.absent + part.absent, self.weight + part.weight, divisor)

    def weigh(self, loss: Tensor | None, own: Any, mean: Any, planned: float) -> "tuple[Tensor | None, Window]":
        """A loss as it counts here, and its part, given its weight on this rank and the ranks' mean."""
        divisor = _or_one(mean) * planned if self.divisor is None else self.divisor
        part = Window(weight=mean, divisor=divisor if self.divisor is None else None)
        if loss is None or (isinstance(own, float) and not own):  # the mean over nothing may be NaN
            return None, part
        return loss * (own / divisor), part

    def correction(self, planned: int, mean_absent: float) -> Any:
        """The factor that turns the full window's gradients into their mean, or `None` if nothing counts."""
        assumed, actual = (planned, self.batches - mean_absent) if self.divisor is None else (self.divisor, self.weight)
        return assumed / _or_one(actual) if isinstance(actual, Tensor) or actual else None


EMPTY = Window()


def _or_one(weight: Any) -> Any:
    """One in place of zero, without reading a tensor on a device."""
    return weight + (weight == 0)
