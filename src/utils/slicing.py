"""Cutting a batch into smaller ones, along the first dimension of all that has a row for each sample."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..errors import MisconfigurationException
from .nesting import items_of, rebuilt

_ADVICE = "Say how it is split, by defining count_samples(batch) and slice_batch(batch, start, stop) in the module."


def count_samples(batch: Any) -> int:
    """The length that all tensors and arrays of a batch have, or without any, that of its lists of plain values."""
    leaves = list(_leaves(batch, "batch"))
    lengths = {place: len(leaf) for place, leaf in leaves if _has_rows(leaf)}
    lengths = lengths or {place: len(leaf) for place, leaf in leaves if _is_plain_list(leaf)}
    if not lengths:
        raise MisconfigurationException(f"The batch holds no tensor that tells its number of samples. {_ADVICE}")
    (first, count), *others = lengths.items()
    for place, length in others:
        if length != count:
            raise MisconfigurationException(
                f"The batch's number of samples is unclear: {first} has {count} rows, and {place} {length}. {_ADVICE}"
            )
    return count


def slice_batch(batch: Any, start: int, stop: int) -> Any:
    """The samples from `start` up to `stop`, as views. What has no row for each sample is in every slice."""
    count = count_samples(batch)

    def cut(value: Any) -> Any:
        if _has_rows(value) or (_is_plain_list(value) and len(value) == count):
            return value[start:stop]
        items = items_of(value)
        if items:
            return rebuilt(value, {key: cut(item) for key, item in items.items()})
        return value

    return cut(batch)


def spans(count: int, size: int) -> list[tuple[int, int]]:
    """The start and stop of each micro-batch of at most `size` samples. An empty batch is one micro-batch."""
    return [(start, min(start + size, count)) for start in range(0, max(count, 1), size)]


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _is_plain_list(value: Any) -> bool:
    is_list = type(value) in (list, tuple) and len(value) > 0
    return is_list and all(item is None or np.isscalar(item) for item in value)


def _leaves(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    if _is_plain_list(value) or isinstance(value, PackedSequence):
        items = None
    else:
        items = items_of(value)
    for key, item in (items or {}).items():
        yield from _leaves(item, f"{place}[{key!r}]")
    if items is not None:
        return
    if isinstance(value, Tensor):
        is_known = value.layout == torch.strided and not value.is_nested
    else:  # any other object that may hold samples would reach each micro-batch whole
        is_known = isinstance(value, np.ndarray | str | bytes) or _is_plain_list(value) or not _may_hold_samples(value)
    if not is_known:
        raise MisconfigurationException(f"{place} is a {type(value).__name__} that cannot be cut by rows. {_ADVICE}")
    yield place, value


def _may_hold_samples(value: Any) -> bool:
    holds_rows = any(map(_has_rows, getattr(value, "__dict__", {}).values()))
    return holds_rows or hasattr(value, "to") or hasattr(value, "__len__")
