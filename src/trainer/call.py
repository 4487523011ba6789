"""One call of the Trainer, top to bottom: launch, set up, restore, loop, tear down."""

from __future__ import annotations

import os
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ..errors import MisconfigurationException, PossibleUserWarning
from ..integrations.compiler import without_compile_wrapper
from ..loggers.folder import FolderLogger
from ..parallel.explanations import explaining
from ..strategies.watching import watching
from ..utils.messages import advice_if_lightnings, rank_zero_info, rank_zero_warn
from ..utils.random_state import isolate_rng
from ..utils.secrets import hiding_passwords
from ..utils.storage import Path
from ..weights.placing import restoring
from .callbacks.callback import running_module
from .callbacks.model_checkpoint import ModelCheckpoint
from .callbacks.timer import Timer
from .checkpoints import contents
from .checkpoints.point import ResumePoint
from .checkpoints.resume import SavedRun
from .datamodule import LightningDataModule
from .loops.announcing import announce_end
from .loops.evaluation import EvaluationPass
from .loops.fit import FitLoop
from .loops.prediction import PredictionPass
from .metrics.sync import uneven_metrics
from .module import LightningModule
from .module_hooks import DataHooks
from .run.hooks import is_overridden
from .run.run import Run
from .run.signals import stop_exception
from .setup import hand_back, reports
from .setup.checks import check_run
from .setup.compiling import compiled
from .setup.defaults import with_module_callbacks
from .setup.identify import identified
from .setup.locate import find_checkpoint
from .state import trained_only
from .state.states import TrainerFn, TrainerStatus

if TYPE_CHECKING:
    from .trainer import Trainer

_DEFAULT_MAX_EPOCHS = 1000
_AFTER_TRAINING = ("on_train_end", "on_fit_end", "teardown")


@dataclass
class Call:
    """What the user asked of `fit`, `validate`, `test` or `predict`."""

    fn: TrainerFn
    model: Any
    ckpt_path: Path | None
    weights_only: bool | None
    verbose: bool = False
    keeps: bool = False
    gathers: bool = False


def launch(trainer: Trainer, call: Call, data: dict[str, Any], datamodule: LightningDataModule | None) -> Any:
    """Check the call, run it in all processes, and return its result."""
    run = trainer._current_run
    _refuse_inside_training(run, call.fn)
    _attach(trainer, run, call, data, datamodule)
    check_run(run, call.fn)
    identity = identified(run, call.ckpt_path) if call.fn == TrainerFn.FITTING else nullcontext()
    with hiding_passwords(), identity:
        if trainer.strategy.launcher.returns_from_other_process:
            return _spawn(trainer, run, call)
        return trainer.strategy.launcher.launch(_in_each_process, trainer, run, call)


def _spawn(trainer: Trainer, run: Run, call: Call) -> Any:
    """The ranks work on copies, so their results have to be handed back to the caller's objects."""
    for logger in trainer.loggers:
        if isinstance(logger, FolderLogger) and trainer.node_rank == 0:
            logger.claim_version()
        _ = logger.version  # settled here, so that this process knows the folder that the ranks write to
    try:
        outcome = trainer.strategy.launcher.launch(_in_spawned_process, trainer, run, call)
    except BaseException:
        trainer.state.status = TrainerStatus.INTERRUPTED
        raise
    hand_back.apply(run, trainer.fit_loop.resume_point, outcome)
    if outcome.signal is not None:
        raise stop_exception(outcome.signal)
    return outcome.result


def _refuse_inside_training(run: Run, fn: TrainerFn) -> None:
    """The inner call would take over the Trainer's state, and the rest of the run would save no checkpoint."""
    state = run.settings.state
    if (state.status, state.fn) == (
        TrainerStatus.RUNNING,
        TrainerFn.FITTING,
    ) and run.metrics.hook not in _AFTER_TRAINING:
        raise MisconfigurationException(
            f"{fn} was called from {run.metrics.hook} while this Trainer is training. Call it after fit or from "
            "on_train_end, or run the module over the loader yourself."
        )


