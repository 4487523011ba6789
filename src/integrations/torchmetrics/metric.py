"""Recognising a metric object, its value for the last batch, and whether it syncs."""

import sys
from typing import Any


def is_metric(value: object) -> bool:
    """Whether `value` is a torchmetrics `Metric`."""
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), "Metric", ()))


def is_metric_collection(value: object) -> bool:
    """Whether `value` is a torchmetrics `MetricCollection`."""
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), "MetricCollection", ()))


def step_value(metric: Any) -> Any:
    """What the last call of the metric returned, or `None` if it was only updated."""
    return metric._forward_cache


def set_step_value(metric: Any, value: Any) -> None:
    """Replace that, as by the value of a whole batch of which the metric saw parts."""
    metric._forward_cache = value


def compute_on_this_rank(metric: Any) -> Any:
    """`compute`, without gathering the states of the other ranks."""
    syncs = metric._to_sync
    metric._to_sync = False
    try:
        return metric.compute()
    finally:
        metric._to_sync = syncs


def sync_as_in_a_step(metric: Any) -> None:
    """Make `compute` gather the states of the other ranks only if a call of the metric would."""
    metric._to_sync = metric.dist_sync_on_step
