"""Streams that are not split: all ranks, or all workers of a loader, yield the same batches.

Equal batches alone prove nothing, as a stream that splits itself may begin with a few that are, or be constant. So a
stream counts as repeated only once several different batches have all been equal, or once it ends that way.
"""

import zlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from ..distributed.topology import DATA
from ..errors import MisconfigurationException
from ..strategies import Strategy
from ..utils.digests import tensor_checksum
from ..utils.nesting import items_of, tensors_by_place

_ENOUGH_BATCHES = 8
_MOST_COMPARED = 32


def checksum(batch: Any) -> int | None:
    """A number that is equal for equal batches, or `None` if a part cannot be compared."""
    if isinstance(batch, torch.Tensor):
        is_dense = batch.layout == torch.strided and not (batch.is_nested or batch.is_meta or batch.is_quantized)
        if is_dense and not hasattr(batch, "full_tensor"):
            return tensor_checksum(batch)
        return None
    if isinstance(batch, np.ndarray):
        if batch.dtype.hasobject:
            return checksum(batch.tolist())
        return zlib.crc32(batch.tobytes())
    if isinstance(batch, np.generic | str | bytes | int | float | None):
        return zlib.crc32(repr(batch).encode())
    parts = [checksum(item) for item in (items_of(batch) or {}).values()]
    if not parts or None in parts:
        return None
    return zlib.crc32(repr(parts).encode())


def _has_different_rows(batch: Any) -> bool:
    if isinstance(batch, list | tuple) and batch and all(isinstance(item, str | int | float) for item in batch):
        return len(set(batch)) > 1
    tensors = [tensor for _, tensor in tensors_by_place(batch) if tensor.ndim]
    return any(bool((tensor != tensor[:1]).any()) for tensor in tensors)


class _Evidence:
    """What the copies of a stream have yielded so far.

    Attributes:
        is_cleared: Whether they have differed, or have been constant for so long that comparing on is of no use.
    """

    def __init__(self) -> None:
        self.is_cleared = False
        self._seen: set[int | None] = set()
        self._count = 0
        self._has_different_rows = False

    def add(self, checksums: list[int | None], batch: Any) -> None:
        """Note one batch of each copy."""
        self._count += 1
        if None in checksums or len(set(checksums)) > 1:
            self.is_cleared = True
            return
        self._seen.add(checksums[0])
        self._has_different_rows = self._has_different_rows or _has_different_rows(batch)
        self.is_cleared = self._count >= _MOST_COMPARED and len(self._seen) == 1

    def shows_repeats(self, has_ended: bool) -> bool:
        if self.is_cleared:
            return False
        if has_ended:
            return len(self._seen) > 1 or self._has_different_rows
        return len(self._seen) >= _ENOUGH_BATCHES or self._count >= _MOST_COMPARED


def _of_data_ranks(strategy: Strategy, own: Any) -> list[Any]:
    everyones = strategy.ranks.all_gather_object(own)
    return [everyones[rank] for rank in strategy.ranks.data_ranks]


# Training stops: it cannot read ahead, and its schedule and saved position count on the stream's own batches.


class RankRepeats:
    """Raises if all ranks train on the same batches.

    Attributes:
        is_on: Whether more batches are to be compared.
    """

    def __init__(self, strategy: Strategy, is_on: bool) -> None:
        self._strategy = strategy
        self._evidence = _Evidence()
        self.is_on = is_on

    def compare(self, batch: Any, is_last: bool) -> None:
        """Every rank has to call this for each batch, while `is_on`."""
        self._evidence.add(_of_data_ranks(self._strategy, checksum(batch)), batch)
        self.is_on = not self._evidence.is_cleared
        self.judge(is_last)

    def judge(self, has_ended: bool) -> None:
        """Raise if the batches so far are proof enough."""
        if self.is_on and self._evidence.shows_repeats(has_ended):
            raise MisconfigurationException(
                f"All ranks get the same training batches, so each sample would be used "
                f"{len(self._strategy.ranks.data_ranks)} times. Only a DataLoader over a map-style data set is "
                "split for you. Have the stream yield just its rank's share, as "
                "datasets.distributed.split_dataset_by_node does, or pass use_distributed_sampler=False if this is "
                "meant."
            )


