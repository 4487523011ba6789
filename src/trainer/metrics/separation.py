"""Keeping apart what training and each evaluation loader add to one torchmetrics object."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ...integrations.torchmetrics.metric import is_metric
from ...integrations.torchmetrics.states import (
    MetricState,
    empty_metric_state,
    merge_metric_states,
    put_metric_state,
    read_metric_state,
    was_updated,
)


class SeparateStates:
    """The states of logged metric objects during one evaluation pass. Each loader begins with empty ones.

    Metrics are known by their `id`, as their hash follows their state.
    """

    def __init__(self) -> None:
        self._metrics: dict[int, Any] = {}
        self._of_training: dict[int, MetricState] = {}
        self._of_loaders: list[dict[int, MetricState]] = []

    def set_training_aside(self, logged: Iterable[Any]) -> None:
        """Before the first loader, given the metrics that the training epoch has logged."""
        self._of_training = self._take_all(logged)

    def end_loader(self, logged: Iterable[Any]) -> None:
        """After each loader, given the metrics that the pass has logged so far."""
        self._of_loaders.append(self._take_all(logged))

    def end_loaders(self) -> None:
        """Give each metric all that the loaders have added, or else the training's, for the hooks that follow."""
        for key, metric in self._metrics.items():
            states = [of_loader[key] for of_loader in self._of_loaders if key in of_loader]
            if states:
                put_metric_state(metric, merge_metric_states(metric, states))
            elif key in self._of_training:
                put_metric_state(metric, self._of_training[key])

    def resume_training(self) -> None:
        """After the pass: put the training epoch's states back where evaluation has taken their place."""
        for key, state in self._of_training.items():
            was_evaluated = any(key in of_loader for of_loader in self._of_loaders)
            if was_evaluated or not self._of_loaders:
                put_metric_state(self._metrics[key], state)

    @contextmanager
    def as_after_loader(self, metric: Any, index: int) -> Iterator[None]:
        """Inside the block, the metric holds what one loader has added."""
        if index >= len(self._of_loaders):
            yield
            return
        parts = _parts(metric)
        now = [_take(part) for part in parts]
        for part in parts:
            if (state := self._of_loaders[index].get(id(part))) is not None:
                put_metric_state(part, state)
        try:
            yield
        finally:
            for part, state in zip(parts, now, strict=True):
                put_metric_state(part, state)

    def _take_all(self, logged: Iterable[Any]) -> dict[int, MetricState]:
        self._metrics.update({id(part): part for metric in logged for part in _parts(metric)})
        updated = {key: metric for key, metric in self._metrics.items() if was_updated(metric)}
        # All are read before any is emptied, as the members of a collection share their lists.
        states = {key: read_metric_state(metric) for key, metric in updated.items()}
        for metric in updated.values():
            empty_metric_state(metric)
        return states


def _parts(metric: Any) -> list[Any]:
    """The metric, and those that it wraps."""
    return [part for part in metric.modules() if is_metric(part)]


def _take(metric: Any) -> MetricState:
    state = read_metric_state(metric)
    empty_metric_state(metric)
    return state
