"""What a Trainer tells about itself."""

from __future__ import annotations

import math
import os
from functools import cached_property
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from ..loggers.logger import Logger
from ..plugins.precision import Precision
from ..utils.storage import Path
from .callbacks.callback import Callback, Checkpoint
from .callbacks.early_stopping import EarlyStopping
from .callbacks.progress_bar import ProgressBar
from .loops.fit import FitLoop
from .loops.lightning_names import PassView, ResultNames
from .metrics import to_floats
from .module import LightningModule
from .optimizers import LRSchedulerConfig
from .run.run import Run
from .setup import flags
from .setup.connector import AcceleratorConnector
from .state.settings import Settings
from .state.states import RunningStage, TrainerStatus

T = TypeVar("T")


def _of_strategy(name: str, doc: str) -> Any:
    return property(lambda trainer: getattr(trainer.strategy, name), doc=doc)


def _of_fit_loop(name: str, doc: str) -> Any:
    return property(lambda trainer: getattr(trainer.fit_loop, name), doc=doc)


def _in_stage(stage: RunningStage, doc: str) -> Any:
    def switch(trainer: TrainerProperties, is_on: bool) -> None:
        if is_on or trainer.state.stage == stage:
            trainer.state.stage = stage if is_on else None

    return property(lambda trainer: trainer.state.stage == stage, switch, doc=doc)


def _of_data(kind: str, name: str, doc: str) -> Any:
    return property(lambda self: getattr(self._current_run.data[kind], name), doc=doc)


