"""Loaders are split and resumed by their indices, so those have to mean the same on all ranks and in each start."""

import zlib
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, SubsetRandomSampler

from ..errors import MisconfigurationException
from ..strategies import Strategy
from ..utils.digests import tensor_checksum
from .sampling import sampler_in_use


def check_same_samples(loader: Any, strategy: Strategy, name: str) -> None:
    """Raise if the ranks are about to split different data sets. All ranks have to call this.

    Args:
        loader: This rank's loader as it was given, or `None` if that is not being split.
        strategy: The one that splits it.
        name: What a message calls the data.
    """
    if loader is None:
        own = None
    else:
        own = (_length(loader.dataset), _choices(loader.dataset, sampler_in_use(loader)))
    everyones = [each for each in strategy.ranks.all_gather_object(own) if each is not None]
    if all(each == everyones[0] for each in everyones):
        return
    lengths = list(dict.fromkeys(length for length, _ in everyones))
    finding = f"has {lengths[0]} samples on one rank and {lengths[-1]} on another"
    remedy = "Build the same data set on all ranks"
    if len(lengths) == 1:
        finding = "is another subset on each rank"
        remedy = "Draw the subset from a seed, as in random_split(..., generator=torch.Generator().manual_seed(0))"
    raise MisconfigurationException(
        f"The {name} {finding}, so splitting it over the ranks would lose some samples and repeat others. {remedy}. "
        "If each rank is meant to have data of its own, pass use_distributed_sampler=False."
    )


def subset_marks(loader: Any) -> list[int]:
    """The length and checksums of a loader's data set, if that is a `Subset`. Else it is empty."""
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, Subset):
        return [len(dataset), *_choices(dataset)]
    return []


def are_parts_of_one(loader: Any, other: Any) -> bool:
    """Whether two loaders have subsets of the very same data set, as `random_split` makes them."""
    parts = [getattr(each, "dataset", None) for each in (loader, other)]
    first, second = (getattr(part, "dataset", None) if isinstance(part, Subset) else None for part in parts)
    return first is not None and first is second


def _length(dataset: Any) -> int | None:
    return len(dataset) if hasattr(dataset, "__len__") else None


def _choices(*parts: Any) -> list[int]:
    """A checksum for each list of indices that picks samples. No sample is read."""
    found = []
    for part in parts:
        if isinstance(part, Subset | SubsetRandomSampler) and hasattr(part, "indices"):
            found.append(_checksum(part.indices))
        if isinstance(part, Subset):
            found += _choices(getattr(part, "dataset", None))
        elif isinstance(part, ConcatDataset):
            found += _choices(*part.datasets)
    return found


def _checksum(indices: Any) -> int:
    if isinstance(indices, range):
        return zlib.crc32(repr(indices).encode())
    if isinstance(indices, Tensor):
        return tensor_checksum(indices)
    if not isinstance(indices, list | tuple | np.ndarray):
        return 0
    try:
        return zlib.crc32(np.asarray(indices, dtype=np.int64).tobytes())
    except (TypeError, ValueError, OverflowError):  # they are keys of another kind
        return 0
