"""Telling the number of samples in a batch, by which an epoch's mean weighs it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from ...utils.nesting import items_of


def batch_lengths(batch: Any) -> Iterator[int]:
    """The first dimension of each tensor in a batch, in order."""
    for part in _parts(batch):
        if isinstance(part, Tensor):
            yield part.shape[0] if part.ndim else 1


def confirms_count(batch: Any, count: int) -> bool:
    """Whether the loader's count of samples holds. A collate function may have dropped some, or unpacked one."""
    lengths = set()
    for part in _parts(batch):
        if isinstance(part, Tensor):
            if count in part.shape[:2]:  # batch first, or time first
                return True
            lengths.add(part.shape[:1])
        elif len(part) == count and _are_samples(part):
            return True
    return len(lengths) > 1 or (not lengths and not isinstance(batch, list | np.ndarray))


def _are_samples(items: Any) -> bool:
    """Whether a list has alike items, such as images of any size, rather than fields such as inputs and labels."""
    kinds = {(type(item), getattr(item, "ndim", None), getattr(item, "dtype", None)) for item in items}
    return len(kinds) == 1


def _parts(batch: Any) -> Iterator[Any]:
    """Each tensor, list and tuple in a batch, in order."""
    if isinstance(batch, Tensor):
        yield batch
        return
    if isinstance(batch, list | tuple):
        yield batch
    items = items_of(batch)
    if items is not None:
        for item in items.values():
            yield from _parts(item)
    elif hasattr(batch, "__iter__") and not isinstance(batch, str | bytes | np.ndarray | Iterator):
        for item in batch:
            yield from _parts(item)
