"""Saving a checkpoint when a run fails."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING

from ...errors import MisconfigurationException
from ...utils.storage import Path
from .callback import Checkpoint
from .situation import is_sharded

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer

_SECONDS_TO_MEET = 3.0


class OnExceptionCheckpoint(Checkpoint):
    """Saves `dirpath/filename.ckpt` when an exception ends the run.

    If only some ranks fail, the others cannot be asked for their part. A failing rank then saves the weights alone,
    unless they are sharded.
    """

    FILE_EXTENSION = ".ckpt"

    def __init__(self, dirpath: Path, filename: str = "on_exception") -> None:
        if not filename:
            raise MisconfigurationException("OnExceptionCheckpoint needs a filename, such as 'on_exception'.")
        self.dirpath, self.filename = dirpath, filename

    @property
    def ckpt_path(self) -> str:
        """Where the checkpoint goes."""
        return os.path.join(self.dirpath, self.filename + self.FILE_EXTENSION)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        strategy = trainer.strategy
        if strategy.all_arrive(f"exception/{trainer.fit_loop.progress.total_batches}", _SECONDS_TO_MEET):
            trainer.save_checkpoint(self.ckpt_path)
        elif is_sharded(pl_module):
            warnings.warn(f"{self.ckpt_path} is not saved: the other ranks hold parts of the weights.", stacklevel=1)
        else:
            strategy.checkpoint_io.save_checkpoint(trainer._checkpoint(weights_only=True), self.ckpt_path)
            warnings.warn(f"{self.ckpt_path} holds only weights, as not all ranks failed.", stacklevel=1)
