"""Bringing logged values and torchmetrics objects together from ranks that hold different ones."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ...integrations.torchmetrics.metric import is_metric
from ...integrations.torchmetrics.uneven_sync import padding_list_states
from ...strategies import Strategy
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


def uneven_metrics(settings: Settings) -> AbstractContextManager[None]:
    """The context in which the module's and the callbacks' metrics cope with evaluation shares that are not padded."""
    if not settings.strategy.ranks.is_distributed:
        return nullcontext()
    roots: list[nn.Module] = [settings.strategy.lightning_module]
    for callback in settings.callbacks:
        roots += [value for value in vars(callback).values() if isinstance(value, nn.Module)]
    return padding_list_states(module for root in roots for module in root.modules() if is_metric(module))
