"""Reading, replacing and merging what a metric has collected. Its state dict leaves that out."""

from collections.abc import Callable
from typing import Any

import torch

MetricState = dict[str, Any]
"""Each attribute that `add_state` has declared, and the number of updates."""


def was_updated(metric: Any) -> bool:
    """Whether the metric has seen data since it was last reset."""
    return bool(metric._update_count)


def state_reduction(metric: Any, name: str) -> Callable[..., Any] | None:
    """The function that combines several ranks' values of one state, if there is one."""
    reduction: Callable[..., Any] | None = metric._reductions.get(name)
    return reduction


def read_metric_state(metric: Any) -> MetricState:
    """The state, which shares its tensors and lists with the metric."""
    return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}


def put_metric_state(metric: Any, state: MetricState) -> None:
    """Give the metric a state, and make it forget the result that it has cached."""
    for name, value in state.items():
        if isinstance(value, list):
            value = list(value)  # the metric will append to it
        setattr(metric, name, value)
    metric._computed = None


def empty_metric_state(metric: Any) -> None:
    """Unlike `reset`, this leaves the old lists and the wrapped metrics as they are."""
    state: MetricState = {"_update_count": 0}
    for name, default in metric._defaults.items():
        if isinstance(default, list):
            state[name] = []
        else:
            state[name] = default.detach().to(metric.device, copy=True)
    put_metric_state(metric, state)


def merge_metric_states(metric: Any, states: list[MetricState]) -> MetricState:
    """The state after all the data, formed as torchmetrics forms it from the states of several ranks."""
    if len(states) == 1:
        return states[0]
    merged: MetricState = {"_update_count": sum(state["_update_count"] for state in states)}
    for name, reduction in metric._reductions.items():
        values = [state[name] for state in states]
        if isinstance(values[0], list):
            merged[name] = [item for value in values for item in value]
        elif reduction is None:
            merged[name] = torch.stack(values)
        elif getattr(reduction, "__name__", "") == "dim_zero_cat":
            merged[name] = reduction(values)
        else:
            merged[name] = reduction(torch.stack(values))
    return merged
