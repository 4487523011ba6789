"""A mean over nothing is NaN. A training batch without tokens may log one, which must not spoil the epoch's value."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .series import Series, weighted


class Absorbed(NamedTuple):
    """A value that a series has taken in, and what the series held before."""

    series: Series
    value: Any
    weight: Any
    total_before: Any
    weight_before: Any


def drop_empty_means(logged: list[Absorbed], count: Any) -> None:
    """Take the NaNs out again if the batch's count of tokens, or its `loss_weight`, is zero. It reads no tensor."""
    if not isinstance(count, Tensor) and count:
        return
    for each in reversed(logged):
        each.series.total = each.total_before
        each.series.weight = each.weight_before
    for series, value, weight, _, _ in logged:
        is_nan = torch.isnan(value) if isinstance(value, Tensor) else math.isnan(value)
        if is_nan is not False:
            weight = weight * (1 - 1.0 * (is_nan & (count == 0)))
        if series.on_epoch:
            series.absorb(weighted(value, weight), weight)
        series.latest_weight = weight
