"""Recognising torchmetrics objects without importing torchmetrics."""

import sys


def is_metric(value: object) -> bool:
    """Whether `value` is a torchmetrics `Metric`."""
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), "Metric", ()))


def is_metric_collection(value: object) -> bool:
    """Whether `value` is a torchmetrics `MetricCollection`."""
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), "MetricCollection", ()))
