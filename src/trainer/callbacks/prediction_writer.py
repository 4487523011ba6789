"""Writing predictions as they are made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from ...errors import MisconfigurationException
from ...utils.messages import unknown_choice
from ..state.states import _Named
from .callback import Callback

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer


class WriteInterval(_Named):
    """When a prediction writer is called."""

    BATCH = "batch"
    EPOCH = "epoch"
    BATCH_AND_EPOCH = "batch_and_epoch"

    @property
    def on_batch(self) -> bool:
        """Whether it is called after each batch."""
        return self != WriteInterval.EPOCH

    @property
    def on_epoch(self) -> bool:
        """Whether it is called after the last batch."""
        return self != WriteInterval.BATCH


class BasePredictionWriter(Callback):
    """Subclass this to store predictions. Each rank gets its own share, and each sample comes once.

    Args:
        write_interval: Which of the two methods are called: `"batch"`, `"epoch"` or `"batch_and_epoch"`.
    """

    def __init__(self, write_interval: Literal["batch", "epoch", "batch_and_epoch"] = "batch") -> None:
        if write_interval not in list(WriteInterval):
            raise unknown_choice("write_interval", write_interval, map(str, WriteInterval))
        self.interval = WriteInterval(write_interval)

    @property
    def needs_predictions(self) -> bool:
        """Whether the loop has to keep the predictions for this writer."""
        return self.interval.on_epoch

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        """Store one batch's prediction. `batch_indices` are its samples' places in the data set."""
        raise self._missing("write_on_batch_end")

    def write_on_epoch_end(
        self, trainer: Trainer, pl_module: LightningModule, predictions: Sequence[Any], batch_indices: Sequence[Any]
    ) -> None:
        """Store all predictions. `batch_indices[loader][batch]` are a batch's places in the data set."""
        raise self._missing("write_on_epoch_end")

    def _missing(self, method: str) -> MisconfigurationException:
        return MisconfigurationException(
            f"With write_interval='{self.interval}', {type(self).__name__} needs a {method} method. Add one."
        )

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self.interval.on_batch and not trainer.strategy.is_filling:
            indices = trainer.predict_loop.current_batch_indices
            self.write_on_batch_end(trainer, pl_module, outputs, indices, batch, batch_idx, dataloader_idx)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.interval.on_epoch:
            loop = trainer.predict_loop
            self.write_on_epoch_end(trainer, pl_module, loop.result(of_all_ranks=False), loop.batch_indices)
