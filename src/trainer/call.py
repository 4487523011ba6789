"""One call of the Trainer, top to bottom: launch, set up, restore, loop, tear down."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ..errors import MisconfigurationException
from ..utils.messages import advice_if_lightnings, rank_zero_info, rank_zero_warn
from ..utils.random_state import isolate_rng
from ..utils.storage import Path
from .callbacks.callback import running_module
from .callbacks.timer import Timer
from .checkpoints import contents
from .datamodule import LightningDataModule
from .loops.evaluation import EvaluationPass
from .loops.prediction import PredictionPass
from .metrics.sync import uneven_metrics
from .module import LightningModule
from .module_hooks import DataHooks
from .run.agreement import Agreement
from .run.hooks import Hook, is_overridden
from .run.signals import stop_exception
from .setup import hand_back, reports
from .setup.checks import check_run
from .setup.compiling import compiled, without_compile_wrapper
from .setup.defaults import with_module_callbacks
from .setup.locate import find_checkpoint
from .state.states import RunningStage, TrainerFn, TrainerStatus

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
    _refuse_inside_training(trainer, call.fn)
    _attach(trainer, call, data, datamodule)
    check_run(trainer, call.fn)
    launcher = trainer.strategy.launcher
    if not launcher.returns_from_other_process:
        return launcher.launch(_run, trainer, call)

    for logger in trainer.loggers:
        _ = logger.version  # settled here, so that this process knows the folder that the ranks write to
    try:
        outcome = launcher.launch(_run_and_hand_back, trainer, call)
    except BaseException:
        trainer.state.status = TrainerStatus.INTERRUPTED
        raise
    hand_back.apply(trainer, outcome)
    if outcome.signal is not None:
        raise stop_exception(outcome.signal)
    return outcome.result


def _refuse_inside_training(trainer: Trainer, fn: TrainerFn) -> None:
    """The inner call would take over the Trainer's state, and the rest of the run would save no checkpoint."""
    is_fitting = trainer.state.status == TrainerStatus.RUNNING and trainer.state.fn == TrainerFn.FITTING
    if is_fitting and trainer._metrics.hook not in _AFTER_TRAINING:
        raise MisconfigurationException(
            f"{fn} was called from {trainer._metrics.hook} while this Trainer is training. Call it after fit or from "
            "on_train_end, or run the module over the loader yourself."
        )


def _attach(trainer: Trainer, call: Call, data: dict[str, Any], datamodule: LightningDataModule | None) -> None:
    previous, first_kind = trainer.strategy.lightning_module, next(iter(data))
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
        datamodule, data[first_kind] = data[first_kind], None
    if datamodule is not None and any(given is not None for given in data.values()):
        raise MisconfigurationException(f"{call.fn} got both loaders and a data module. Pass one or the other.")

    if call.fn == TrainerFn.FITTING or module is not previous:
        trainer.optimizers, trainer.strategy.lr_scheduler_configs = [], []
        trainer.fit_loop.resume_point.clear()
    trainer.strategy.connect(module)
    module.trainer, trainer._datamodule_in_use = trainer, datamodule
    if datamodule is not None or not (previous is None or module is previous):
        trainer.datamodule = datamodule
    for kind, given in data.items():
        trainer._data[kind].attach(given)
    trainer.state.fn, trainer.state.stage = call.fn, None
    trainer.should_stop, trainer._ckpt_path, trainer._loads_weights_only = False, None, call.weights_only
    trainer.callbacks = with_module_callbacks(trainer.callbacks, module.configure_callbacks())
    loop = trainer.fit_loop
    if call.fn == TrainerFn.FITTING and loop.max_epochs is None:
        has_end = loop.max_steps != -1 or any(
            timer.time_remaining() is not None for timer in trainer._callbacks_of(Timer)
        )
        loop.max_epochs = -1 if has_end else _DEFAULT_MAX_EPOCHS
        if not has_end:
            rank_zero_warn(
                f"No limit is set, so training ends after {loop.max_epochs} epochs. Set max_epochs; -1 is for none."
            )


