"""Noticing that training mostly waits for its batches."""

from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..strategies import Strategy
from ..utils.helpers import suggested_max_num_workers
from ..utils.messages import rank_zero_info
from .feed import Feed
from .whole_batches import is_in_memory

# The least to judge by.
_SECONDS = 10.0
_BATCHES = 8
_NOTICEABLE = 1e-3


class DataWaits:
    """Times the fetches, and says once if they take more than half of the time."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._waited = self._waited_for_first = 0.0
        self._batches = 0
        self._has_spoken = False

    def fetch(self, feed: Feed, strategy: Strategy) -> Any:
        """The feed's next batch."""
        before = perf_counter()
        batch = feed.fetch()
        now = perf_counter()
        if self._since is None:  # the very first one opens files and fills caches
            self._since = now
            return batch
        self._batches += 1
        if now - before < _NOTICEABLE or _is_idle(strategy.root_device):
            self._waited += now - before
            if feed.delivered == 1:
                self._waited_for_first += now - before
        if now - self._since > _SECONDS and self._batches >= _BATCHES:
            self._judge(feed, self._waited / (now - self._since), getattr(strategy, "num_processes", 1))
            self._since = now
            self._waited = 0.0
            self._waited_for_first = 0.0
            self._batches = 0
        return batch

    def _judge(self, feed: Feed, share: float, processes: int) -> None:
        if share > 0.5 and not self._has_spoken:
            advice = dict.fromkeys(filter(None, (self._advice(source.loader, processes) for source in feed.sources)))
            self._has_spoken = bool(advice)
            if advice:
                rank_zero_info(f"Training waits for data {share:.0%} of the time. {' '.join(advice)}")

    def _advice(self, loader: Any, processes: int) -> str | None:
        most = suggested_max_num_workers(max(processes, 1))
        if not isinstance(loader, DataLoader):
            return "Make the batches in the workers of a DataLoader, or prepare them ahead of training."
        if is_in_memory(loader):
            if loader.num_workers:
                return "Tensors in memory load fastest with num_workers=0."
            return None
        if loader.num_workers and not loader.persistent_workers and self._waited_for_first > self._waited / 2:
            return "The DataLoader starts its workers anew in each epoch. Give it persistent_workers=True."
        if loader.num_workers < most:
            return f"Give the DataLoader num_workers={most}; it has {loader.num_workers}."
        return (
            "The DataLoader's workers have all spare cores. Prepare the samples ahead of training, or use more cores."
        )


def _is_idle(device: torch.device) -> bool:
    """A GPU that is still busy with the step before has not waited."""
    return device.type != "cuda" or bool(torch.cuda.current_stream(device).query())