def _attach(trainer: Trainer, run: Run, call: Call, data: dict[str, Any], datamodule: Any) -> None:
    loop = trainer.fit_loop
    previous = trainer.strategy.lightning_module
    first_kind = next(iter(data))
    if call.ckpt_path is None:
        call.ckpt_path = trainer._preset_ckpt_path
    if call.model is None and call.fn != TrainerFn.FITTING and previous is not None:
        call.model = previous
        if call.ckpt_path is None and getattr(trainer.checkpoint_callback, "best_model_path", False):
            rank_zero_warn(
                f"{call.fn} got no module, so it loads the best checkpoint. Pass ckpt_path='best' to say so."
            )
            call.ckpt_path = "best"
        if datamodule is None and data[first_kind] is None:
            datamodule = trainer.datamodule
    module = without_compile_wrapper(call.model)
    if not isinstance(module, LightningModule):
        advice = advice_if_lightnings(module, "Subclass it.")
        raise _NotAModule(f"{call.fn} needs a fulmen.LightningModule, but got a {type(module).__name__}. {advice}")
    if isinstance(data[first_kind], LightningDataModule) and datamodule is None:
        datamodule = data[first_kind]
        data[first_kind] = None
    if datamodule is not None and any(given is not None for given in data.values()):
        raise MisconfigurationException(f"{call.fn} got both loaders and a data module. Pass one or the other.")

    if call.fn == TrainerFn.FITTING or module is not previous:
        trainer.optimizers = []
        trainer.strategy.lr_scheduler_configs = []
        loop.resume_point = ResumePoint(run)
        loop.saved = None
        vars(loop).pop("step", None)
    trainer.strategy.connect(module)
    module.trainer = trainer
    run.datamodule = datamodule
    if datamodule is not None or not (previous is None or module is previous):
        trainer.datamodule = datamodule
    for kind, given in data.items():
        run.data[kind].attach(given)
    trainer.state.fn = call.fn
    trainer.state.stage = None
    trainer.should_stop = False
    run.ckpt_path = None
    run.weights_only = call.weights_only
    trainer.callbacks = with_module_callbacks(trainer.callbacks, module.configure_callbacks())
    run.forget_hooks()
    if call.fn == TrainerFn.FITTING and loop.max_epochs is None:
        timers = [each for each in trainer.callbacks if isinstance(each, Timer)]
        has_end = loop.max_steps != -1 or any(timer.time_remaining() is not None for timer in timers)
        loop.max_epochs = -1 if has_end else _DEFAULT_MAX_EPOCHS
        if not has_end:
            rank_zero_warn(
                f"No limit is set, so training ends after {loop.max_epochs} epochs. Set max_epochs; -1 is for none.",
                PossibleUserWarning,
            )


class _NotAModule(MisconfigurationException, TypeError):
    """Also a `TypeError`, as for any argument of the wrong class."""


def _in_spawned_process(trainer: Trainer, run: Run, call: Call) -> hand_back.Outcome:
    result = signal = None
    try:
        result = _in_each_process(trainer, run, call)
    except (SystemExit, KeyboardInterrupt):
        if (signal := run.agreement.signal) is None:
            raise
    return hand_back.collect(run, trainer.fit_loop.resume_point, result, signal)


