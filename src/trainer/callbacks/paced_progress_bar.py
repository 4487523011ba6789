"""When a progress bar is redrawn, whichever library draws it."""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING, Any

from ...errors import MisconfigurationException
from .progress_bar import ProgressBar
from .screen import can_redraw

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer

_TERMINAL_SECONDS = 0.1
_FILE_SECONDS = 2.0


class PacedProgressBar(ProgressBar):
    """Redraws by the clock, so that a fast step pays next to nothing.

    A subclass has one bar for each of `"train"`, `"val"`, `"test"` and `"predict"`, and writes the four methods
    that open, restart, draw and close one.
    """

    def __init__(self, refresh_rate: int, leave: bool) -> None:
        if not isinstance(refresh_rate, int) or refresh_rate < 0:
            raise MisconfigurationException(
                f"refresh_rate={refresh_rate!r} must be a number of batches, or 0 to show no bar."
            )
        self._refresh_rate = refresh_rate
        self._leave = leave
        self._next_redraw = 0.0
        self._waits_for_metrics = False
        self._evaluated = 0

    @property
    def refresh_rate(self) -> int:
        """The bar is only redrawn at multiples of this many batches."""
        return self._refresh_rate

    @property
    def is_enabled(self) -> bool:
        return self._enabled and self._refresh_rate > 0

    def _open(self, kind: str) -> None:
        raise NotImplementedError

    def _restart(self, kind: str, title: str, done: int, total: int | None) -> None:
        raise NotImplementedError

    def _draw(self, kind: str, done: int, metrics: dict[str, Any] | None = None) -> None:
        raise NotImplementedError

    def _close(self, kind: str) -> None:
        raise NotImplementedError

    def _is_redraw_due(self, done: int) -> bool:
        if not self.is_enabled or done % self.refresh_rate:
            return False
        self._next_redraw = monotonic() + (_TERMINAL_SECONDS if can_redraw() else _FILE_SECONDS)
        return True

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open("train")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        done = trainer.fit_loop.progress.batches
        self._restart("train", f"Epoch {trainer.current_epoch}", done, _known(self.total_train_batches))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if monotonic() >= self._next_redraw and self._is_redraw_due(batch_idx + 1):
            # Reading a value makes the host wait for the device, so there it is left to the steps that log anyway.
            self._waits_for_metrics = trainer.strategy.root_device.type != "cpu"
            self._draw(
                "train", batch_idx + 1, None if self._waits_for_metrics else self.get_metrics(trainer, pl_module)
            )
        if self._waits_for_metrics and _is_logging_step(trainer):
            self._waits_for_metrics = False
            self._draw_training(trainer, pl_module)

    def _draw_training(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_enabled:
            self._draw("train", trainer.fit_loop.progress.batches, self.get_metrics(trainer, pl_module))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw_training(trainer, pl_module)
        if self._leave:
            self._close("train")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._leave:
            self._draw_training(trainer, pl_module)
        self._close("train")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        for kind in ("val", "test", "predict", "train"):
            self._close(kind)

    # Evaluation

    def _begin_pass(self, kind: str) -> None:
        self.reset_dataloader_idx_tracker()
        self._evaluated = 0
        self._open(kind)

    def _after_batch(self, kind: str, title: str, batch_idx: int, dataloader_idx: int) -> None:
        self._evaluated = batch_idx + 1
        if batch_idx == 0:
            self.has_dataloader_changed(dataloader_idx)
            total = _known(getattr(self, f"total_{kind}_batches_current_dataloader"))
            self._restart(kind, f"{title} DataLoader {dataloader_idx}", 1, total)
        elif monotonic() >= self._next_redraw and self._is_redraw_due(self._evaluated):
            self._draw(kind, self._evaluated)

    def _end_pass(self, kind: str) -> None:
        if self.is_enabled:
            self._draw(kind, self._evaluated)
        self._close(kind)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_pass("val")

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if trainer.sanity_checking:
            title = self.sanity_check_description
        else:
            title = self.validation_description
        self._after_batch("val", title, batch_idx, dataloader_idx)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_pass("val")
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._draw_training(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_pass("test")

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._after_batch("test", self.test_description, batch_idx, dataloader_idx)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_pass("test")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_pass("predict")

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._after_batch("predict", self.predict_description, batch_idx, dataloader_idx)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_pass("predict")


def _is_logging_step(trainer: Trainer) -> bool:
    progress = trainer.fit_loop.progress
    return not progress.window_batches and progress.windows % (trainer.log_every_n_steps or 50) == 0


def _known(length: float) -> int | None:
    return int(length) if math.isfinite(length) else None
