"""All of a training run's progress. Resuming loads this and enters the same loop."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Progress:
    """How far training has come, and what is still due at this point."""

    epoch: int = 0
    global_step: int = 0
    """Optimizer steps. Under manual optimization, each optimizer's count."""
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
    """The tasks of `FitLoop` that come before the next batch, the running one first."""
    notified: list[str] = field(default_factory=list)
    """Those whose hook the running task has called so far."""

    window_batches: int = 0
    """Micro-batches whose gradients wait for the next optimizer step."""
    window_absent: int = 0
    """How many of them gave this rank no loss."""
    window_weight: Any = 0.0
    """Their summed `loss_weight`, averaged over ranks."""
    window_divisor: Any = None
    """What their weighted losses were divided by: a guess at the window's final weight."""

    evaluation_steps: dict[str, int] = field(default_factory=dict)
    """For each stage and loader, the batches so far. These are the steps of values that evaluation logs per step."""

    def forget_unfinished_work(self) -> None:
        """Before another `fit`: an epoch that an exception broke off begins anew."""
        self.due, self.notified, self.in_epoch = [], [], False
        self.empty_window()

    def empty_window(self) -> None:
        """Begin a new accumulation window."""
        self.window_batches, self.window_absent, self.window_weight, self.window_divisor = 0, 0, 0.0, None
