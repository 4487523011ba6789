"""Changing the gradient accumulation from epoch to epoch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...errors import MisconfigurationException
from .callback import Callback

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer


class GradientAccumulationScheduler(Callback):
    """Sets `accumulate_grad_batches` by epoch.

    Args:
        scheduling: From which epoch on, counted from 0, how many batches make a step. `{0: 8, 4: 1}` accumulates
            8 in the first four epochs.
    """

    def __init__(self, scheduling: dict[int, int]) -> None:
        pairs = scheduling.items() if hasattr(scheduling, "items") else ()
        if not pairs or not all(type(epoch) is type(count) is int and epoch >= 0 < count for epoch, count in pairs):
            raise MisconfigurationException(
                f"scheduling={scheduling!r} must map epochs from 0 up to numbers of batches from 1 up, "
                "as in {0: 8, 4: 1}."
            )
        self.scheduling = {0: 1, **scheduling}
        self.epochs = sorted(self.scheduling)
        self._last_set = 1

    def going_to_accumulate_grad_batches(self) -> bool:
        """Whether any epoch accumulates."""
        return max(self.scheduling.values()) > 1

    def get_accumulate_grad_batches(self, epoch: int) -> int:
        """How many batches make a step in this epoch."""
        return self.scheduling[max(start for start in self.epochs if start <= epoch)]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization:
            raise MisconfigurationException(
                "GradientAccumulationScheduler has no effect under manual optimization. Accumulate in training_step."
            )
        if trainer.accumulate_grad_batches not in (1, self._last_set):
            raise MisconfigurationException(
                f"GradientAccumulationScheduler would undo accumulate_grad_batches={trainer.accumulate_grad_batches}. "
                "Use only one of the two."
            )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.accumulate_grad_batches = self._last_set = self.get_accumulate_grad_batches(trainer.current_epoch)