class _NotAModule(MisconfigurationException, TypeError):
    """Also a `TypeError`, as for any argument of the wrong class."""


def _run_and_hand_back(trainer: Trainer, call: Call) -> hand_back.Outcome:
    try:
        return hand_back.collect(trainer, _run(trainer, call))
    except (SystemExit, KeyboardInterrupt):
        if trainer._agreement.signal is None:
            raise
        return hand_back.collect(trainer, None, trainer._agreement.signal)


def _run(trainer: Trainer, call: Call) -> Any:
    """What each process does."""
    module, strategy, state = trainer.lightning_module, trainer.strategy, trainer.state
    module.trainer = trainer
    if trainer.datamodule is not None:
        trainer.datamodule.trainer = trainer
    state.status = TrainerStatus.RUNNING
    trainer._metrics.reset()
    trainer._signals.received = None
    vars(trainer).pop("_hooks", None)
    result, token = None, running_module.set(module)
    try:
        try:
            strategy.setup_environment()
            with _graphing(trainer, call.fn):
                result = _set_up_and_loop(trainer, call)
        except BaseException as error:
            _fail(trainer, error)
            raise
        _tear_down(trainer, call.fn)
    except BaseException:
        state.status = TrainerStatus.INTERRUPTED
        raise
    finally:
        running_module.reset(token)
        state.stage = trainer._metrics.hook = None
        for slot in trainer._data.values():
            slot.release()
        if state.status == TrainerStatus.INTERRUPTED:
            strategy.teardown()
            trainer._metrics.move_to_host()
    state.status = TrainerStatus.FINISHED
    return result


def _graphing(trainer: Trainer, fn: TrainerFn) -> AbstractContextManager[None]:
    if not trainer.cuda_graph or fn != TrainerFn.FITTING:
        return nullcontext()
    from .graphs.graphing import graphing  # a run without the flag need not import it

    return graphing(trainer)


def _set_up_and_loop(trainer: Trainer, call: Call) -> Any:
    _set_up(trainer, call)
    anomalies = torch.autograd.set_detect_anomaly(True) if trainer.detect_anomaly else nullcontext()
    with compiled(trainer, call.model), anomalies, uneven_metrics(trainer):
        return _fit(trainer) if call.fn == TrainerFn.FITTING else _evaluate(trainer, call)


def _set_up(trainer: Trainer, call: Call) -> None:
    module, strategy, loop = trainer.lightning_module, trainer.strategy, trainer.fit_loop
    trains = call.fn == TrainerFn.FITTING
    trainer._agreement = Agreement(trainer)
    _prepare_data(trainer)
    for logger in trainer.loggers:
        getattr(logger, "experiment", None)  # makes the logger's folder, which `setup` hooks write to
    trainer._log_dir_of_rank_zero = strategy.on_rank_zero(lambda: trainer.log_dir)
    trainer.profiler.setup(
        stage=call.fn, local_rank=trainer.local_rank if trainer.world_size > 1 else None, log_dir=trainer.log_dir
    )
    _call_stage_hook(trainer, "setup", call.fn)
    strategy.barrier("after setup")
    # Ranks that were seeded differently must still deal out the same order.
    trainer._sampler_seed = strategy.broadcast(int(os.environ.get("PL_GLOBAL_SEED", 0)))
    vars(trainer).pop("_hooks", None)  # `setup` may have added callbacks
    if trainer._hooks.configure_model:
        with strategy.model_sharded_context():
            trainer._hooks.configure_model()
    module.trainer = trainer  # also of submodules that were built just now

    found = None if call.ckpt_path is None else find_checkpoint(trainer, call.ckpt_path)
    path, checkpoint = found or ("", {})
    if trains:
        loop.progress.forget_unfinished_work()
    if found:
        rank_zero_info(f"{'Resuming from' if trains else 'Loading'} {path}")
        trainer._ckpt_path = path
    if strategy.restores_after_prepare:
        strategy.prepare(module, trains)
    elif found and trainer.precision == "64-true":
        trainer.precision_plugin.convert_module(module)  # float32 weights would round what is loaded into them
    if found:
        contents.restore_module(trainer, checkpoint, path)
        contents.restore_callbacks(trainer, checkpoint, path, trains)
    if found and trains:
        loop.resume_point.expect(checkpoint, is_newest=call.ckpt_path == "last")
    if not strategy.restores_after_prepare:
        strategy.prepare(module, trains)
    if trains:
        strategy.setup_optimizers(trainer)
    if found and trains:
        contents.restore_optimizers(trainer, checkpoint, path)
        loop.resume_point.restore_progress()


