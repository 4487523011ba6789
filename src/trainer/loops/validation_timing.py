"""When training pauses for validation."""

import math
import time
from datetime import timedelta

from ...errors import MisconfigurationException
from ..run.run import Run
from ..state.states import RunningStage


class ValidationTiming:
    """Reads `val_check_interval` and `check_val_every_n_epoch`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.every_batches: int | float = math.inf
        self._is_enabled = False
        self._every_seconds: float | None = None
        self._latest = 0.0

    def measure(self) -> None:
        """Turn the interval into batches or seconds, for the loaders as they are now."""
        run = self._run
        interval = run.settings.val_check_interval
        length = run.data["train"].first_count
        self._is_enabled = run.validates
        self._every_seconds = None
        self.every_batches = math.inf
        if isinstance(interval, timedelta):
            self._every_seconds = interval.total_seconds()
        elif isinstance(interval, int):
            self.every_batches = interval
            if self._is_enabled and 0 < length < interval and run.settings.check_val_every_n_epoch is not None:
                raise MisconfigurationException(
                    f"val_check_interval={interval} is more than the {length} batches of an epoch, so validation would "
                    "never run. Lower it, or pass check_val_every_n_epoch=None to count batches across epochs."
                )
        elif length != math.inf:
            self.every_batches = max(int(length * interval), 1)
        elif interval != 1 and self._is_enabled:
            raise MisconfigurationException(
                f"val_check_interval={interval} is a fraction of an epoch, but the training loader has no length. "
                "Give a number of batches, or 1.0."
            )

    def restart_clock(self) -> None:
        """Count a timed interval from now."""
        self._latest = time.monotonic()

    @property
    def is_on_this_epoch(self) -> bool:
        """Whether the running epoch validates at all."""
        run = self._run
        every = run.settings.check_val_every_n_epoch
        is_on = self._is_enabled and run.settings.limit_val_batches > 0
        return is_on and (every is None or (run.progress.epoch + 1) % every == 0)

    @property
    def follows_each_epoch(self) -> bool:
        """Whether validation comes once an epoch, after its last batch."""
        interval = self._run.settings.val_check_interval
        return isinstance(interval, float) and interval == 1

    @property
    def keeps_epoch_rhythm(self) -> bool:
        """Whether each epoch ends with all the metrics that it will have: there is one validation in each, or none."""
        run = self._run
        return not run.validates or (self.follows_each_epoch and run.settings.check_val_every_n_epoch == 1)

    @property
    def awaits_first(self) -> bool:
        """Whether validation is on but has not run yet, so that its metrics cannot be missed."""
        is_running = self._run.settings.state.stage == RunningStage.VALIDATING
        return self._run.validates and self._run.progress.validated_after < 0 and not is_running

    def is_due(self) -> bool:
        """Whether validation follows the batch that has just ended."""
        if not self._is_enabled or not self.is_on_this_epoch:
            return False
        run = self._run
        progress = self._run.progress
        if self._every_seconds is not None:
            return run.agreement.is_time(time.monotonic() - self._latest >= self._every_seconds)
        counts_across_epochs = run.settings.check_val_every_n_epoch is None
        if self.follows_each_epoch and not counts_across_epochs:  # a stream's length may be wrong
            return progress.is_last_batch
        count = progress.total_batches if counts_across_epochs else progress.batches
        # A stream that is shorter than the interval would otherwise never be validated.
        is_too_short = not counts_across_epochs and count < self.every_batches
        return (progress.is_last_batch and (self.follows_each_epoch or is_too_short)) or count % self.every_batches == 0
