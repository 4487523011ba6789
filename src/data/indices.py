"""Standing between a map-style loader and its sampler for one pass, to skip, seed and remember batches."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from numbers import Integral
from typing import Any

import numpy as np
import torch

from ..utils.random_state import RandomState
from .workers import SeededIndices

_STATE_METHODS = ("state_dict", "load_state_dict")
_LARGEST_TRACKED = 1 << 28


class OrderDraws:
    """Notes in `moments` the random states under which a sampler drew its order, or with `repeats` goes back to them.

    A loader that is given its own state starts its sampler once more than it did at first, and at another time.
    """

    ITERATOR = "iterator"
    FIRST_INDEX = "first index"

    def __init__(self, moments: dict[str, RandomState], generators: Sequence[Any], repeats: bool) -> None:
        self.moments = moments
        self.generators = generators
        self.repeats = repeats

    def reach(self, name: str) -> None:
        """The sampler is about to make its iterator, or to give its first index."""
        if self.repeats and name in self.moments:
            self.moments[name].restore(self.generators)
        else:
            self.moments[name] = RandomState(self.generators)

    def reach_both(self, after_iterator: RandomState) -> None:
        """The sampler is about to do both in one call. Each generator goes to where the sampler first drew from it."""
        self.reach(self.FIRST_INDEX)
        self.moments[self.ITERATOR].restore(self.generators, unless_as_in=after_iterator)


class IndexStream:
    """Acts as the sampler of one pass.

    Args:
        sampler: The loader's own sampler or batch sampler.
        seed: If given, each batch's indices carry a seed for the worker that loads them.
        start: The number of batches that were consumed before, in an earlier run.
        draws: Given for a loader with a state of its own, which passes over those batches itself.
        ahead: The indices that workers had been given beyond those.
    """

    def __init__(
        self, sampler: Any, seed: int | None, start: int = 0, draws: OrderDraws | None = None, ahead: Iterable[Any] = ()
    ) -> None:
        self.sampler = sampler
        self.seed = seed
        self.start = start
        self.draws = draws
        self.ahead = list(ahead)
        self.current: _IndexIterator | None = None
        for name in filter(lambda name: hasattr(sampler, name), _STATE_METHODS):
            setattr(self, name, getattr(sampler, name))  # protocols are checked without `__getattr__`

    def __iter__(self) -> Iterator[Any]:
        self.current = _IndexIterator(self)
        return self.current

    def __len__(self) -> int:
        return len(self.sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)


class _IndexIterator:
    def __init__(self, stream: IndexStream) -> None:
        self.issued: deque[Any] = deque()
        self.first_skipped: Any = None
        self._seed = stream.seed
        self._start = stream.start
        self._ahead = deque(stream.ahead)
        self._to_skip = 0 if stream.draws else stream.start
        self._position = 0
        self._draws = stream.draws  # until the first index is drawn
        self._sampler_has_state = hasattr(stream, "state_dict")
        if self._draws:
            self._draws.reach(OrderDraws.ITERATOR)
        self._own = self._indices = iter(stream.sampler)
        if all(hasattr(self._own, name) for name in _STATE_METHODS):
            self.state_dict, self.load_state_dict = self._own.state_dict, self._load_state_dict
            self._after_iterator = self._draws and RandomState(self._draws.generators)

    def _load_state_dict(self, state: Any) -> None:
        if self._draws and self._after_iterator and self._start:
            self._draws.reach_both(self._after_iterator)
            self._draws = None
        self._own.load_state_dict(state)
        self._position = self._start

    def _reach_first_index(self) -> None:
        if self._draws:
            self._draws.reach(OrderDraws.FIRST_INDEX)
            self._draws = None

    def catch_up(self, draws: bool = False) -> None:
        """Skip what was consumed before. A sampler draws its order on the first of these.

        With `draws` it makes its draws for them now, although the loader will do the skipping.
        """
        if draws and not self._position and not hasattr(self, "state_dict"):
            self._reach_first_index()
            count = 1 if self._sampler_has_state else self._start
            self._indices = chain([*islice(self._indices, count)], self._indices)
        if self._to_skip:
            self.first_skipped = next(self._indices, None)
            deque(islice(self._indices, self._to_skip - 1), maxlen=0)
        self._position = self._position + self._to_skip
        self._to_skip = 0

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._to_skip:
            self.catch_up()
        self._reach_first_index()
        indices = next(self._indices)
        if self._position >= self._start:
            # A sampler that draws as it goes would now draw other ones.
            indices = self._ahead.popleft() if self._ahead else indices
            self.issued.append(indices)
        self._position += 1
        if self._seed is None:
            return indices
        return SeededIndices(indices, (self._seed, self._position))


def plain_indices(indices: Any) -> list[int] | int | None:
    """A batch's indices as Python integers, or `None` if they are anything else."""
    if isinstance(indices, Integral):
        return int(indices)
    is_plain = isinstance(indices, list) and all(isinstance(index, Integral) for index in indices)
    return [int(index) for index in indices] if is_plain else None


class SeenSamples:
    """Which samples a pass has used, so that it can go on with another batch size or number of ranks."""

    def __init__(self, size: int) -> None:
        self._seen = np.zeros(size, dtype=bool) if size <= _LARGEST_TRACKED else None

    def add(self, indices: Any, is_used: bool = True) -> None:
        """Mark a batch. Indices that are not positions end the tracking."""
        if self._seen is not None:
            try:
                self._seen[indices] = is_used
            except (IndexError, TypeError, ValueError):
                self._seen = None

    def packed(self, latest: Any = None, is_used: bool = True) -> torch.Tensor | None:
        """One bit for each sample, in which those of the batch `latest` are set to `is_used`."""
        marked = self
        if latest is not None and self._seen is not None:
            marked = SeenSamples(0)
            marked._seen = self._seen.copy()
            marked.add(latest, is_used)
        if marked._seen is None:
            return None
        return torch.from_numpy(np.packbits(marked._seen))

    @classmethod
    def from_packed(cls, size: int, *parts: torch.Tensor | None) -> "SeenSamples":
        """The samples that are marked in any of `parts`."""
        seen = cls(size)
        for part in parts:
            if part is None or seen._seen is None:
                seen._seen = None
            else:
                seen._seen |= np.unpackbits(part.numpy(), count=size).astype(bool)
        return seen

    def unseen(self, orders: list[list[int]], draws: int) -> list[int]:
        """What ranks with these `orders` have left to take, after `draws` samples that are marked here."""
        assert self._seen is not None
        dealt = list(chain.from_iterable(zip(*orders, strict=False)))
        if len(dealt) - len(orders) < len(self._seen) <= len(dealt):
            del dealt[len(self._seen) :]  # the padding
        if len(set(dealt)) + len(orders) > len(dealt):
            return [index for index in dealt if not self._seen[index]]
        # A sampler that repeats samples means a number of draws. Each marked sample stands for one of them.
        once = {index: place for place, index in reversed(list(enumerate(dealt))) if self._seen[index]}
        rest = [index for place, index in enumerate(dealt) if once.get(index) != place]
        if len(once) <= draws:
            return rest[: max(len(dealt) - draws, 0)]
        return dealt[draws:]
