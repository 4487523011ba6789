"""Stopping when the loss jumps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...errors import MisconfigurationException
from ...utils.spikes import SpikeWatch, TrainingSpikeException
from .callback import Callback

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer

__all__ = ["SpikeDetection", "TrainingSpikeException"]


class SpikeDetection(SpikeWatch, Callback):
    """Raises `TrainingSpikeException` on all ranks when one's loss is far worse than its recent mean.

    It reads the loss and asks the other ranks at each step, which makes the host wait for the device.

    Args:
        mode: Whether a good loss is low (`"min"`) or high (`"max"`).
        window: How many batches the mean covers.
        warmup: How many batches at the start of training are not judged.
        atol: A spike is at least this much worse than the mean, if given.
        rtol: And at least this multiple of the mean worse, if given.
        exclude_batches_path: The JSON file that lists the suspect batches: the spike's and the one before it. By
            default `skip_batches.json` in the Trainer's `default_root_dir`.
        finite_only: Whether a loss that is not finite is a spike.
    """

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if "loss" not in outputs and not pl_module.automatic_optimization:
            raise MisconfigurationException("SpikeDetection needs the loss. Return it from training_step.")
        is_warm = trainer.fit_loop.progress.total_batches > self.warmup
        self.judge(trainer.strategy, outputs.get("loss"), batch_idx, is_warm, trainer.default_root_dir)
