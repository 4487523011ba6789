"""What the Trainer shows and logs by itself: tokens a second, the peak of a GPU's memory, and the gradients' norm."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...parallel.language_costs import reads_tokens, token_tensors
from ...strategies import Strategy
from .metrics import to_floats

_AVERAGED_BATCHES = 50


class Statistics:
    """Those of one `fit`.

    Attributes:
        counts_tokens: Whether the module is a language model.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.counts_tokens = reads_tokens(strategy.placed.module)
        self._shown: dict[str, float] = {}
        self._tokens = 0
        self._since = time.perf_counter()
        self._batches: deque[tuple[int, float]] = deque(maxlen=_AVERAGED_BATCHES)

    def restart_clock(self) -> None:
        """After a pause, as for validation."""
        self._since = time.perf_counter()

    def count(self, batch: Any) -> None:
        """Before the batch is moved. A mask that is on a device already is not read."""
        masks, tokens = token_tensors(batch)
        if not tokens or not masks:
            self._tokens = sum(each.numel() for each in tokens)
        else:
            self._tokens = sum(int(each.count_nonzero()) for each in masks if each.is_cpu)

    def end_batch(self) -> None:
        now = time.perf_counter()
        if self._tokens:
            self._batches.append((self._tokens, now - self._since))
        self._tokens = 0
        self._since = now

    def row(self, read_with: Iterable[Any]) -> dict[str, Any]:
        """`read_with` is what the caller reads anyway. Only if that takes a wait does a value on the device join it."""
        strategy = self._strategy
        device = strategy.root_device
        row: dict[str, Any] = {}
        if self._batches:
            tokens, seconds = map(sum, zip(*self._batches, strict=True))
            row["tokens_per_second"] = float(round(tokens * len(strategy.ranks.data_ranks) / seconds))
        if device.type == "cuda":
            row["peak_memory_gb"] = torch.cuda.max_memory_allocated(device) / 1e9
        norm = strategy.placed.clipped_norm
        waits_anyway = any(isinstance(each, Tensor) and not each.is_cpu for each in read_with)
        if norm is not None and (norm.is_cpu or waits_anyway):
            row["grad_norm"] = norm
        return row

    def for_progress_bar(self, logged: dict[str, Any]) -> dict[str, float]:
        """They are read together with what the module has logged for the bar, which turns into numbers too."""
        row = {name: value for name, value in self.row(read_with=logged.values()).items() if name not in logged}
        numbers = to_floats(row | logged)
        logged.update({name: numbers.pop(name) for name in logged})
        self._shown |= numbers  # a value on the device stays as it was last read
        return {name: value for name, value in self._shown.items() if name not in logged}
