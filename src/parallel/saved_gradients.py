"""Taking the gradients of an unfinished accumulation window to another strategy or number of ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..integrations.dtensor import local_part
from ..utils.shards import shard_like
from .model import ParallelModel


def carried_over(
    placed: ParallelModel, layout: str, data_ranks: Sequence[int], of_ranks: Sequence[Mapping[int, Tensor]]
) -> dict[int, Tensor] | None:
    """What this rank gives to `load_gradients`, or `None` unless both runs are data parallel and nothing else.

    Args:
        placed: The model that is to get the gradients.
        layout: The `sync.layout` that they were saved in.
        data_ranks: The `data_ranks` of the run that saved them.
        of_ranks: What `get_gradients` gave on each of its ranks.
    """
    ranks = placed.ranks
    parameters = list(placed.module.parameters())
    if len(data_ranks) != len(of_ranks) or len(ranks.data_ranks) != ranks.size:
        return None
    counts = _part_counts(layout, len(parameters))
    if counts is None or _part_counts(placed.sync.layout, len(parameters)) is None:
        return None
    carried = {}
    for index, (parameter, count) in enumerate(zip(parameters, counts, strict=True)):
        parts = [saved[index] for saved in of_ranks if index in saved]
        if not parts:
            continue
        if any(part.layout != torch.strided for part in parts):
            return None
        # Whole gradients wait for the ranks' mean, which leaves one that all have as it is. Shards have had theirs.
        whole = torch.cat(parts[:count]) if count > 1 else sum(parts[1:], parts[0]) / len(of_ranks)
        if whole.shape != parameter.shape:
            return None
        carried[index] = local_part(shard_like(parameter, whole, whole.device))
    return carried


def _part_counts(layout: str, parameter_count: int) -> list[int] | None:
    """Into how many parts each parameter is cut, for the layouts of data parallelism."""
    if layout == "whole":
        return [1] * parameter_count
    kind, *counts = layout.split()
    if kind == "sharded" and len(counts) == parameter_count and all(count.isdigit() for count in counts):
        return [int(count) for count in counts]
    return None
