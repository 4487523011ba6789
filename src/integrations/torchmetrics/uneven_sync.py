"""Syncing a metric whose list states have different lengths on different ranks.

torchmetrics gathers a list item by item, so a rank with more items would hang, and it guesses the dtype of an empty
list. The patch pads the lists before the metric's own sync, and takes the padding out afterwards.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@contextmanager
def padding_list_states(metrics: Iterable[Any]) -> Iterator[None]:
    """The context in which those of the metrics that have a list state are patched."""
    patched = [metric for metric in metrics if _has_list_state(metric)]
    for metric in patched:
        vars(metric)["_sync_dist"] = _PaddedSync(metric)
    try:
        yield
    finally:
        for metric in patched:
            vars(metric).pop("_sync_dist", None)


def _has_list_state(metric: Any) -> bool:
    return any(isinstance(default, list) for default in metric._defaults.values())


class _PaddedSync:
    """Takes the place of one metric's `_sync_dist`, which every rank calls."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric

    def __call__(self, *args: Any, process_group: dist.ProcessGroup | None = None, **kwargs: Any) -> None:
        metric = self._metric
        lengths_by_state = self._pad(process_group or metric.process_group)
        type(metric)._sync_dist(metric, *args, process_group=process_group, **kwargs)
        for name, lengths in lengths_by_state.items():
            # The gathered list has the first item of every rank, then the second of every rank, and so on.
            is_real = [position < length for position in range(max(lengths)) for length in lengths]
            items = [item for item, real in zip(getattr(metric, name), is_real, strict=True) if real]
            setattr(metric, name, items)

    def _pad(self, group: dist.ProcessGroup | None) -> dict[str, list[int]]:
        """Make the lists alike. Returns each rank's true length, for the lists that are gathered item by item."""
        metric = self._metric
        lists = {name: getattr(metric, name) for name in metric._defaults if isinstance(getattr(metric, name), list)}
        own = {name: (len(items), _padding_like(items)) for name, items in lists.items()}
        by_rank = [own] * dist.get_world_size(group)
        dist.all_gather_object(by_rank, own, group)

        lengths_by_state = {}
        for name, items in lists.items():
            reports = [of_rank[name] for of_rank in by_rank]
            paddings = [padding for _, padding in reports if padding is not None]
            if not paddings:
                continue
            padding = paddings[0].to(metric.device)
            if metric._reductions[name] is None:
                lengths = [length for length, _ in reports]
                lengths_by_state[name] = lengths
                setattr(metric, name, items + [padding] * (max(lengths) - len(items)))
            elif not items:
                # Each rank's items are joined into one before they are sent, so an empty tensor is enough.
                setattr(metric, name, [torch.atleast_1d(padding)[:0]])
        return lengths_by_state


def _padding_like(items: list[Any]) -> Tensor | None:
    """A tensor of the items' kind with no rows, or a zero if they are scalars."""
    if not items or not isinstance(items[0], Tensor):
        return None
    first = items[0]
    shape = (0, *first.shape[1:]) if first.ndim else ()
    return torch.zeros(shape, dtype=first.dtype, device="cpu")
