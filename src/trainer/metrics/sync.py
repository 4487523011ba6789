"""Bringing logged values and torchmetrics objects together from ranks that hold different ones."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...strategies import Strategy
from ...utils.metric_objects import is_metric
from ..state.settings import Settings


def gather_without_waiting(strategy: Strategy, own: Mapping[Any, dict[str, Any]]) -> list[Mapping[Any, dict[str, Any]]]:
    """Every rank's dicts. Their 0-dim tensors travel on the device, so that the host need not read them."""
    places = [(key, name) for key, state in own.items() for name, value in state.items() if isinstance(value, Tensor)]
    on_host = {key: {**state} for key, state in own.items()}
    tensors = [on_host[key].pop(name).detach() for key, name in places]
    everyones = strategy.ranks.all_gather_object((on_host, places))
    if most := max(len(of_rank) for _, of_rank in everyones):
        table = torch.zeros(len(everyones), most, dtype=torch.float64, device=strategy.root_device)
        if tensors:
            table[strategy.global_rank, : len(tensors)] = torch.stack([each.to(table.device) for each in tensors])
        for (states, of_rank), row in zip(everyones, strategy.reduce(table, reduce_op="sum"), strict=True):
            for (key, name), value in zip(of_rank, row, strict=False):
                states[key][name] = value
    return [states for states, _ in everyones]


@contextmanager
def uneven_metrics(settings: Settings) -> Iterator[None]:
    """Inside the block, the metrics of the module and the callbacks cope with evaluation shares that are not padded."""
    metrics = _list_metrics(settings) if settings.strategy.ranks.is_distributed else []
    for metric in metrics:
        vars(metric)["_sync_dist"] = _PaddedSync(metric)
    try:
        yield
    finally:
        for metric in metrics:
            vars(metric).pop("_sync_dist", None)


def _list_metrics(settings: Settings) -> list[Any]:
    held = [value for callback in settings.callbacks for value in vars(callback).values()]
    roots = [settings.strategy.lightning_module, *(value for value in held if isinstance(value, torch.nn.Module))]
    metrics: list[Any] = [module for root in roots for module in root.modules() if is_metric(module)]
    return [metric for metric in metrics if any(isinstance(state, list) for state in metric._defaults.values())]


class _PaddedSync:
    """A metric gathers a list state item by item, and guesses an empty one's dtype. So the lists are made alike."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric

    def __call__(self, *args: Any, process_group: Any = None, **kwargs: Any) -> None:
        metric = self._metric
        group = process_group or metric.process_group
        lists = {name: getattr(metric, name) for name in metric._defaults if isinstance(getattr(metric, name), list)}
        own = {name: (len(items), _padding_like(items)) for name, items in lists.items()}
        everyones = [own] * dist.get_world_size(group)
        dist.all_gather_object(everyones, own, group)

        padded = {}
        for name, items in lists.items():
            counts, paddings = zip(*(of_rank[name] for of_rank in everyones), strict=True)
            padding = next((each.to(metric.device) for each in paddings if each is not None), None)
            if padding is not None and metric._reductions[name] is None:
                padded[name] = counts
                setattr(metric, name, [*items, *[padding] * (max(counts) - len(items))])
            elif padding is not None and not items:  # each rank's items are joined into one before they are sent
                setattr(metric, name, [torch.atleast_1d(padding)[:0]])

        type(metric)._sync_dist(metric, *args, process_group=process_group, **kwargs)

        for name, counts in padded.items():
            is_real = [turn < count for turn in range(max(counts)) for count in counts]
            setattr(metric, name, [item for item, real in zip(getattr(metric, name), is_real, strict=True) if real])


def _padding_like(items: list[Any]) -> Tensor | None:
    if not items or not isinstance(first := items[0], Tensor):
        return None
    return torch.zeros((0, *first.shape[1:]) if first.ndim else (), dtype=first.dtype, device="cpu")