def _in_each_process(trainer: Trainer, run: Run, call: Call) -> Any:
    module = run.module
    strategy = run.strategy
    state = trainer.state
    loop = trainer.fit_loop
    module.trainer = trainer  # a spawned copy has lost it
    if trainer.datamodule is not None:
        trainer.datamodule.trainer = trainer
    state.status = TrainerStatus.RUNNING
    state.stage = call.fn.first_stage
    run.begin()
    result = None
    token = running_module.set(module)
    try:
        try:
            with ExitStack() as stack:
                stack.enter_context(explaining(strategy.plan))
                strategy.setup_environment()
                stack.enter_context(watching(strategy, trainer.report_stall_after))
                if trainer.cuda_graph and call.fn == TrainerFn.FITTING:
                    from .graphs.graphing import graphing  # a run without the flag need not import it

                    stack.enter_context(graphing(run.settings, loop))  # first, as DDP remembers its stream
                _set_up(trainer, run, call)
                stack.enter_context(compiled(run, call.model))
                stack.enter_context(uneven_metrics(trainer))
                if trainer.detect_anomaly:
                    stack.enter_context(torch.autograd.set_detect_anomaly(True))
                if call.fn == TrainerFn.FITTING:
                    _begin_fit(run, loop, stack)
                    loop.run()
                    strategy.ranks.on_rank_zero(strategy.checkpoint_io.teardown)
                    announce_end(run)
                else:
                    result = _evaluate(trainer, run, call)
        except BaseException as error:
            _fail(run, error)
            raise
        with watching(strategy, trainer.report_stall_after):
            _tear_down(run, call.fn)
    except BaseException:
        state.status = TrainerStatus.INTERRUPTED
        raise
    finally:
        running_module.reset(token)
        state.stage = run.metrics.hook = None
        for split in run.data.values():
            split.release()
        if state.status == TrainerStatus.INTERRUPTED:
            strategy.teardown()
            run.metrics.move_to_host()
    state.status = TrainerStatus.FINISHED
    return result


def _set_up(trainer: Trainer, run: Run, call: Call) -> None:
    module = run.module
    strategy = run.strategy
    run.begin()  # again, now that the ranks have met
    _prepare_data(run)
    for logger in trainer.loggers:
        getattr(logger, "experiment", None)  # makes the logger's folder, which `setup` hooks write to
    trainer._log_dir_of_rank_zero = strategy.ranks.on_rank_zero(lambda: trainer.log_dir)
    trainer.profiler.setup(
        stage=call.fn, local_rank=trainer.local_rank if trainer.world_size > 1 else None, log_dir=trainer.log_dir
    )
    _call_stage_hook(run, "setup", call.fn)
    strategy.barrier("after setup")
    run.forget_hooks()  # `setup` may have added callbacks
    if run.hooks.configure_model:
        with strategy.model_sharded_context():
            run.hooks.configure_model()
    module.trainer = trainer  # also of submodules that were built just now
    _place_and_restore(run, trainer.fit_loop, call)


def _place_and_restore(run: Run, loop: FitLoop, call: Call) -> None:
    strategy = run.strategy
    trains = call.fn == TrainerFn.FITTING
    found = find_checkpoint(run, call.ckpt_path)
    path, checkpoint = found or ("", {})
    untouched = contents.snapshot(checkpoint) if trains else {}
    if trains:
        run.progress.forget_unfinished_work()
    if found:
        run.ckpt_path = path
        if not trains:  # training names it in its opening line
            rank_zero_info(f"Loading {path}")
    elif (
        trains
        and call.ckpt_path == "last"
        and any(isinstance(each, ModelCheckpoint) for each in run.settings.callbacks)
    ):
        strategy.ranks.on_rank_zero(lambda: [logger.mark_start() for logger in _folder_loggers(run)])
    if found and not strategy.restore_checkpoint_after_setup and strategy.precision_plugin.precision == "64-true":
        strategy.precision_plugin.convert_module(run.module)  # float32 weights would round what is loaded into them
    with restoring(run.module, strategy.ranks, checkpoint, not strategy.restore_checkpoint_after_setup):
        if strategy.restore_checkpoint_after_setup:
            _place(run, trains)
        if found:
            with contents.trained_weights_in(run, checkpoint) if trains else nullcontext():
                contents.restore_module(run, checkpoint, path)
    if found:
        contents.restore_callbacks(run, checkpoint, path, trains)
    if found and trains:  # before the optimizers are built, which may ask for the data as it was saved
        loop.saved = SavedRun(run, loop.resume_point, checkpoint, untouched)
        loop.resume_point.is_newest = call.ckpt_path != "best" and os.fspath(call.ckpt_path or "") != path
    if not strategy.restore_checkpoint_after_setup:
        _place(run, trains)
    if trains:
        strategy.setup_optimizers(run.settings)
        trained_only.note_base(run.module, strategy.ranks.all_gather_object)
    if trains and loop.saved is not None:
        contents.restore_optimizers(run, checkpoint, path)
        loop.saved.restore_progress()


