"""Keeping a checkpoint from growing with the number of ranks: what is equal on several is stored once."""

from typing import Any

import torch
from torch import Tensor

from ...strategies import Strategy
from ...utils.digests import tensor_digest
from ...utils.nesting import map_nested, tensors_by_place
from ...utils.placeholder import is_on_this_rank
from ...weights.state_dicts import clean_name


class _AsOnRankZero(str):
    """Travels in the place of a tensor, as its digest."""


def gather_states(strategy: Strategy, own: dict[str, Any]) -> list[dict[str, Any]]:
    """As `gather_object`, but a tensor that rank zero has too is not sent, and is the same object in the result."""
    if not strategy.ranks.is_distributed:
        return [own]
    if strategy.is_global_zero:
        known = {tensor_digest(tensor): tensor for _, tensor in tensors_by_place(own)}
    else:
        known = {}
    digests = strategy.broadcast(set(filter(None, known)))

    def shortened(tensor: Tensor) -> Any:
        if (digest := tensor_digest(tensor)) in digests:
            return _AsOnRankZero(digest)
        return tensor

    gathered = strategy.ranks.gather_object(None if strategy.is_global_zero else map_nested(own, Tensor, shortened))
    if not strategy.is_global_zero:
        return [own]
    states: list[dict[str, Any]] = [own, *map_nested(gathered[1:], _AsOnRankZero, known.__getitem__)]
    _join_seen_samples(states)
    return states


def _join_seen_samples(states: list[dict[str, Any]]) -> None:
    """Only the samples that any rank has used are ever asked for, so one table serves all."""
    sources = [state["train"]["feeds"][0]["sources"] for state in states if state["train"]]
    for of_ranks in zip(*sources, strict=False):
        tables = [source["seen"] for source in of_ranks]
        if all(table is not None and table.shape == tables[0].shape for table in tables):
            joined = tables[0].clone()
            for table, source in zip(tables, of_ranks, strict=True):
                source["seen"] = joined.bitwise_or_(table)


def own_buffers(strategy: Strategy, module: torch.nn.Module) -> dict[str, Tensor]:
    """This rank's buffers that differ from rank zero's, which are the ones among the weights."""
    if not strategy.ranks.is_distributed:
        return {}
    buffers = {clean_name(name): buffer for name, buffer in module.named_buffers() if is_on_this_rank(buffer)}
    digests = {name: tensor_digest(buffer) for name, buffer in buffers.items()}
    of_rank_zero = strategy.broadcast(digests)
    return {name: buffers[name].to("cpu", copy=True) for name in digests if digests[name] != of_rank_zero.get(name)}


def load_own_buffers(module: torch.nn.Module, saved: dict[str, Tensor]) -> None:
    """The inverse of `own_buffers`."""
    if saved:
        for name, buffer in module.named_buffers():
            if (values := saved.get(clean_name(name))) is not None and values.shape == buffer.shape:
                buffer.detach().copy_(values)
