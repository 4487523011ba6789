"""The inside of torch's `DataLoader` and of its iterators."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map
from torch.utils.data._utils.fetch import _MapDatasetFetcher


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    """What the loader draws indices from: its batch sampler, or without one its sampler."""
    sampler: Iterable[Any] = loader._index_sampler
    return sampler


def copy_without_workers(loader: Any) -> Any:
    """A shallow copy that starts workers of its own, where the loader holds persistent ones."""
    duplicate = copy.copy(loader)
    vars(duplicate)["_iterator"] = None
    return duplicate


def refresh_persistent_sampler(loader: Any) -> None:
    """After a loader's sampler was replaced: tell the iterator of its persistent workers, which holds the old one."""
    if getattr(loader, "_iterator", None) is not None:
        loader._iterator._index_sampler = loader._index_sampler


def shut_down_workers(loader: Any, keeps_iterator: bool) -> None:
    """End the workers of the iterator that a loader holds, if it holds one."""
    iterator = loader._iterator
    if iterator is None:
        return
    if not keeps_iterator:
        loader._iterator = None
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


@contextmanager
def setting_workers_aside(loader: Any) -> Iterator[None]:
    """Inside the block the loader starts new workers, and its persistent ones stay where they are in their pass."""
    iterator = getattr(loader, "_iterator", None)
    if iterator is not None:
        loader._iterator = None
    try:
        yield
    finally:
        if hasattr(loader, "_iterator"):
            loader._iterator = iterator


def default_collate_stacks() -> bool:
    """Whether `default_collate` still stacks tensors, and tuples of them. Users can change its table of types."""
    if default_collate_fn_map.get(Tensor) is not collate_tensor_fn:
        return False
    return not any(issubclass(tuple, kind) for kind in default_collate_fn_map)


class Fetcher(Protocol):
    """What an iterator asks for each collated batch."""

    def fetch(self, indices: Any) -> Any: ...


def wrap_fetcher(iterator: Any, wrap: Callable[[Any], Fetcher]) -> None:
    """Make an iterator over a map-style data set use `wrap(fetcher)`. One with workers has no fetcher of its own."""
    fetcher = getattr(iterator, "_dataset_fetcher", None)
    if type(fetcher) is _MapDatasetFetcher:
        iterator._dataset_fetcher = wrap(fetcher)
