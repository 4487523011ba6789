"""All of a training run's progress. Resuming loads this and enters the same loop."""

from copy import copy
from dataclasses import dataclass, field, fields
from typing import Any

from ...step.window import EMPTY, Window


class Task:
    """What can be due between two batches. Checkpoints hold these values, so they never change."""

    BEGIN_EPOCH = "begin_epoch"
    SAVE_AFTER_BATCH = "save_after_batch"
    CLOSE_BATCH = "close_batch"
    VALIDATE = "validate"
    PLATEAU_AFTER_STEP = "plateau_after_step"
    END_EPOCH = "end_epoch"
    MONITOR_EPOCH = "monitor_epoch"
    PLATEAU_AFTER_EPOCH = "plateau_after_epoch"
    CLOSE_EPOCH = "close_epoch"


@dataclass(slots=True)
class Progress:
    """How far training has come, and what is still due at this point."""

    epoch: int = 0
    global_step: int = 0
    """Optimizer steps. Under manual optimization, each optimizer's count."""
    step_before_batch: int = 0
    """`global_step` before the latest batch."""
    windows: int = 0
    """Finished accumulation windows, which are the steps that loggers count."""
    total_batches: int = 0
    batches: int = 0
    """Finished batches of this epoch."""
    in_epoch: bool = False
    """Whether the epoch's start hooks have run and its end hooks have not."""
    is_last_batch: bool = False
    was_cut_short: bool = False
    """Whether a limit ended the run inside this epoch, so that its end hooks have run once already."""
    validated_after: int = -1
    """The value of `total_batches` at the latest validation."""

    due: list[str] = field(default_factory=list)
    """Each `Task` that comes before the next batch, the running one first."""
    notified: list[str] = field(default_factory=list)
    """Those whose hook the running task has called so far."""

    window: Window = EMPTY
    in_backward: bool = False
    """Whether the gradients hold some of a batch that `window` does not count yet."""

    micro_batch_size: int | None = None
    """What `micro_batch_size="auto"` has come down to, if memory has run out."""

    evaluation_steps: dict[str, int] = field(default_factory=dict)
    """For each stage and loader, the batches so far. These are the steps of values that evaluation logs per step."""

    @property
    def window_batches(self) -> int:
        """The batches whose gradients wait for the next optimizer step."""
        return self.window.batches

    def forget_unfinished_work(self) -> None:
        """Before another `fit`: an epoch that an exception broke off begins anew."""
        self.due = []
        self.notified = []
        self.in_epoch = False
        self.window = EMPTY
        self.in_backward = False

    def state_dict(self) -> dict[str, Any]:
        """A copy in plain values."""
        counters = {name: copy(getattr(self, name)) for name in _COUNTERS}
        return counters | dict(zip(_WINDOW_KEYS, self.window, strict=False))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        state = dict.fromkeys(("micro_batch_size", "window_tokens", "window_surplus")) | state  # older ones lack these
        for name in _COUNTERS:
            setattr(self, name, copy(state[name]))
        self.window = Window(*(state[key] for key in _WINDOW_KEYS))


_COUNTERS = [each.name for each in fields(Progress) if each.name not in ("window", "in_backward")]
# What checkpoints call the fields of a `Window`, but for the last, which only a batch has.
_WINDOW_KEYS = ("window_batches", "window_absent", "window_weight", "window_divisor", "window_tokens", "window_surplus")
