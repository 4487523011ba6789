"""`CombinedLoader`: several loaders as one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import MisconfigurationException
from ..strategies import Strategy
from ..utils.messages import unknown_choice
from .feed import Feed
from .source import END, Source, length_of

_MODES = ("min_size", "max_size_cycle", "max_size", "sequential")


def _is_loader(value: Any) -> bool:
    is_data = isinstance(value, Tensor | np.ndarray | str | bytes | Mapping | list | tuple | set) or hasattr(
        value, "to"
    )
    return isinstance(value, Iterable) and not is_data


def holds_loaders(value: Any) -> bool:
    """Whether `value` is a list or dict of loaders, as opposed to one loader or a plain list of batches."""
    if isinstance(value, Mapping):
        return any(_is_loader(item) or holds_loaders(item) for item in value.values())
    return isinstance(value, list | tuple) and any(_is_loader(item) or holds_loaders(item) for item in value)


def _map_leaves(
    function: Callable[[Any], Any], value: Any, is_branch: Callable[[Any], bool], is_top_branch: bool
) -> Any:
    if not is_top_branch:
        return function(value)
    if isinstance(value, Mapping):
        return {key: _map_leaves(function, item, is_branch, is_branch(item)) for key, item in value.items()}
    items = [_map_leaves(function, item, is_branch, is_branch(item)) for item in value]
    if hasattr(value, "_fields"):
        return type(value)(*items)
    return type(value)(items)


def _is_container(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


class CombinedLoader(Iterable[tuple[Any, int, int]]):
    """Several loaders, in lists and dicts, as one. Iterating gives `(batch, batch_idx, dataloader_idx)`.

    Args:
        iterables: The loaders. Each batch has the same structure, except in `"sequential"` mode.
        mode: `"min_size"` ends with the shortest. `"max_size_cycle"` starts the shorter ones over until the
            longest ends. `"max_size"` gives `None` for those that have ended. `"sequential"` takes them in turn.
    """

    def __init__(self, iterables: Any, mode: str = "min_size") -> None:
        if mode not in _MODES:
            raise unknown_choice("CombinedLoader: mode", mode, _MODES)
        self._mode = mode
        self._loaders: list[Any] = []
        self._positions = _map_leaves(self._add, iterables, holds_loaders, _is_container(iterables))

    @classmethod
    def of(cls, data: Any, mode: str) -> "CombinedLoader":
        """What a user passed as data, as a `CombinedLoader` of our own."""
        combined = cls([], data._mode if isinstance(data, cls) else mode)
        if isinstance(data, cls):
            combined._loaders = data.flattened
            combined._positions = data._positions
        else:
            combined._positions = _map_leaves(
                combined._add, data, holds_loaders, isinstance(data, Mapping) or holds_loaders(data)
            )
        return combined

    def _add(self, loader: Any) -> int:
        self._loaders.append(loader)
        return len(self._loaders) - 1

    def _assemble(self, values: list[Any]) -> Any:
        """`values`, one for each loader, in the structure that the loaders were given in."""
        return _map_leaves(values.__getitem__, self._positions, _is_container, _is_container(self._positions))

    @property
    def iterables(self) -> Any:
        """The loaders, in their structure."""
        return self._assemble(self._loaders)

    @property
    def flattened(self) -> list[Any]:
        """The loaders, as a list."""
        return list(self._loaders)

    @flattened.setter
    def flattened(self, loaders: list[Any]) -> None:
        if len(loaders) != len(self._loaders):
            raise MisconfigurationException(
                f"{len(self._loaders)} loaders are combined here, but {len(loaders)} were given."
            )
        self._loaders = list(loaders)

    @property
    def sampler(self) -> Any:
        """Each loader's sampler, in their structure."""
        return self._assemble([getattr(loader, "sampler", None) for loader in self._loaders])

    @property
    def batch_sampler(self) -> Any:
        """Each loader's batch sampler, in their structure."""
        return self._assemble([getattr(loader, "batch_sampler", None) for loader in self._loaders])

    def feeds(self, trains: bool, strategy: Strategy) -> list[Feed]:
        """One feed for each loader in `"sequential"` mode, and otherwise one for all."""
        sources = [Source(loader, trains, strategy) for loader in self._loaders]
        if self._mode == "sequential" or not sources:
            return [Feed([source], "min_size", itemgetter(0)) for source in sources]
        return [Feed(sources, self._mode, self._assemble, is_resumable=trains)]

    def __iter__(self) -> Iterator[tuple[Any, int, int]]:
        for dataloader_idx, feed in enumerate(self.feeds(False, Strategy())):
            feed.open()
            while (batch := feed.fetch()) is not END:
                yield batch, feed.delivered - 1, dataloader_idx

    def __len__(self) -> int:
        lengths = [length for length in map(length_of, self._loaders) if length is not None]
        if len(lengths) < len(self._loaders):
            raise TypeError("This CombinedLoader has no length, because one of its loaders has none.")
        if self._mode == "sequential":
            return sum(lengths)
        return (min if self._mode == "min_size" else max)(lengths, default=0)
