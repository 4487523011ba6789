"""A mean cross-entropy counts by its tokens, so that the update does not depend on how the batch was divided.

The first batch of a window sets how many tokens count as one batch. Each loss is multiplied by the ratio of its own
tokens to that, which is exactly 1 where all have equally many.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from ..integrations.loss_graph import positions_of_mean, tokens_of_mean
from .loss_group import LossGroup
from .window import EMPTY, Number, Window, as_number, or_one

_LARGEST_RATIO = 16


def tokens_of(loss: Tensor | None) -> Number | None:
    """Those of a loss that counts by its tokens."""
    count = None if loss is None else tokens_of_mean(loss)
    return None if count is None else as_number(count)


class TokenWeights:
    """Weighs losses that have no `loss_weight`. Every rank calls `weigh` for each micro-batch, with or without one.

    Args:
        may_overflow: Whether gradients are computed in float16, so that no loss may be multiplied by much.
    """

    def __init__(self, group: LossGroup, may_overflow: bool) -> None:
        self._may_overflow = may_overflow
        self.group = group
        self._unawaited: dist.Work | None = None

    def weigh(self, loss: Tensor | None, share: float, window: Window, is_alone: bool) -> tuple[Tensor | None, Window]:
        """The loss as it counts, and its part of the window.

        Args:
            share: How much of a batch the loss covers.
            is_alone: Whether no other loss of this rank goes into the update.
        """
        tokens = tokens_of(loss)
        per_batch = window.tokens
        part = EMPTY
        if per_batch is None:
            if tokens is None and is_alone:
                self._send_nothing()
                return loss, EMPTY
            per_batch = self._tokens_per_batch(loss, tokens, share, is_alone)
            part = Window(tokens=per_batch)
        if loss is None or tokens is None or not share:
            return loss, part
        ratio = _ratio(tokens / share, per_batch)
        part = part._replace(own_count=tokens)
        if not is_alone:  # else the ranks' surpluses add up to zero
            part = part._replace(surplus=share * (ratio - 1))
        if isinstance(ratio, Tensor) or ratio != 1:
            loss = loss * ratio
        if not isinstance(ratio, Tensor) and ratio == 0:  # a mean over nothing is NaN
            loss = loss.nan_to_num(0.0)
        return loss, part

    def finish(self) -> None:
        """Before the update."""
        if self._unawaited is not None:
            self._unawaited.wait()
            self._unawaited = None

    def _send_nothing(self) -> None:
        """Other ranks may have a cross-entropy, and wait for this one's count. It has no need of theirs."""
        self.finish()
        if self.group.size > 1:
            _, self._unawaited = self.group.start_sum(0.0, 0.0, 0.0, 0.0)

    def _tokens_per_batch(self, loss: Tensor | None, tokens: Number | None, share: float, is_alone: bool) -> Number:
        """The mean over the ranks. It is 0 if they have only other losses, with which no count can be compared."""
        is_bounded = self._may_overflow and not is_alone
        if loss is None or tokens is None:
            own = (0.0, 0.0, 0.0, float(loss is not None))
        else:
            own = (tokens, share, float(positions_of_mean(loss)) if is_bounded else 0.0, 0.0)
        total, shares, positions, other_losses = self.group.sum(*own)
        mean = or_one(total / or_one(shares))  # with no tokens yet, any number will do
        if is_bounded:  # later batches may have far more tokens than this one
            mean = _doubled_up_to(mean, positions / or_one(shares) / _LARGEST_RATIO)
        return mean * ((shares > 0) | (other_losses == 0))


def _doubled_up_to(number: Number, least: Number) -> Number:
    """A power of two changes no gradient's rounding."""
    if isinstance(number, Tensor):
        return number * (least / number).clamp(min=1).log2().ceil().exp2()
    return number * 2 ** math.ceil(math.log2(max(least / number, 1)))


def _ratio(tokens: Number, per_batch: Number) -> Number:
    if isinstance(per_batch, Tensor):
        return torch.where(per_batch > 0, tokens / per_batch, 1.0)
    return tokens / per_batch if per_batch else 1.0
