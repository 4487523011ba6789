"""A record of when each tensor's memory was taken and given back."""

import weakref
from collections.abc import Container, Iterable
from itertools import accumulate, count

from torch import Tensor, UntypedStorage

from ..integrations.dtensor import local_part
from ..utils.placeholder import is_on_this_rank

_BLOCK = 512  # CUDA's allocator rounds up to this


class MemoryTracker:
    """Knows storages by numbers that are never used again.

    Attributes:
        changes: A storage's number and the bytes that it gained or lost, in order.
        sizes: The bytes of each storage that is alive.
    """

    def __init__(self) -> None:
        self.changes: list[tuple[int, int]] = []
        self.sizes: dict[int, int] = {}
        self._numbers: dict[int, int] = {}
        self._next = count()

    def enter(self, storage: UntypedStorage) -> int:
        """Count a storage from now on. Returns its number."""
        if (key := id(storage)) not in self._numbers:
            self._numbers[key] = next(self._next)
            weakref.finalize(storage, self._forget, key)
        self.update(storage)
        return self._numbers[key]

    def enter_all(self, tensors: Iterable[Tensor]) -> set[int]:
        """The same for what this rank holds of tensors."""
        own = (each for each in tensors if is_on_this_rank(each) and not each.is_meta)
        parts = (local_part(each._values() if each.is_sparse else each) for each in own)
        return {self.enter(part.untyped_storage()) for part in parts}

    def update(self, storage: UntypedStorage) -> None:
        """Follow a counted storage that may have been resized."""
        if (number := self._numbers.get(id(storage))) is not None:
            size = -(-storage.nbytes() // _BLOCK) * _BLOCK
            if change := size - self.sizes.get(number, 0):
                self.changes.append((number, change))
            self.sizes[number] = size

    def _forget(self, key: int) -> None:
        number = self._numbers.pop(key)
        self.changes.append((number, -self.sizes.pop(number)))

    def mark(self) -> int:
        """A number above those of all storages so far, and below those of all later ones."""
        return next(self._next)

    def peak(self, since: int, without: Container[int] = ()) -> int:
        """The most bytes that were held at once, from the change of that index on."""
        totals = list(accumulate((0 if number in without else change for number, change in self.changes), initial=0))
        return max(totals[since:])
