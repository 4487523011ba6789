"""Logging how busy the device and the host are."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...plugins.accelerators import CPUAccelerator, get_cpu_stats
from .callback import Callback
from .run_queries import is_logging_step, require_logger

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer


class DeviceStatsMonitor(Callback):
    """Logs the accelerator's figures before and after the batches of logging steps, as `DeviceStatsMonitor.<hook>/...`.

    Args:
        cpu_stats: Whether to add the host's figures, which needs psutil. By default only when running on the CPU.
    """

    def __init__(self, cpu_stats: bool | None = None) -> None:
        self._cpu_stats = cpu_stats

    def _reads_host(self, trainer: Trainer) -> bool:
        if self._cpu_stats is None:
            return trainer.strategy.root_device.type == "cpu"
        return self._cpu_stats

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "predict":
            require_logger(self, trainer)
        if self._reads_host(trainer):
            get_cpu_stats()  # processor use is measured from one call to the next

    def _log(self, trainer: Trainer, hook: str, step: int) -> None:
        if not is_logging_step(trainer, step + 1) or trainer.sanity_checking or not trainer.is_global_zero:
            return
        is_host = type(trainer.accelerator).get_device_stats is CPUAccelerator.get_device_stats
        if is_host:
            stats = {}
        else:
            stats = dict(trainer.accelerator.get_device_stats(trainer.strategy.root_device))
        stats |= get_cpu_stats() if self._reads_host(trainer) else {}
        if stats:
            for logger in trainer.loggers:
                start = f"{type(self).__qualname__}.{hook}{logger.group_separator}"
                logger.log_metrics({start + name: value for name, value in stats.items()}, step=step)
                logger.save()

    def _log_evaluation(self, trainer: Trainer, word: str, moment: str, dataloader_idx: int) -> None:
        step = trainer.fit_loop.progress.evaluation_steps.get(f"{word} {dataloader_idx}", 0)
        self._log(trainer, f"on_{word}_batch_{moment}", step)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not trainer.fit_loop.progress.window_batches:
            self._log(trainer, "on_train_batch_start", trainer.fit_loop.progress.windows)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not trainer.fit_loop.progress.window_batches:
            self._log(trainer, "on_train_batch_end", trainer.fit_loop.progress.windows - 1)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._log_evaluation(trainer, "validation", "start", dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._log_evaluation(trainer, "validation", "end", dataloader_idx)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._log_evaluation(trainer, "test", "start", dataloader_idx)

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._log_evaluation(trainer, "test", "end", dataloader_idx)