class TrainerProperties(Settings):
    """The properties of `Trainer`."""

    fit_loop: FitLoop
    callbacks: list[Callback]
    _current_run: Run
    _preset_ckpt_path: Path | None = None
    _log_dir_of_rank_zero: str | None = None

    # Hardware

    accelerator = _of_strategy("accelerator", "The kind of device.")
    model = _of_strategy("model", "The module inside the strategy's wrapper, if that has one.")
    num_nodes: int = _of_strategy("num_nodes", "The number of machines.")
    world_size: int = _of_strategy("world_size", "The number of processes.")
    global_rank: int = _of_strategy("global_rank", "This process's index among all processes.")
    local_rank: int = _of_strategy("local_rank", "This process's index on its node.")
    node_rank: int = _of_strategy("node_rank", "The index of this process's node.")
    is_global_zero: bool = _of_strategy("is_global_zero", "Whether this process writes logs and checkpoints.")
    precision_plugin: Precision = _of_strategy("precision_plugin", "The precision plugin.")
    lightning_module: LightningModule = _of_strategy("lightning_module", "The module of the latest call.")
    distributed_sampler_kwargs = _of_strategy("distributed_sampler_kwargs", "How data sets are split over ranks.")

    @property
    def device_ids(self) -> list[int]:
        """The indices of this node's devices."""
        devices = self.strategy.parallel_devices
        return [place if device.index is None else device.index for place, device in enumerate(devices)]

    @property
    def num_devices(self) -> int:
        """The number of devices on this node."""
        return len(self.device_ids)

    @property
    def precision(self) -> str:
        """The precision's full name, such as `"bf16-mixed"`."""
        return self.precision_plugin.precision

    @property
    def scaler(self) -> Any:
        """The gradient scaler, if the precision has one."""
        return getattr(self.precision_plugin, "scaler", None)

    @property
    def _accelerator_connector(self) -> AcceleratorConnector:
        connector = object.__new__(AcceleratorConnector)
        connector.strategy = self.strategy
        return connector

    # Progress

    max_epochs = _of_fit_loop("max_epochs", "The epoch at which training ends; -1 for none.")
    min_epochs = _of_fit_loop("min_epochs", "The epochs before which `should_stop` has no effect.")
    max_steps = _of_fit_loop("max_steps", "The step at which training ends; -1 for none.")
    min_steps = _of_fit_loop("min_steps", "The steps before which `should_stop` has no effect.")
    training: bool = _in_stage(RunningStage.TRAINING, "Whether the training loop is running.")
    sanity_checking: bool = _in_stage(RunningStage.SANITY_CHECKING, "Whether the sanity check is running.")
    validating: bool = _in_stage(RunningStage.VALIDATING, "Whether the validation loop is running.")
    testing: bool = _in_stage(RunningStage.TESTING, "Whether the test loop is running.")
    predicting: bool = _in_stage(RunningStage.PREDICTING, "Whether the prediction loop is running.")

    @property
    def evaluating(self) -> bool:
        """Whether the sanity check, validation or testing is running."""
        return self.state.stage is not None and self.state.stage.evaluating

    @property
    def interrupted(self) -> bool:
        """Whether an exception or a signal ended the latest call."""
        return self.state.status == TrainerStatus.INTERRUPTED

    @property
    def received_sigterm(self) -> bool:
        """Whether this process was told to stop by a signal."""
        return self._current_run.signals.received is not None

    @property
    def global_step(self) -> int:
        """The number of optimizer steps so far."""
        return self.fit_loop.progress.global_step

    @property
    def current_epoch(self) -> int:
        """The index of the running epoch; after `fit`, the number of epochs."""
        return self.fit_loop.progress.epoch

    @property
    def is_last_batch(self) -> bool:
        """Whether the running batch is its epoch's last."""
        return self.fit_loop.progress.is_last_batch

    @property
    def estimated_stepping_batches(self) -> int | float:
        """The optimizer steps that the whole of `fit` will take, for schedulers. It loads the training data."""
        if self.max_epochs == -1:
            if self.max_steps == -1:
                return math.inf
            return int(self.max_steps)
        if not self._current_run.data["train"].batch_counts:
            self.fit_loop.setup_data()
        if self.num_training_batches == math.inf:
            return int(self.max_steps)
        steps = math.ceil(self.num_training_batches / self.accumulate_grad_batches) * max(self.max_epochs or 1, 1)
        return int(steps if self.max_steps == -1 else min(steps, self.max_steps))

    @property
    def validate_loop(self) -> PassView:
        """What Lightning's loop of this name tells."""
        return PassView(self._current_run, "val")

    @property
    def test_loop(self) -> PassView:
        """What Lightning's loop of this name tells."""
        return PassView(self._current_run, "test")

    @cached_property
    def predict_loop(self) -> Any:
        """The running or latest prediction pass, once there has been one."""
        return PassView(self._current_run, "predict")

    # Data

    train_dataloader = _of_data("train", "loaders", "The training loader or loaders, once they are built.")
    val_dataloaders = _of_data("val", "loaders", "The validation loader or loaders, once they are built.")
    test_dataloaders = _of_data("test", "loaders", "The test loader or loaders, once they are built.")
    predict_dataloaders = _of_data("predict", "loaders", "The prediction loader or loaders, once they are built.")
    num_val_batches = _of_data("val", "loader_counts", "This rank's batches of each validation loader.")
    num_test_batches = _of_data("test", "loader_counts", "This rank's batches of each test loader.")
    num_predict_batches = _of_data("predict", "loader_counts", "This rank's batches of each prediction loader.")

    @property
    def num_training_batches(self) -> int | float:
        """The batches of an epoch: infinity if the data has no length, or is not loaded yet."""
        return self._current_run.data["train"].first_count

    @property
    def num_sanity_val_batches(self) -> list[int | float]:
        """The batches that the sanity check takes of each validation loader."""
        return [min(count, self.num_sanity_val_steps) for count in self.num_val_batches]

    @property
    def val_check_batch(self) -> int | float:
        """The training batches between two validations."""
        return self.fit_loop.validation.every_batches

    @val_check_batch.setter
    def val_check_batch(self, batches: int) -> None:
        self.val_check_interval = flags.whole("val_check_batch", batches, 1)
        self.fit_loop.validation.measure()

    @property
    def enable_validation(self) -> bool:
        """Whether `fit` validates."""
        return self._current_run.validates

    # Optimizers

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers from `configure_optimizers`."""
        return self._current_run.optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        self.strategy.optimizers = list(optimizers)
        self._current_run.build_optimizers = None
        if self.training and hasattr(self.fit_loop, "step"):
            self.fit_loop.setup()

    @property
    def lr_scheduler_configs(self) -> list[LRSchedulerConfig]:
        """The schedulers from `configure_optimizers`, with their settings."""
        return self._current_run.scheduler_configs

    # Metrics and loggers

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """The latest value of everything that was logged."""
        self._current_run.metrics.publish()
        return self._current_run.metrics.for_callbacks

    @property
    def logged_metrics(self) -> dict[str, Tensor]:
        """The latest value of everything that was logged for loggers."""
        self._current_run.metrics.publish()
        return self._current_run.metrics.for_loggers

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        """The latest value of everything that was logged with `prog_bar=True`."""
        self._current_run.metrics.publish()
        shown = self._current_run.metrics.for_progress_bar
        shown.update(to_floats(shown))
        return shown

    @property
    def _results(self) -> ResultNames:
        return ResultNames()

    @property
    def logger(self) -> Any:
        """The first logger, if there is one."""
        return self.loggers[0] if self.loggers else None

    @logger.setter
    def logger(self, logger: Logger | None) -> None:
        self.loggers = [logger] if logger else []

    @property
    def log_dir(self) -> str | None:
        """The first logger's folder, or else `default_root_dir`. It is the same on all ranks."""
        if self._log_dir_of_rank_zero is not None and not self.is_global_zero:
            return self._log_dir_of_rank_zero
        if self.loggers:
            return self.loggers[0].log_dir or self.loggers[0].save_dir
        return self.default_root_dir

    @property
    def ckpt_path(self) -> str | None:
        """The checkpoint that the latest call loaded. One that you set is loaded by every call that is given none."""
        return self._current_run.ckpt_path

    @ckpt_path.setter
    def ckpt_path(self, path: Path | None) -> None:
        self._current_run.ckpt_path = self._preset_ckpt_path = None if path is None else os.fspath(path)

    # Callbacks

    def _callbacks_of(self, kind: type[T]) -> list[T]:
        return [callback for callback in self.callbacks if isinstance(callback, kind)]

    @property
    def checkpoint_callbacks(self) -> list[Checkpoint]:
        """The callbacks that save checkpoints."""
        return self._callbacks_of(Checkpoint)

    @property
    def checkpoint_callback(self) -> Any:
        """The first callback that saves checkpoints, if there is one."""
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callbacks(self) -> list[EarlyStopping]:
        """The `EarlyStopping` callbacks."""
        return self._callbacks_of(EarlyStopping)

    @property
    def early_stopping_callback(self) -> EarlyStopping | None:
        """The first `EarlyStopping` callback, if there is one."""
        return next(iter(self.early_stopping_callbacks), None)

    @property
    def progress_bar_callback(self) -> ProgressBar | None:
        """The progress bar, if there is one."""
        return next(iter(self._callbacks_of(ProgressBar)), None)
