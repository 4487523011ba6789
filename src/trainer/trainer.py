"""The Trainer: its flags and its four entry points."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal

from ..errors import MisconfigurationException
from ..loggers.logger import DummyLogger, Logger
from ..plugins.accelerators import Accelerator
from ..plugins.precision import Precision
from ..strategies import Strategy
from ..strategies.from_flags import build_strategy, set_language_model_flags
from ..strategies.watching import DEFAULT_SECONDS, checked_seconds
from ..utils import storage
from ..utils.messages import rank_zero_info
from ..utils.secrets import hiding_passwords
from ..utils.storage import Path
from .call import Call, launch
from .callbacks.callback import Callback
from .checkpoints import contents
from .datamodule import LightningDataModule
from .loops.fit import FitLoop
from .module import LightningModule
from .optimizers import check_clipping
from .profilers import profiler_named
from .profilers.profiler import PassThroughProfiler, Profiler
from .properties import TrainerProperties
from .run.run import Run
from .setup import flags
from .setup.compiling import compile_options
from .setup.defaults import complete_callbacks, complete_loggers
from .state.states import TrainerFn, TrainerState, TrainerStatus

Duration = str | timedelta | dict[str, int]
_SAVE_WAIT_SECONDS = 30


class Trainer(TrainerProperties):
    """Trains, validates and tests a `LightningModule`, and predicts with it.

    Args:
        accelerator: `"auto"`, `"cpu"`, `"cuda"`, `"gpu"`, `"mps"` or an `Accelerator`.
        strategy: A name from `StrategyRegistry`, or a `Strategy`. `"auto"` is `"ddp"` for several devices.
        devices: A count, a list of indices, -1 for all, or `"auto"`. On the CPU, the number of processes.
        num_nodes: The number of machines.
        precision: `"32-true"`, `"64-true"`, `"16-true"`, `"bf16-true"`, `"16-mixed"`, `"bf16-mixed"` or a plugin.
        logger: One logger, several, or false for none. The default is TensorBoard if installed, and else CSV.
        callbacks: One callback or several.
        fast_dev_run: Run only this many batches of each kind, without loggers or checkpoints.
        max_epochs: End after this many epochs; -1 for never. The default is 1000 if nothing else ends the run.
        min_epochs: Do not stop early before this many epochs.
        max_steps: End after this many optimizer steps; -1 for never.
        min_steps: Do not stop early before this many optimizer steps.
        max_time: End after this time: `"DD:HH:MM:SS"`, a `timedelta` or a dict of its arguments.
        limit_train_batches: The fraction (a float) or number (an int) of batches to use in each epoch.
        limit_val_batches: The same for validation.
        limit_test_batches: The same for testing.
        limit_predict_batches: The same for prediction.
        overfit_batches: Train and validate on this fraction or number of batches, the same ones in each epoch.
        val_check_interval: Validate after this fraction of an epoch, number of batches, or time.
        check_val_every_n_epoch: Validate only in every nth epoch. With `None`, batches are counted across epochs.
        num_sanity_val_steps: The validation batches to run before training; -1 for all. The default is 2.
        log_every_n_steps: The steps between two rows for the loggers. The default is 50.
        enable_checkpointing: Whether there is a `ModelCheckpoint` by default.
        enable_progress_bar: Whether there is a progress bar by default.
        enable_model_summary: Whether a table of the model's layers is printed by default.
        accumulate_grad_batches: The batches whose gradients are averaged for one optimizer step.
        gradient_clip_val: The norm or value to clip gradients at.
        gradient_clip_algorithm: `"norm"`, the default, or `"value"`.
        deterministic: Whether torch must use deterministic algorithms, or `"warn"` where it has none.
        benchmark: Whether cuDNN tries out its algorithms.
        inference_mode: Whether `validate`, `test` and `predict` use `torch.inference_mode` rather than `no_grad`.
        use_distributed_sampler: Whether loaders are split over the ranks.
        profiler: `"simple"`, `"advanced"`, `"pytorch"` or a `Profiler`.
        detect_anomaly: Whether autograd checks each backward pass for NaN.
        barebones: Turn off loggers, checkpoints, the progress bar, the summary and the sanity check.
        plugins: A `Precision`, a `CheckpointIO`, a `ClusterEnvironment`, or a list of them.
        sync_batchnorm: Whether batch statistics are shared between ranks (CUDA only).
        reload_dataloaders_every_n_epochs: Ask for the loaders again after this many epochs.
        default_root_dir: The folder or fsspec URL for logs and checkpoints. The default is the working folder.
        enable_autolog_hparams: Whether loggers get the hyperparameters at the start of a run.
        compile: Whether the steps run under `torch.compile`, or that function's arguments.
        cuda_graph: Whether the training step is replayed as a CUDA graph. Where it cannot be, `True` raises, and
            `"auto"` warns and goes on without.
        activation_checkpointing: The submodules that run again in the backward pass rather than keep their
            activations: `True` for the repeated blocks, a set of classes, or a function that chooses a module.
        micro_batch_size: Run each training batch in micro-batches of at most this many samples. `"auto"` halves
            them whenever the device's memory runs out.
        fused_loss: Whether a language model's output layer and loss run together in chunks, so that the logits
            never exist whole.
        skip_padding: Whether the blocks of a Hugging Face model that is given a padding mask run on real tokens alone.
        report_stall_after: When several ranks make no progress for this many seconds, a report says where each is.
            `None` turns that off.
    """

    @flags.completing_flags
    def __init__(
        self,
        *,
        accelerator: str | Accelerator = "auto",
        strategy: str | Strategy = "auto",
        devices: list[int] | str | int = "auto",
        num_nodes: int = 1,
        precision: str | int | Precision | None = None,
        logger: Logger | Iterable[Logger] | bool | None = None,
        callbacks: list[Callback] | Callback | None = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: Duration | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        overfit_batches: int | float = 0.0,
        val_check_interval: int | float | Duration | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: int | float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: Profiler | str | None = None,
        detect_anomaly: bool = False,
        barebones: bool = False,
        plugins: Any = None,
        sync_batchnorm: bool = False,
        reload_dataloaders_every_n_epochs: int = 0,
        default_root_dir: Path | None = None,
        enable_autolog_hparams: bool = True,
        compile: bool | dict[str, Any] = False,
        cuda_graph: bool | Literal["auto"] = False,
        activation_checkpointing: Any = None,
        micro_batch_size: int | Literal["auto"] | None = None,
        fused_loss: bool = False,
        skip_padding: bool = False,
        report_stall_after: float | None = DEFAULT_SECONDS,
    ) -> None:
        self.barebones: bool = flags.switch("barebones", barebones, False)
        if barebones:
            flags.refuse_with_barebones(
                logger=logger,
                enable_checkpointing=enable_checkpointing,
                enable_progress_bar=enable_progress_bar,
                enable_model_summary=enable_model_summary,
                num_sanity_val_steps=num_sanity_val_steps,
                log_every_n_steps=log_every_n_steps,
                fast_dev_run=fast_dev_run,
                detect_anomaly=detect_anomaly,
                profiler=profiler,
            )
            logger = False
            num_sanity_val_steps = 0
            log_every_n_steps = 0
        self.fast_dev_run: int = 1 if fast_dev_run is True else flags.whole("fast_dev_run", fast_dev_run or 0, 0)
        self.overfit_batches = flags.share_or_count("overfit_batches", overfit_batches, 0.0)
        if self.overfit_batches:
            limit_train_batches = limit_val_batches = self.overfit_batches
        if batches := self.fast_dev_run:
            rank_zero_info(f"fast_dev_run: each loop runs {batches} batch(es), and nothing is logged or saved.")
            limit_train_batches = limit_val_batches = limit_test_batches = limit_predict_batches = max_steps = batches
            max_epochs = 1
            max_time = None
            num_sanity_val_steps = 0
            val_check_interval = 1.0
            check_val_every_n_epoch = 1
            logger = False if logger is False else DummyLogger()

        num_nodes = flags.whole("num_nodes", num_nodes, 1, 1)
        sync_batchnorm = flags.switch("sync_batchnorm", sync_batchnorm, False)
        self.strategy = build_strategy(
            accelerator, strategy, devices, num_nodes, precision, plugins, sync_batchnorm, activation_checkpointing
        )
        set_language_model_flags(self.strategy, fused_loss, skip_padding, fixed_shapes=cuda_graph is not False)
        self._current_run = Run(self)
        self.fit_loop = loop = FitLoop(self._current_run)
        loop.max_epochs = flags.whole("max_epochs", max_epochs, -1)
        loop.min_epochs = flags.whole("min_epochs", min_epochs, 0)
        loop.max_steps = flags.whole("max_steps", max_steps, -1, -1)
        loop.min_steps = flags.whole("min_steps", min_steps, 0)
        self.limit_train_batches = flags.share_or_count("limit_train_batches", limit_train_batches)
        self.limit_val_batches = flags.share_or_count("limit_val_batches", limit_val_batches)
        self.limit_test_batches = flags.share_or_count("limit_test_batches", limit_test_batches)
        self.limit_predict_batches = flags.share_or_count("limit_predict_batches", limit_predict_batches)
        self.check_val_every_n_epoch: int | None = flags.whole("check_val_every_n_epoch", check_val_every_n_epoch, 1)
        self.val_check_interval = flags.validation_interval(val_check_interval, check_val_every_n_epoch)
        sanity_steps = flags.whole("num_sanity_val_steps", num_sanity_val_steps, -1, 2)
        self.num_sanity_val_steps = math.inf if sanity_steps == -1 else sanity_steps
        self.log_every_n_steps: int = flags.whole("log_every_n_steps", log_every_n_steps, 0, 50)
        self.accumulate_grad_batches = flags.whole("accumulate_grad_batches", accumulate_grad_batches, 1, 1)
        self.micro_batch_size = flags.micro_batch_size(micro_batch_size)
        self.reload_dataloaders_every_n_epochs: int = flags.whole(
            "reload_dataloaders_every_n_epochs", reload_dataloaders_every_n_epochs, 0, 0
        )
        check_clipping(gradient_clip_val, gradient_clip_algorithm)
        self.gradient_clip_val = gradient_clip_val
        self.gradient_clip_algorithm = gradient_clip_algorithm
        self.inference_mode: bool = flags.switch("inference_mode", inference_mode, True)
        self.use_distributed_sampler: bool = flags.switch("use_distributed_sampler", use_distributed_sampler, True)
        self.detect_anomaly: bool = flags.switch("detect_anomaly", detect_anomaly, False)
        self.enable_autolog_hparams: bool = flags.switch("enable_autolog_hparams", enable_autolog_hparams, True)
        flags.set_determinism(deterministic, flags.switch("benchmark", benchmark))

        self.report_stall_after = checked_seconds(report_stall_after)
        self.compile_options = compile_options(compile, self.strategy)
        self.cuda_graph = cuda_graph
        if cuda_graph is not False:
            from .graphs.graphing import check_flag

            check_flag(self)
        self.default_root_dir = storage.absolute(default_root_dir or os.getcwd())
        self.loggers = complete_loggers(logger, self.default_root_dir)
        self.callbacks = complete_callbacks(
            callbacks,
            saves=flags.switch("enable_checkpointing", enable_checkpointing, not barebones),
            shows_bar=flags.switch("enable_progress_bar", enable_progress_bar, not barebones),
            summarises=flags.switch("enable_model_summary", enable_model_summary, not barebones),
            max_time=max_time,
        )
        is_named = profiler is not None and not isinstance(profiler, Profiler)
        self.profiler: Any = profiler_named(str(profiler)) if is_named else profiler or PassThroughProfiler()

        self.state = TrainerState()
        self.should_stop = False
        """Set it, on any rank, to end training after this step."""
        self.datamodule: LightningDataModule | None = None
        """The latest data module that was given with this module."""
        self._saves = 0

    def fit(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        ckpt_path: Path | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train the module, validating along the way.

        Args:
            model: The module.
            train_dataloaders: An iterable of batches, a list or dict of them, or a data module.
            val_dataloaders: An iterable of batches, or a list or dict of them.
            datamodule: Provides the loaders that were not passed. Failing that, the module does.
            ckpt_path: A checkpoint to resume from: a path, a URL, `"last"`, `"best"` or `"hpc"`.
            weights_only: Pass false to load a trusted checkpoint that holds objects of other classes.
        """
        data = {"train": train_dataloaders, "val": val_dataloaders}
        launch(self, Call(TrainerFn.FITTING, model, ckpt_path, weights_only), data, datamodule)

    def validate(
        self,
        model: LightningModule | None = None,
        dataloaders: Any = None,
        ckpt_path: Path | None = None,
        verbose: bool = True,
        datamodule: LightningDataModule | None = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Run one validation pass, and return each loader's metrics. `verbose` prints them.

        The other arguments are as for `fit`. Without a module, the latest one is used with its best checkpoint.
        """
        call = Call(TrainerFn.VALIDATING, model, ckpt_path, weights_only, verbose=verbose)
        return list(launch(self, call, {"val": dataloaders}, datamodule))

    def test(
        self,
        model: LightningModule | None = None,
        dataloaders: Any = None,
        ckpt_path: Path | None = None,
        verbose: bool = True,
        datamodule: LightningDataModule | None = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """As `validate`, with `test_step` and the test data."""
        call = Call(TrainerFn.TESTING, model, ckpt_path, weights_only, verbose=verbose)
        return list(launch(self, call, {"test": dataloaders}, datamodule))

    def predict(
        self,
        model: LightningModule | None = None,
        dataloaders: Any = None,
        datamodule: LightningDataModule | None = None,
        return_predictions: bool | None = None,
        ckpt_path: Path | None = None,
        weights_only: bool | None = None,
        gather_predictions: bool | None = None,
    ) -> Any:
        """Return what `predict_step` gives for each batch, on the CPU; for several loaders, one such list each.

        Args:
            return_predictions: Pass false to keep nothing in memory and return `None`.
            gather_predictions: Whether the result is that of all ranks, in the data set's order, rather than this
                rank's. By default it is under the strategies that spawn, whose caller is no rank.
        """
        if gather_predictions and return_predictions is False:
            raise MisconfigurationException("gather_predictions=True needs the predictions. Remove return_predictions.")
        if gather_predictions is None:
            gathers = self.strategy.launcher.returns_from_other_process
        else:
            gathers = gather_predictions
        call = Call(
            TrainerFn.PREDICTING, model, ckpt_path, weights_only, keeps=return_predictions is not False, gathers=gathers
        )
        return launch(self, call, {"predict": dataloaders}, datamodule)

    def save_checkpoint(self, filepath: Path, weights_only: bool | None = None, storage_options: Any = None) -> None:
        """Write a checkpoint to a path or URL. Every rank has to call this.

        With `weights_only`, all that resuming needs is left out. `storage_options` go to the `CheckpointIO`.
        """
        if self.strategy.lightning_module is None:
            raise MisconfigurationException(
                "There is no module to save yet. Call fit, validate, test or predict first, or "
                "trainer.strategy.connect(module)."
            )
        is_running = self.state.status == TrainerStatus.RUNNING
        if not is_running:
            self._current_run.forget_hooks()
        self._saves += 1
        if not self.strategy.ranks.all_arrive(f"save/{self._saves}", _SAVE_WAIT_SECONDS):
            warnings.warn(
                f"Rank {self.global_rank} has waited {_SAVE_WAIT_SECONDS} s in save_checkpoint for the other ranks. "
                "Every rank has to call it, so take it out of any `if trainer.is_global_zero`.",
                stacklevel=2,
            )
        checkpoint = self._checkpoint(bool(weights_only))
        with hiding_passwords():
            self.strategy.save_checkpoint(checkpoint, filepath, storage_options=storage_options)
        if not is_running:
            self.strategy.ranks.on_rank_zero(self.strategy.checkpoint_io.teardown)

    @contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """Build modules inside the block directly on the device and in the precision's dtype.

        With `empty_init`, their weights are left unfilled, for a checkpoint to be loaded into.
        """
        with self.strategy.tensor_init_context(empty_init):
            yield

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print from the first rank of each node only."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    def _checkpoint(self, weights_only: bool) -> dict[str, Any]:
        return contents.dump(self._current_run, None if weights_only else self.fit_loop.resume_point.state_dict())

    def _configure_optimizers(self) -> None:
        self._current_run.configure_optimizers()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "predict_loop"}
