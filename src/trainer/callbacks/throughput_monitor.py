"""Logging the speed of the loops."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from ...utils.throughput import Throughput, get_available_flops
from ..metrics import to_floats
from .callback import Callback
from .run_queries import is_logging_step, log_row

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer


def _count_of(value: Any) -> Any:
    """A count on a device, such as the sum of a mask, stays there until the clock is read."""
    is_away = isinstance(value, torch.Tensor) and not value.is_cpu
    if is_away:
        return value.detach().reshape(()).long()
    return int(value)


class ThroughputMonitor(Callback):
    """Logs batches, samples and tokens a second, as `train/device/samples_per_sec` and so on.

    If the module has `flops_per_batch` (see `measure_flops`), there are also FLOPs a second and the MFU. The time of
    validation does not count for training. The device is only waited for at logging steps. Without a logger, the
    figures go to `trainer.callback_metrics`. A batch that several devices share counts once, and `flops_per_batch` is
    that of the whole model.

    Args:
        batch_size_fn: Takes a batch, and returns its number of samples.
        length_fn: Takes a batch, and returns its number of tokens or other items.
        kwargs: For `Throughput`. `available_flops` is needed for the MFU, except on an A100, H100 or H200.
    """

    def __init__(
        self, batch_size_fn: Callable[[Any], int], length_fn: Callable[[Any], int] | None = None, **kwargs: Any
    ) -> None:
        Throughput(**kwargs)  # a wrong argument shows now rather than in the run
        self.batch_size_fn = batch_size_fn
        self.length_fn = length_fn
        self.kwargs = kwargs
        self._totals: dict[str, dict[str, Any]] = {}
        self._rates: dict[str, Throughput] = {}
        self._flops: dict[str, int] = {}
        self._running: str | None = None
        self._since = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {stage: to_floats(totals) for stage, totals in self._totals.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._totals = {stage: dict(totals) for stage, totals in state_dict.items()}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._rates = {}
        self._running = None

    def _fetch_counts(self) -> None:
        """Bring the counts that are on the device to the host."""
        self._totals = self.state_dict()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fetch_counts()

    on_test_end = on_predict_end = on_train_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._fetch_counts()

    def _read_clock(self, trainer: Trainer) -> None:
        device = trainer.strategy.root_device
        if device.type != "cpu":
            torch.get_device_module(device.type).synchronize()
        before = self._since
        self._since = perf_counter()
        if self._running is not None:
            self._totals[self._running]["time"] += self._since - before
        self._fetch_counts()

    def _switch_to(self, stage: str | None, trainer: Trainer) -> None:
        self._read_clock(trainer)
        self._running = stage
        if stage is not None and stage not in self._rates:
            is_half = "16" in str(trainer.precision)
            peak = get_available_flops(
                trainer.strategy.root_device, torch.half if is_half else trainer.lightning_module.dtype
            )
            ranks = trainer.world_size
            group_size = ranks // len(trainer.strategy.ranks.data_ranks)
            defaults: dict[str, Any] = {"available_flops": peak, "world_size": ranks, "devices_per_batch": group_size}
            self._rates[stage] = Throughput(**defaults | self.kwargs)
            empty: dict[str, Any] = {"time": 0.0, "batches": 0, "samples": 0, "lengths": 0 if self.length_fn else None}
            self._rates[stage].update(**self._totals.setdefault(stage, empty))

    def _count(self, trainer: Trainer, batch: Any, step: int | None = None, is_due: bool = True) -> None:
        stage = self._running
        is_padding = trainer.strategy.is_filling or trainer._current_run.metrics.is_padding
        if stage is None or not trainer.is_global_zero or is_padding:
            return
        totals = self._totals[stage]
        totals["batches"] += 1
        totals["samples"] = totals["samples"] + _count_of(self.batch_size_fn(batch))
        if self.length_fn:
            totals["lengths"] = totals["lengths"] + _count_of(self.length_fn(batch))
        if flops := getattr(trainer.lightning_module, "flops_per_batch", None):
            self._flops[stage] = self._flops.get(stage, 0) + flops
        step = totals["batches"] - 1 if step is None else step
        if is_due and is_logging_step(trainer, step + 1):
            self._read_clock(trainer)
            rates = self._rates[stage]
            rates.update(**self._totals[stage], flops=self._flops.pop(stage, None))
            row = {f"{stage}{rates.separator}{name}": value for name, value in rates.compute().items()}
            log_row(trainer, row, step)
            if not trainer.loggers:
                trainer.callback_metrics.update({name: torch.tensor(value) for name, value in row.items()})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch_to("train", trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        progress = trainer.fit_loop.progress
        self._count(trainer, batch, progress.windows - 1, is_due=not progress.window_batches)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch_to(None if trainer.sanity_checking else "validate", trainer)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._count(trainer, batch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch_to("train" if "train" in self._rates else None, trainer)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch_to("test", trainer)

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._count(trainer, batch)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch_to("predict", trainer)

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._count(trainer, batch)
