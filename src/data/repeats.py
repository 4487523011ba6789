"""Noticing that all ranks read the same data."""

import zlib
from typing import Any

import numpy as np
import torch

from ..strategies import Strategy
from ..utils.messages import rank_zero_warn
from ..utils.nesting import bytes_of, items_of

_ENOUGH_BATCHES = 4


class RepeatCheck:
    """Compares the ranks' first batches of data that only its owner can split. Splitting it again could lose samples.

    Attributes:
        is_on: Whether the ranks' batches have all been equal so far, and more are to be compared.
    """

    def __init__(self, strategy: Strategy, kind: str, is_on: bool) -> None:
        self._strategy, self._kind, self._equal = strategy, kind, 0
        self.is_on = is_on and strategy.is_distributed and len(strategy.data_ranks) > 1

    def compare(self, batch: Any, is_last: bool) -> None:
        """Every rank has to call this for each batch, while `is_on`."""
        everyones = self._strategy.all_gather_object((_checksums(batch), is_last))
        first, *others = (everyones[rank][0] for rank in self._strategy.data_ranks)
        self.is_on, self._equal = bool(first) and all(each == first for each in others), self._equal + 1
        if self.is_on and (self._equal == _ENOUGH_BATCHES or any(ends for _, ends in everyones)):
            self.is_on = False
            rank_zero_warn(
                f"All ranks get the same {self._kind} batches, so each sample is used {len(others) + 1} times. Only a "
                "DataLoader over a map-style data set is split for you. Have the stream yield just its rank's share, "
                "as datasets.distributed.split_dataset_by_node does, or pass use_distributed_sampler=False if this is "
                "meant."
            )


def _checksums(data: Any) -> list[int]:
    """One for each part of a batch. It is empty if a part cannot be compared."""
    if isinstance(data, torch.Tensor) and data.layout == torch.strided and not data.is_nested:
        return [zlib.crc32(bytes_of(data))]
    if isinstance(data, np.ndarray | np.generic | str | bytes | int | float | None):
        return [zlib.crc32(data.tobytes() if isinstance(data, np.ndarray) else repr(data).encode())]
    parts = [_checksums(item) for item in (items_of(data) or {}).values()]
    return [checksum for part in parts for checksum in part] if all(parts) else []
