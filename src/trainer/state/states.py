"""What a Trainer is doing at the moment."""

from dataclasses import dataclass
from enum import Enum


class _Named(str, Enum):
    """Equal to its value and printed as it, so that `stage == "fit"` and `f"{stage}"` work."""

    def __str__(self) -> str:
        return str(self.value)


class TrainerStatus(_Named):
    """How far the latest call of the Trainer has come."""

    INITIALIZING = "initializing"
    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"


class TrainerFn(_Named):
    """Which method of the Trainer was called."""

    FITTING = "fit"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"

    @property
    def first_stage(self) -> "RunningStage":
        """The stage in which such a call is set up."""
        if self == TrainerFn.FITTING:
            return RunningStage.TRAINING
        return RunningStage(self.value)


class RunningStage(_Named):
    """Which loop is running."""

    TRAINING = "train"
    SANITY_CHECKING = "sanity_check"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"

    @property
    def evaluating(self) -> bool:
        """Whether this is the sanity check, validation or testing."""
        return self not in (RunningStage.TRAINING, RunningStage.PREDICTING)

    @property
    def dataloader_prefix(self) -> str:
        """The word before `_dataloader` in this stage's hook."""
        if self in (RunningStage.SANITY_CHECKING, RunningStage.VALIDATING):
            return "val"
        return str(self.value)


@dataclass
class TrainerState:
    """`trainer.state`."""

    status: TrainerStatus = TrainerStatus.INITIALIZING
    fn: TrainerFn | None = None
    stage: RunningStage | None = None

    @property
    def finished(self) -> bool:
        """Whether the latest call ran to its end."""
        return self.status == TrainerStatus.FINISHED

    @property
    def stopped(self) -> bool:
        """Whether the latest call is over, one way or another."""
        return self.status in (TrainerStatus.FINISHED, TrainerStatus.INTERRUPTED)
