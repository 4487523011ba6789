"""Keeping apart what training and each evaluation loader add to one torchmetrics object."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...utils.metric_objects import is_metric

_State = dict[str, Any]


class SeparateStates:
    """The states of logged metric objects during one evaluation pass. Each loader begins with empty ones.

    Metrics are known by their `id`, as their hash follows their state.
    """

    def __init__(self) -> None:
        self._metrics: dict[int, Any] = {}
        self._of_training: dict[int, _State] = {}
        self._of_loaders: list[dict[int, _State]] = []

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
                _put(metric, _merged(metric, states))
            elif key in self._of_training:
                _put(metric, self._of_training[key])

    def resume_training(self) -> None:
        """After the pass: put the training epoch's states back where evaluation has taken their place."""
        for key, state in self._of_training.items():
            was_updated = any(key in of_loader for of_loader in self._of_loaders)
            if was_updated or not self._of_loaders:
                _put(self._metrics[key], state)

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
                _put(part, state)
        try:
            yield
        finally:
            for part, state in zip(parts, now, strict=True):
                _put(part, state)

    def _take_all(self, logged: Iterable[Any]) -> dict[int, _State]:
        self._metrics.update({id(part): part for metric in logged for part in _parts(metric)})
        updated = {key: metric for key, metric in self._metrics.items() if metric._update_count}
        # All are read before any is emptied, as the members of a collection share their lists.
        states = {key: _read(metric) for key, metric in updated.items()}
        for metric in updated.values():
            _empty(metric)
        return states


def _parts(metric: Any) -> list[Any]:
    """The metric, and those that it wraps."""
    return [part for part in metric.modules() if is_metric(part)]


def _read(metric: Any) -> _State:
    return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}


def _empty(metric: Any) -> None:
    """Unlike `reset`, this leaves the old lists and the wrapped metrics as they are."""
    state: _State = {"_update_count": 0}
    for name, default in metric._defaults.items():
        state[name] = [] if isinstance(default, list) else default.detach().to(metric.device, copy=True)
    _put(metric, state)


def _take(metric: Any) -> _State:
    state = _read(metric)
    _empty(metric)
    return state


def _put(metric: Any, state: _State) -> None:
    for name, value in state.items():
        setattr(metric, name, list(value) if isinstance(value, list) else value)
    metric._computed = None


def _merged(metric: Any, states: list[_State]) -> _State:
    """The state after all the data, formed as torchmetrics forms it from the states of several ranks."""
    if len(states) == 1:
        return states[0]
    merged: _State = {"_update_count": sum(state["_update_count"] for state in states)}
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
