"""Cutting a batch into micro-batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import MisconfigurationException
from ..utils import slicing
from .schedule import NO_BATCH


class MicroBatch(NamedTuple):
    """A part of a batch.

    Attributes:
        share: How much of the batch it covers. Padding covers nothing.
        is_padding: Whether it runs only so that this rank takes part in the collectives of ranks that have more.
    """

    batch: Any
    samples: int
    share: float
    is_padding: bool = False


@dataclass(frozen=True)
class Cutter:
    """How a module's batches are counted and sliced."""

    count_samples: Callable[[Any], int] = slicing.count_samples
    slice_batch: Callable[[Any, int, int], Any] = slicing.slice_batch

    def cut(self, batch: Any, size: int | None) -> "Cut":
        """Into parts of at most `size` samples. With `None`, the batch is its only part."""
        if batch is NO_BATCH:
            return Cut(self, batch, 0, [])
        samples = self.count_samples(batch)
        if not isinstance(samples, int) or samples < 0:
            raise MisconfigurationException(f"count_samples returned {samples!r}. Return an int that is at least 0.")
        return Cut(self, batch, samples, slicing.spans(samples, size or samples or 1))


@dataclass(frozen=True)
class Cut:
    """A batch, and where each of its micro-batches starts and stops."""

    cutter: Cutter
    batch: Any
    samples: int
    spans: list[tuple[int, int]]

    @property
    def sizes(self) -> list[int]:
        return [stop - start for start, stop in self.spans]

    def micro_batches(self, count: int) -> Iterator[MicroBatch]:
        """Exactly that many. Padding comes first, so that the pass which syncs the gradients is a real one."""
        for _ in range(count - len(self.spans)):
            first = self._slice(*self.spans[0]) if self.spans else NO_BATCH
            yield MicroBatch(first, samples=0, share=0.0, is_padding=True)
        for start, stop in self.spans:
            share = (stop - start) / self.samples if self.samples else 1.0
            yield MicroBatch(self._slice(start, stop), stop - start, share)

    def _slice(self, start: int, stop: int) -> Any:
        if len(self.spans) == 1:
            return self.batch
        return self.cutter.slice_batch(self.batch, start, stop)
