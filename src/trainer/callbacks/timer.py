"""Timing the loops, and ending training after a set time."""

from __future__ import annotations

import re
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING, Any

from ...errors import MisconfigurationException
from ...utils.messages import rank_zero_info, unknown_choice
from .callback import Callback

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer

_STAGES = ("train", "validate", "test")


def as_timedelta(setting_name: str, value: Any) -> timedelta:
    """Read a length of time that is given as `"DD:HH:MM:SS"`, as a dict of timedelta's arguments or as a timedelta."""
    length = value
    if isinstance(value, str) and re.fullmatch(r"\d+(:\d+){3}", value.strip()):
        days, hours, minutes, seconds = map(int, value.split(":"))
        length = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    elif hasattr(value, "keys"):
        try:
            length = timedelta(**value)
        except TypeError:
            length = None
    if not isinstance(length, timedelta) or length < timedelta():
        raise MisconfigurationException(
            f"{setting_name}={value!r} is not a length of time. Write it as 'DD:HH:MM:SS' (such as '00:12:00:00'), as "
            "a dict (such as {'hours': 12}) or as a timedelta."
        )
    return length


class Timer(Callback):
    """Measures the time in each loop, and stops training after `duration`. A resumed run counts on from the saved time.

    Args:
        duration: `"DD:HH:MM:SS"`, a dict or a timedelta. With None it only measures.
        interval: Whether the time is checked after each `"step"` or each `"epoch"`.
        verbose: Whether to say that time is up.
    """

    def __init__(
        self, duration: str | timedelta | dict[str, int] | None = None, interval: str = "step", verbose: bool = True
    ) -> None:
        if interval not in ("step", "epoch"):
            raise unknown_choice("interval", interval, ("step", "epoch"))
        self._duration = None if duration is None else as_timedelta("duration", duration).total_seconds()
        self._interval = interval
        self._verbose = verbose
        self._starts: dict[str, float] = {}
        self._ends: dict[str, float] = {}
        self._offset = 0.0
        self._deadline = float("inf")

    def start_time(self, stage: str = "train") -> float | None:
        """When a stage last began, in seconds of `time.monotonic`."""
        return self._starts.get(_checked(stage))

    def end_time(self, stage: str = "train") -> float | None:
        """When a stage last ended, in seconds of `time.monotonic`."""
        return self._ends.get(_checked(stage))

    def time_elapsed(self, stage: str = "train") -> float:
        """The seconds that a stage has taken. Training's include its validation, and those before a resume."""
        start = self.start_time(stage)
        offset = self._offset if stage == "train" else 0.0
        if start is None:
            return offset
        return self._ends.get(str(stage), monotonic()) - start + offset

    def time_remaining(self, stage: str = "train") -> float | None:
        """The seconds left of `duration`, if there is one."""
        if self._duration is None:
            return None
        return self._duration - self.time_elapsed(stage)

    def state_dict(self) -> dict[str, Any]:
        return {"time_elapsed": {stage: self.time_elapsed(stage) for stage in _STAGES}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._offset = state_dict.get("time_elapsed", {}).get("train", 0.0)
        if "train" in self._starts and "train" not in self._ends:
            self._starts["train"] = monotonic()
        else:
            self._starts.pop("train", None)

    def _begin(self, stage: str) -> None:
        self._starts[stage] = monotonic()
        self._ends.pop(stage, None)

    def _stop(self, trainer: Trainer) -> None:
        if self._verbose and not trainer.should_stop:
            rank_zero_info(f"Time is up after {timedelta(seconds=int(self.time_elapsed()))}, so training stops.")
        trainer.should_stop = True

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._starts.pop("train", None)
        if self._duration is not None and trainer.strategy.broadcast(self._offset >= self._duration):
            self._stop(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin("train")
        if self._duration is not None:
            self._deadline = monotonic() + self._duration - self._offset

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if monotonic() >= self._deadline and self._interval == "step":
            self._stop(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if monotonic() >= self._deadline:
            self._stop(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ends["train"] = monotonic()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin("validate")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ends["validate"] = monotonic()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin("test")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ends["test"] = monotonic()


def _checked(stage: str) -> str:
    if stage not in _STAGES:
        raise unknown_choice("stage", stage, _STAGES)
    return str(stage)
