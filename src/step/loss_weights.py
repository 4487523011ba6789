"""What each loss counts for in an update: its `loss_weight`, its tokens, or its share of the batches."""

import math
import numbers

import numpy as np
import torch
from torch import Tensor

from ..errors import MisconfigurationException
from ..integrations.dtensor import is_sharded
from .loss_group import LossGroup
from .token_weights import TokenWeights
from .window import EMPTY, Number, Window, as_number, or_one


class LossWeights:
    """Every rank has to call `weigh` equally often, also where it has no loss.

    Attributes:
        are_given: Whether the steps return a `loss_weight`. Until a first loss has shown that, it is `None`.
        calls: Those of `weigh` so far.
        weight_on_device: The latest loss's `loss_weight`, if it is on a device. It may be zero, and the loss NaN.
    """

    def __init__(self, group: LossGroup, may_overflow: bool) -> None:
        self.group = group
        self.tokens = TokenWeights(group, may_overflow)
        self.are_given: bool | None = None
        self.calls = 0
        self.weight_on_device: Tensor | None = None
        self._unchecked: Tensor | None = None

    def weigh(
        self,
        loss: Tensor | None,
        given: object,
        window: Window,
        accumulation_steps: float,
        share: float,
        expected: float,
    ) -> tuple[Tensor | None, Window]:
        """The loss as it counts in the window, or `None` if it does not, and its part of the window.

        Args:
            given: The step's `loss_weight`, if it has one.
            accumulation_steps: The batches that the window is expected to have.
            share: How much of a batch the loss covers.
            expected: The losses that this rank is expected to have in the window.
        """
        self.calls += 1
        self.weight_on_device = None
        if given is not None or self.are_given is not False:
            own, mean = self._read(loss, given)
            if self.are_given:
                return self._by_weight(loss, own, mean, window, expected)
        part = EMPTY
        is_alone = expected == 1 and window.tokens is None
        if self.group.size > 1 or not is_alone:
            loss, part = self.tokens.weigh(loss, share, window, is_alone)
        if loss is not None and accumulation_steps != share:
            loss = loss / (accumulation_steps / share)
        return loss, part

    def _by_weight(
        self, loss: Tensor | None, own: Number, mean: Number, window: Window, expected: float
    ) -> tuple[Tensor | None, Window]:
        part = Window(weight=mean, own_count=own)
        divisor = window.divisor
        if divisor is None:
            divisor = or_one(mean) * expected
            part = part._replace(divisor=divisor)
        if isinstance(own, Tensor):
            self.weight_on_device = own
        elif not own:  # the mean over nothing may be NaN
            return None, part
        return None if loss is None else loss * (own / divisor), part

    def _read(self, loss: Tensor | None, given: object) -> tuple[Number, Number]:
        """This rank's weight, and the ranks' mean."""
        has_weight = given is not None
        lacks_weight = given is None and loss is not None
        own = mean = checked_weight(given) if has_weight else 0.0
        if self.group.size > 1 and self.are_given is not False:
            is_on_device = isinstance(own, Tensor)
            total, *counts = self.group.sum_on_host(
                0.0 if is_on_device else own, has_weight, lacks_weight, is_on_device
            )
            has_weight, lacks_weight, is_any_on_device = map(bool, counts)
            if is_any_on_device:
                total = total + self.group.sum(own if is_on_device else 0.0)[0]
            mean = total / self.group.size
        if self.are_given is None and has_weight != lacks_weight:
            self.are_given = has_weight
        if (has_weight and not self.are_given) or (lacks_weight and self.are_given):
            raise MisconfigurationException(
                "training_step returned a loss_weight for some batches and none for others. Return it for all or for "
                "none."
            )
        return own, mean

    def note(self, part: Window) -> None:
        """After a batch whose weight is on a device. `check` reads it later."""
        self._unchecked = part.weight.clone() if self._unchecked is None else self._unchecked + part.weight

    def check(self) -> None:
        """Raise if a weight on any rank's device was not valid. It makes the host wait, if there was one at all."""
        unchecked = self._unchecked
        self._unchecked = None
        if unchecked is not None and math.isnan(unchecked):
            raise invalid_weight("a loss_weight that is negative or not finite")


def checked_weight(given: object) -> Number:
    """A weight as a float, or as a tensor on a device. There, one that is not valid becomes NaN."""
    if isinstance(given, Tensor) and given.numel() == 1 and not given.is_complex():
        weight = as_number(given.full_tensor() if is_sharded(given) else given)  # type: ignore[attr-defined]
    elif isinstance(given, numbers.Real | np.bool_) or (isinstance(given, np.ndarray) and given.size == 1):
        weight = float(np.asarray(given).item())
    else:
        if hasattr(given, "shape"):
            found = f"the shape {tuple(given.shape)}"
        else:
            found = f"the type {type(given).__name__}"
        raise MisconfigurationException(f"loss_weight has {found}. It must be one number, such as mask.sum().")
    if isinstance(weight, Tensor):
        return torch.where((weight >= 0) & (weight < math.inf), weight, math.nan)
    if not 0 <= weight < math.inf:
        raise invalid_weight(f"loss_weight={weight}")
    return weight


def invalid_weight(what: str) -> MisconfigurationException:
    """The error for a weight that is not valid."""
    return MisconfigurationException(f"The step returned {what}. It must be finite and at least 0.")