def _prepare_data(trainer: Trainer) -> None:
    for owner in (trainer.datamodule, trainer.lightning_module):
        if owner is not None and is_overridden("prepare_data", owner, DataHooks):
            if trainer.local_rank == 0 and (owner.prepare_data_per_node or trainer.node_rank == 0):
                with isolate_rng():  # so that this rank's generators stay in step with the others'
                    Hook("prepare_data", trainer._metrics, {"owner": owner.prepare_data})()
            trainer.strategy.barrier("after prepare_data")


def _call_stage_hook(trainer: Trainer, name: str, fn: TrainerFn) -> None:
    if trainer.datamodule is not None:
        Hook(name, trainer._metrics, {"datamodule": getattr(trainer.datamodule, name)})(stage=fn)
    trainer._hooks.everyone(name)(stage=fn)


def _fit(trainer: Trainer) -> None:
    trainer.state.stage = RunningStage.TRAINING
    with trainer._signals.listening(trainer), torch.enable_grad():
        trainer.fit_loop.setup()
        trainer._hooks.on_fit_start()
        trainer._resolve_hooks()
        reports.log_hyperparameters(trainer)
        trainer.lightning_module.zero_grad()
        trainer._agreement.confer()
        trainer.fit_loop.run()
        trainer.strategy.on_rank_zero(trainer.strategy.checkpoint_io.teardown)


def _evaluate(trainer: Trainer, call: Call) -> Any:
    reports.log_hyperparameters(trainer)
    trainer.lightning_module.zero_grad()
    if call.fn == TrainerFn.PREDICTING:
        trainer.predict_loop = PredictionPass(trainer, call.keeps)
        trainer.predict_loop.run()
        return trainer.predict_loop.result(call.gathers) if call.keeps else None
    results = EvaluationPass(trainer, RunningStage(call.fn.value)).run(trainer.fit_loop.progress.windows)
    if call.verbose and trainer.is_global_zero:
        reports.print_results(results)
    return results


def _tear_down(trainer: Trainer, fn: TrainerFn) -> None:
    trainer.strategy.teardown()
    trainer._metrics.move_to_host()
    try:
        if fn == TrainerFn.FITTING:
            trainer._hooks.on_fit_end()
        _call_stage_hook(trainer, "teardown", fn)
        trainer.strategy.on_rank_zero(trainer.strategy.checkpoint_io.teardown)
    except BaseException as error:
        _fail(trainer, error)
        raise
    for logger in trainer.loggers:
        logger.finalize("success")
    trainer.profiler.describe()
    trainer.profiler.teardown(stage=fn)


def _fail(trainer: Trainer, error: BaseException) -> None:
    """Tell everyone, and leave logs and checkpoints written out. Nothing here may need the other ranks."""
    trainer.state.status = TrainerStatus.INTERRUPTED
    try:
        trainer._hooks.on_exception(error)
        if trainer.datamodule is not None:
            trainer.datamodule.on_exception(error)
    finally:
        for logger in trainer.loggers:
            logger.finalize("failed")
        trainer.profiler.teardown(stage=trainer.state.fn)
        trainer.strategy.checkpoint_io.teardown()
