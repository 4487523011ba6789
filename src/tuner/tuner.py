"""Running a search on its own, outside training."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from ..errors import MisconfigurationException
from ..trainer.callbacks.callback import Callback, Checkpoint
from ..trainer.callbacks.model_summary import ModelSummary
from ..trainer.callbacks.progress_bar import ProgressBar
from ..trainer.profilers.profiler import PassThroughProfiler
from ..utils.messages import unknown_choice
from ..utils.random_state import isolate_rng
from .batch_size import BatchSizeFinder
from .learning_rate import LearningRateCurve, LearningRateFinder
from .trial import borrowed

if TYPE_CHECKING:
    from ..trainer.datamodule import LightningDataModule
    from ..trainer.module import LightningModule
    from ..trainer.trainer import Trainer

Method = Literal["fit", "validate", "test", "predict"]


class Tuner:
    """Searches with a Trainer's settings. The Trainer, the weights and the random state are left as they were."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def lr_find(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        method: Method = "fit",
        min_lr: float = 1e-8,
        max_lr: float = 1,
        num_training: int = 100,
        mode: str = "exponential",
        early_stop_threshold: float | None = 4.0,
        update_attr: bool = True,
        attr_name: str = "",
    ) -> LearningRateCurve | None:
        """Try `num_training` rising learning rates. The data is as for `fit`, the rest as for `LearningRateFinder`."""
        if method != "fit":
            raise unknown_choice("lr_find: method", method, ["fit"])
        finder = LearningRateFinder(min_lr, max_lr, num_training, mode, early_stop_threshold, update_attr, attr_name)
        self._run(finder, method, model, train_dataloaders, val_dataloaders, dataloaders, datamodule)
        finder._apply(model)  # spawned ranks have set it on their copies only
        return finder.optimal_lr

    def scale_batch_size(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        method: Method = "fit",
        mode: str = "power",
        steps_per_trial: int = 3,
        init_val: int = 2,
        max_trials: int = 25,
        batch_arg_name: str = "batch_size",
        margin: float = 0.05,
        max_val: int = 8192,
    ) -> int | None:
        """Set and return the largest batch size that fits for the Trainer's `method`. See `BatchSizeFinder`."""
        if method not in ("fit", "validate", "test", "predict"):
            raise unknown_choice("method", method, ("fit", "validate", "test", "predict"))
        finder = BatchSizeFinder(mode, steps_per_trial, init_val, max_trials, batch_arg_name, margin, max_val)
        self._run(finder, method, model, train_dataloaders, val_dataloaders, dataloaders, datamodule)
        return finder.optimal_batch_size

    def _run(
        self, finder: Callback, method: str, model: Any, train: Any, val: Any, other: Any, datamodule: Any
    ) -> None:
        trainer = self._trainer
        if (other is not None) if method == "fit" else (train is not None or val is not None):
            wanted = "train_dataloaders and val_dataloaders" if method == "fit" else "dataloaders"
            raise MisconfigurationException(f"With method={method!r}, pass the data as {wanted}.")
        if any(isinstance(callback, type(finder)) for callback in trainer.callbacks):
            raise MisconfigurationException(
                f"The Trainer has a {type(finder).__name__}, which searches by itself. Use that or the Tuner."
            )
        # In `fit` the other callbacks get to set the module up, as they would for training. No trial calls them.
        left_out = (Checkpoint, ProgressBar, ModelSummary, LearningRateFinder, BatchSizeFinder)
        kept = [callback for callback in trainer.callbacks if method == "fit" and not isinstance(callback, left_out)]
        with isolate_rng(), borrowed(trainer, [*kept, finder], steps=0):
            trainer.profiler = PassThroughProfiler()
            if method == "fit":
                trainer.fit(model, train, val, datamodule)
            else:
                trainer.limit_val_batches = trainer.limit_test_batches = trainer.limit_predict_batches = 1
                quiet = {"return_predictions" if method == "predict" else "verbose": False}
                getattr(trainer, method)(model, other, datamodule=datamodule, **quiet)
            used = trainer.datamodule
        trainer.datamodule = used
