"""Saving a checkpoint when a run fails."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING

from ...errors import MisconfigurationException, without_passwords
from ...utils import storage
from ...utils.storage import Path
from .callback import Checkpoint
from .checkpoint_names import NON_FINITE
from .non_finite import non_finite_weights
from .run_queries import is_sharded

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer

_SECONDS_TO_MEET = 3.0


class OnExceptionCheckpoint(Checkpoint):
    """Saves `dirpath/filename.ckpt` when an exception ends the run.

    If only some ranks fail, the others cannot be asked for their part. A failing rank then saves the weights alone,
    unless they are sharded. Such a file, or one whose weights are not finite, does not replace an earlier one.
    """

    FILE_EXTENSION = ".ckpt"

    _non_finite_at_start: tuple[str, ...] = ()

    def __init__(self, dirpath: Path, filename: str = "on_exception") -> None:
        if not filename:
            raise MisconfigurationException("OnExceptionCheckpoint needs a filename, such as 'on_exception'.")
        self.dirpath = dirpath
        self.filename = filename

    @property
    def ckpt_path(self) -> str:
        """Where the checkpoint goes."""
        return os.path.join(self.dirpath, self.filename + self.FILE_EXTENSION)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._non_finite_at_start = tuple(non_finite_weights(pl_module))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        strategy = trainer.strategy
        if strategy.ranks.all_arrive(f"exception/{trainer.fit_loop.progress.total_batches}", _SECONDS_TO_MEET):
            path = self.ckpt_path
            is_spoiled = bool(set(non_finite_weights(pl_module)).difference(self._non_finite_at_start))
            if strategy.reduce_boolean_decision(is_spoiled, all=False):
                path = strategy.ranks.on_rank_zero(lambda: self._beside_earlier(f"{NON_FINITE}-{self.filename}"))
            trainer.save_checkpoint(path)
        elif is_sharded(pl_module):
            path = without_passwords(self.ckpt_path)
            warnings.warn(f"{path} is not saved: the other ranks hold parts of the weights.", stacklevel=1)
        else:
            path = self._beside_earlier(f"{self.filename}-weights")
            strategy.checkpoint_io.save_checkpoint(trainer._checkpoint(weights_only=True), path)
            warnings.warn(f"{without_passwords(path)} holds only weights, as not all ranks failed.", stacklevel=1)

    def _beside_earlier(self, name: str) -> str:
        """The path for a checkpoint that must not replace one from which a run can go on."""
        if storage.exists(self.ckpt_path):
            return os.path.join(self.dirpath, name + self.FILE_EXTENSION)
        return self.ckpt_path
