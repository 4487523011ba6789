"""Progress as plain lines, for a log file."""

from __future__ import annotations

import math
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..trainer import Trainer

_FIRST_PAUSE = 5.0
_LONGEST_PAUSE = 60.0
_LONGEST_FORECAST = timedelta(days=10_000).total_seconds()


class ProgressLines:
    """Prints where a bar stands, with pauses that grow to a minute, and at the end of an epoch or a pass."""

    def __init__(self) -> None:
        self._pause = _FIRST_PAUSE
        self._latest_line = monotonic()
        self._latest_epoch_line = -math.inf
        self._starts: dict[str, tuple[float, int]] = {}
        self._printed: dict[str, tuple[Any, ...]] = {}

    def start(self, kind: str, count: int) -> None:
        """Measure the rate from here. Training's `count` goes on across epochs."""
        self._starts[kind] = monotonic(), count
        self._printed.pop(kind, None)

    def after_draw(self, trainer: Trainer, kind: str, bar: Any, has_metrics: bool) -> None:
        """Print a line if it is time. One without fresh metrics waits a further pause for them."""
        if bar.n == bar.total:  # the end gets a line of its own
            return
        if monotonic() - self._latest_line >= self._pause * (1 if has_metrics or kind != "train" else 2):
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self.print(trainer, kind, bar, has_metrics)

    def after_epoch(self, trainer: Trainer, bar: Any) -> None:
        """Print a line, unless epochs are so short that they would fill the file."""
        if monotonic() - self._latest_epoch_line >= _FIRST_PAUSE or _batches_left(trainer, bar.n) <= 0:
            self._latest_epoch_line = monotonic()
            self.print(trainer, "train", bar)

    def print(self, trainer: Trainer, kind: str, bar: Any, has_metrics: bool = True) -> None:
        """Print a line, unless it would repeat the one before."""
        metrics = bar.postfix if has_metrics else None
        if kind not in self._starts or self._printed.get(kind) == (bar.desc, bar.n, metrics):
            return
        self._printed[kind] = (bar.desc, bar.n, metrics)
        self._latest_line = monotonic()
        (since, first) = self._starts[kind]
        trains = kind == "train"
        rate = ((trainer.fit_loop.progress.total_batches if trains else bar.n) - first) / (monotonic() - since + 1e-9)
        left = _batches_left(trainer, bar.n) if trains else (bar.total or math.inf) - bar.n
        parts = [
            f"{bar.n / bar.total:.0%} ({bar.n}/{bar.total})" if bar.total else f"batch {bar.n}",
            f"step {trainer.global_step}" if trains else None,
            f"{rate:.1f} batches/s" if rate >= 1 else f"{1 / rate:.1f} s/batch" if rate > 0 else None,
            f"{timedelta(seconds=round(left / rate))} left" if 0 < left < rate * _LONGEST_FORECAST else None,
            metrics,
        ]
        print(f"{bar.desc.removesuffix(': ')}: {', '.join(filter(None, parts))}", flush=True)


def _batches_left(trainer: Trainer, done: int) -> float:
    """Until the run ends, by `max_epochs` or `max_steps`."""
    limits = [math.inf]
    progress = trainer.fit_loop.progress
    if trainer.max_epochs is not None and trainer.max_epochs > trainer.current_epoch:
        limits.append((trainer.max_epochs - trainer.current_epoch) * trainer.num_training_batches - done)
    elif trainer.max_epochs not in (None, -1):
        return 0
    if trainer.max_steps >= 0 and trainer.global_step:  # manual optimization may take several steps a batch
        limits.append((trainer.max_steps - trainer.global_step) * progress.total_batches / trainer.global_step)
    return min(limits)
