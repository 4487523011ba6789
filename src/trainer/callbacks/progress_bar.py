"""The base class of progress bars."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from .callback import Callback

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer


def get_standard_metrics(trainer: Trainer) -> dict[str, Any]:
    """What every bar shows: the loggers' version as `v_num`, if they have one."""
    versions = dict.fromkeys(logger.version for logger in trainer.loggers if logger.version not in (None, ""))
    if not versions:
        return {}
    version = "_".join(map(str, versions)) if len(versions) > 1 else next(iter(versions))
    return {"v_num": version[-4:] if isinstance(version, str) else version}


class ProgressBar(Callback):
    """Knows what there is to show. A subclass draws it."""

    _trainer: Trainer | None = None
    _enabled = True
    _current_eval_dataloader_idx: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trainer": None}

    @property
    def trainer(self) -> Trainer:
        """The Trainer of the latest run."""
        if self._trainer is None:
            raise RuntimeError(
                f"{type(self).__name__} has no Trainer before a run. If it overrides setup, call super().setup(...)."
            )
        return self._trainer

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        if not trainer.is_global_zero:
            self.disable()

    @property
    def is_enabled(self) -> bool:
        """Whether anything is drawn."""
        return self._enabled

    @property
    def is_disabled(self) -> bool:
        """Whether nothing is drawn."""
        return not self.is_enabled

    def enable(self) -> None:
        """Draw the bars that begin from now on."""
        self._enabled = True

    def disable(self) -> None:
        """Draw nothing, as on all ranks but zero."""
        self._enabled = False

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print without breaking the bar."""
        print(*args, **kwargs)

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        """What is shown beside the bar: `v_num`, what was logged with `prog_bar=True`, and the run's statistics."""
        run = trainer._current_run
        statistics = {}
        if run.statistics is not None:
            run.metrics.publish()
            statistics = run.statistics.for_progress_bar(run.metrics.for_progress_bar)
        return get_standard_metrics(trainer) | trainer.progress_bar_metrics | statistics

    # Titles

    @property
    def sanity_check_description(self) -> str:
        """The title of the sanity check's bar."""
        return "Sanity Checking"

    @property
    def train_description(self) -> str:
        """The title of the training bar before the first epoch."""
        return "Training"

    @property
    def validation_description(self) -> str:
        """The title of the validation bar."""
        return "Validation"

    @property
    def test_description(self) -> str:
        """The title of the test bar."""
        return "Testing"

    @property
    def predict_description(self) -> str:
        """The title of the prediction bar."""
        return "Predicting"

    # Lengths, which are infinite where they are not known

    @property
    def total_train_batches(self) -> float:
        """The batches of this epoch. With only `max_steps` as the limit, those up to there."""
        trainer = self.trainer
        progress = self.trainer.fit_loop.progress
        if (
            trainer.max_epochs in (-1, None)
            and trainer.max_steps > 0
            and trainer.lightning_module.automatic_optimization
        ):
            left = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches - progress.window_batches
            return min(trainer.num_training_batches, progress.batches + left)
        return trainer.num_training_batches

    @property
    def total_val_batches(self) -> float:
        """The batches of all validation loaders, or 0 in an epoch without validation."""
        if self.trainer.fit_loop.validation.is_on_this_epoch:
            return sum(self._pass_lengths("val"))
        return 0

    @property
    def total_val_batches_current_dataloader(self) -> float:
        """The batches of the validation loader that is running."""
        return min(
            self._of_loader("val"), self.trainer.num_sanity_val_steps if self.trainer.sanity_checking else math.inf
        )

    @property
    def total_test_batches_current_dataloader(self) -> float:
        """The batches of the test loader that is running."""
        return self._of_loader("test")

    @property
    def total_predict_batches_current_dataloader(self) -> float:
        """The batches of the prediction loader that is running."""
        return self._of_loader("predict")

    def _pass_lengths(self, kind: str) -> list[int | float]:
        """Loaders that a `CombinedLoader` reads side by side have one between them."""
        return self.trainer._current_run.data[kind].batch_counts

    def _of_loader(self, kind: str) -> float:
        lengths = self._pass_lengths(kind)
        index = self._current_eval_dataloader_idx or 0
        return lengths[index] if index < len(lengths) else math.inf

    def has_dataloader_changed(self, dataloader_idx: int) -> bool:
        """Note which loader is running, and tell whether it is another than at the last call."""
        before = self._current_eval_dataloader_idx
        self._current_eval_dataloader_idx = dataloader_idx
        return before != dataloader_idx

    def reset_dataloader_idx_tracker(self) -> None:
        """Forget which loader was running."""
        self._current_eval_dataloader_idx = None
