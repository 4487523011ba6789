"""The running states of a module's torchmetrics objects, which its state dict leaves out."""

from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from ...integrations.torchmetrics.metric import is_metric
from ...integrations.torchmetrics.states import read_metric_state, state_reduction, was_updated
from ...weights.state_dicts import clean_name


def _metrics_of(module: nn.Module) -> dict[str, Any]:
    return {clean_name(path): child for path, child in module.named_modules() if is_metric(child)}


def _copied(state: Any, device: Any) -> Any:
    return apply_to_collection(state, Tensor, lambda tensor: tensor.detach().to(device, copy=True))


def get_metric_states(module: nn.Module, without: list[Any]) -> dict[str, dict[str, Any]]:
    """Copies of the states of those metrics that have been updated."""
    left_out = set(map(id, without))
    return {
        path: _copied(read_metric_state(metric), "cpu")
        for path, metric in _metrics_of(module).items()
        if was_updated(metric) and id(metric) not in left_out
    }


def load_metric_states(module: nn.Module, states_of_ranks: list[dict[str, dict[str, Any]]]) -> None:
    """Give each metric the state that it had on one rank, or the combined states of several."""
    metrics = _metrics_of(module)
    for metric in metrics.values():
        if was_updated(metric):
            metric.reset()
    for path, metric in metrics.items():
        states = [of_rank[path] for of_rank in states_of_ranks if path in of_rank]
        if not states:
            continue
        for name in states[0]:
            combined = _combined(metric, name, [state[name] for state in states])
            setattr(metric, name, _copied(combined, metric.device))


def _combined(metric: Any, name: str, values: list[Any]) -> Any:
    if isinstance(values[0], list):
        return [item for value in values for item in value]
    reduction = state_reduction(metric, name)
    if len(values) == 1 or reduction is None:
        return values[0]
    return reduction(torch.stack(values))
