"""Exception types, for every layer."""

import signal


class MisconfigurationException(ValueError):
    """A setting, or something that user code returned, cannot work. The message says what to change."""


class MissingMetricError(MisconfigurationException, RuntimeError):
    """A callback or scheduler monitors a metric that was never logged."""


class CudaGraphError(MisconfigurationException):
    """The training step cannot be replayed as a CUDA graph. The message names the cause and the line."""


class NotInFulmenError(MisconfigurationException, NotImplementedError):
    """A part of Lightning that Fulmen does not have was used."""


class PossibleUserWarning(UserWarning):
    """A warning that may be a false alarm. `POSSIBLE_USER_WARNINGS=off` in the environment hides these."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be used. The message names the file and the cause."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint is empty, cut short, corrupted or not a checkpoint at all."""


class RankError(RuntimeError):
    """Another process of the run failed. The message has its rank and its traceback."""


class Preempted(SystemExit):
    """A signal ended the run in good order. The exit code is 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal = signal.Signals(signal_number)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (int(self.signal),)