def _place(run: Run, trains: bool) -> None:
    run.strategy.connect(run.module)  # anew, as hooks may have changed the strategy's plan
    run.strategy.placed.prepare(trains)


def _folder_loggers(run: Run) -> list[FolderLogger]:
    return [logger for logger in run.settings.loggers if isinstance(logger, FolderLogger)]


def _prepare_data(run: Run) -> None:
    strategy = run.strategy
    for owner in (run.settings.datamodule, run.module):
        if owner is not None and is_overridden("prepare_data", owner, DataHooks):
            if strategy.local_rank == 0 and (owner.prepare_data_per_node or strategy.node_rank == 0):
                with isolate_rng():  # so that this rank's generators stay in step with the others'
                    run.hook("prepare_data", owner)()
            strategy.barrier("after prepare_data")


def _call_stage_hook(run: Run, name: str, fn: TrainerFn) -> None:
    if (datamodule := run.settings.datamodule) is not None:
        run.hook(name, datamodule)(stage=fn)
    run.hooks.everyone(name)(stage=fn)


def _begin_fit(run: Run, loop: FitLoop, stack: ExitStack) -> None:
    stack.enter_context(run.signals.listening(run.strategy))
    stack.enter_context(torch.enable_grad())
    loop.setup()
    run.hooks.on_fit_start()
    run.forget_hooks()  # that may have changed callbacks and optimizers
    loop.setup()
    reports.log_hyperparameters(run)
    run.module.zero_grad()
    run.agreement.agree_on_stopping()


def _evaluate(trainer: Trainer, run: Run, call: Call) -> Any:
    reports.log_hyperparameters(run)
    run.module.zero_grad()
    if call.fn == TrainerFn.PREDICTING:
        trainer.predict_loop = PredictionPass(run, call.keeps)
        trainer.predict_loop.run()
        if call.keeps:
            return trainer.predict_loop.result(call.gathers)
        return None
    results = EvaluationPass(run, call.fn.first_stage).run(run.progress.windows)
    if call.verbose and trainer.is_global_zero:
        reports.print_results(results)
    return results


def _tear_down(run: Run, fn: TrainerFn) -> None:
    run.strategy.teardown()
    run.metrics.move_to_host()
    try:
        if fn == TrainerFn.FITTING:
            run.hooks.on_fit_end()
        _call_stage_hook(run, "teardown", fn)
        run.strategy.ranks.on_rank_zero(run.strategy.checkpoint_io.teardown)
    except BaseException as error:
        _fail(run, error)
        raise
    if fn == TrainerFn.FITTING:
        for folder_logger in _folder_loggers(run):
            folder_logger.forget_start()
    for logger in run.settings.loggers:
        logger.finalize("success")
    run.settings.profiler.describe()
    run.settings.profiler.teardown(stage=fn)


def _fail(run: Run, error: BaseException) -> None:
    """Tell everyone, and leave logs and checkpoints written out. Nothing here may need the other ranks."""
    settings = run.settings
    settings.state.status = TrainerStatus.INTERRUPTED
    try:
        run.hooks.on_exception(error)
        if settings.datamodule is not None:
            settings.datamodule.on_exception(error)
        run.strategy.on_exception(error)
    finally:
        for logger in settings.loggers:
            logger.finalize("failed")
        settings.profiler.teardown(stage=settings.state.fn)
        run.strategy.checkpoint_io.teardown()