class WorkerRepeats:
    """Raises if all workers of a training loader yield the same batches. The loader takes them in turn.

    Attributes:
        is_on: Whether more batches are to be compared.
    """

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._evidence = _Evidence()
        self._turn: list[int | None] = []
        self.is_on = workers > 1

    def compare(self, batch: Any) -> None:
        """Note the loader's next batch."""
        self._turn.append(checksum(batch))
        if len(self._turn) == self._workers or len(set(self._turn)) > 1:
            self._evidence.add(self._turn, batch)
            self._turn = []
            self.is_on = not self._evidence.is_cleared
            self.judge(has_ended=False)

    def judge(self, has_ended: bool) -> None:
        """Raise if the batches so far are proof enough."""
        if self.is_on and self._evidence.shows_repeats(has_ended):
            raise MisconfigurationException(
                f"All {self._workers} workers of a DataLoader yield the same batches, so each sample would be used "
                f"{self._workers} times. Each worker runs its own copy of an IterableDataset. Have it yield just the "
                "share that torch.utils.data.get_worker_info() tells, or use num_workers=1."
            )


# Evaluation reads ahead, and takes each batch once.


def _held_until_judged(turns: Iterator[tuple[list[int | None], list[Any]]]) -> tuple[deque[list[Any]], bool]:
    """Read turns of checksums and batches until they tell. Returns their batches, and whether they are repeats."""
    evidence = _Evidence()
    held: deque[list[Any]] = deque()
    for checksums, batches in turns:
        held.append(batches)
        evidence.add(checksums, batches[0] if batches else None)
        if evidence.is_cleared or evidence.shows_repeats(has_ended=False):
            break
    return held, evidence.shows_repeats(has_ended=True)


def once_for_workers(batches: Iterator[Any], workers: int) -> Iterator[Any]:
    """A loader's batches, without the copies that its workers yield if the stream ignores them."""

    def turns() -> Iterator[tuple[list[int | None], list[Any]]]:
        while turn := list(islice(batches, workers)):
            checksums = [checksum(batch) for batch in turn]
            yield checksums + [None] * (workers - len(turn)), turn

    held, are_repeats = _held_until_judged(turns())
    while held:
        turn = held.popleft()
        yield from turn[:1] if are_repeats else turn
    if are_repeats:
        for checksums, turn in turns():
            if None in checksums or len(set(checksums)) > 1:
                yield from turn
                break
            yield turn[0]
    yield from batches


def once_for_ranks(batches: Iterator[Any], strategy: Strategy) -> Iterator[Any]:
    """This rank's batches, or its share of them while all ranks have the same. The ranks have to iterate in step."""
    ranks = len(strategy.ranks.data_ranks)
    place = strategy.topology.index(DATA)

    def turns(size: int) -> Iterator[tuple[list[int | None], list[Any]]]:
        while True:
            turn = list(islice(batches, size))
            own = (len(turn), checksum(turn))
            counts, checksums = zip(*_of_data_ranks(strategy, own), strict=True)
            if not any(counts):
                return
            yield list(checksums), turn

    held, are_repeats = _held_until_judged(turns(1))
    first = deque(batch for turn in held for batch in turn)
    held.clear()
    batches = _after(first, batches)
    if are_repeats:
        for checksums, turn in turns(ranks):
            if None in checksums or len(set(checksums)) > 1:
                yield from turn
                break
            yield from turn[place : place + 1]
            if len(turn) < ranks:  # a rank without a batch must not ask the others, who are in their step by now
                return
    yield from batches


def _after(first: deque[Any], rest: Iterator[Any]) -> Iterator[Any]:
    """As `chain`, but it lets go of each batch."""
    while first:
        yield first.popleft()
    yield from rest
