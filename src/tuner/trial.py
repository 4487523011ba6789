"""Trial runs, which leave the Trainer, the module and the random state as they were."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..errors import MisconfigurationException
from ..integrations.dataloader import setting_workers_aside
from ..integrations.modules import buffer_dict
from ..loggers.logger import DummyLogger
from ..trainer.callbacks.callback import Callback
from ..trainer.checkpoints.metric_states import get_metric_states, load_metric_states
from ..trainer.loops.fit import FitLoop
from ..trainer.run.run import Run
from ..utils.helpers import garbage_collection_cuda
from ..utils.modes import restoring_modes
from ..utils.random_state import RandomState, isolate_rng
from ..utils.undo import undoing_attributes

if TYPE_CHECKING:
    from ..trainer.trainer import Trainer


class TrialLoop(FitLoop):
    """Takes a few optimizer steps from the start of the data, over as many epochs as that needs.

    `max_steps` and `max_epochs` stay the run's, because `configure_optimizers` may read them.
    """

    def __init__(self, run: Run, outer: FitLoop, steps: int) -> None:
        super().__init__(run)
        self.max_epochs = outer.max_epochs
        self.max_steps = outer.max_steps
        self._steps = steps
        self.new_step = outer.new_step

    @property
    def _has_reached_max_steps(self) -> bool:
        return self.progress.windows >= self._steps

    @property
    def done(self) -> bool:
        return self._has_reached_max_steps or self._should_stop

    def run(self) -> None:
        if not self.done:
            self._run.hooks.on_train_start()
        while not self.done:
            self._run_epoch()
            if self.progress.is_last_batch:
                self._end_epoch()


@contextmanager
def borrowed(trainer: Trainer, callbacks: list[Callback], steps: int) -> Iterator[Run]:
    """Inside the block the Trainer has these callbacks, and its own new counters, data and metrics. It logs nothing."""
    before = dict(vars(trainer))
    run = trainer._current_run.for_trial()
    optimizers = trainer.strategy.optimizers
    schedulers = trainer.strategy.lr_scheduler_configs
    trainer.loggers = [DummyLogger()] if trainer.loggers else []
    trainer.callbacks = callbacks
    trainer.state = copy.copy(trainer.state)
    trainer.should_stop = False
    trainer.fit_loop = TrialLoop(run, trainer.fit_loop, steps)
    trainer._current_run = run
    try:
        yield run
    finally:
        for split in run.data.values():
            split.close()
        run.metrics.reset()  # its values are on the device, and the caller may still hold the run
        vars(trainer).clear()
        vars(trainer).update(before)
        trainer.strategy.optimizers = optimizers
        trainer.strategy.lr_scheduler_configs = schedulers


@contextmanager
def trial(trainer: Trainer, callbacks: list[Callback], steps: int, kinds: list[str]) -> Iterator[Run]:
    """Inside a run: lend the Trainer with these kinds of data loaded, and afterwards undo all that was trained."""
    module = trainer.lightning_module
    trains = "train" in kinds
    with ExitStack() as stack:
        stack.enter_context(isolate_rng())
        stack.enter_context(restoring_modes(module))
        stack.enter_context(undoing_attributes(module))  # such as a count of steps that a schedule goes by
        stack.enter_context(_restoring_tensors(module) if trains else ExitStack())
        stack.callback(load_metric_states, module, [get_metric_states(module, [])])
        for owner in (trainer.precision_plugin, trainer.datamodule):
            if owner is not None and (state := owner.state_dict()):
                stack.callback(owner.load_state_dict, copy.deepcopy(state))
        run = stack.enter_context(borrowed(trainer, callbacks, steps))
        for split in (run.data[kind] for kind in kinds):
            if split.kind == "val" and trains:
                trainer.limit_val_batches = 2 if trainer.enable_validation else 0
            if split.limit:
                for feed in split.load():
                    for source in feed.sources:
                        stack.enter_context(_restoring_source(source))
        if trains:
            # Optimizers of its own leave the run's as they are, however a strategy keeps their state.
            new_optimizers(trainer)
            trainer.strategy.lr_scheduler_configs = []
        yield run
    del run
    if trainer.strategy.root_device.type == "cuda":
        garbage_collection_cuda()  # or the trial's optimizer state would take memory from the run


def new_optimizers(trainer: Trainer) -> None:
    """Call `configure_optimizers` again, and train with what it returns."""
    with isolate_rng():
        trainer.strategy.setup_optimizers(trainer)
    trainer.fit_loop.setup()


@contextmanager
def _restoring_tensors(module: nn.Module) -> Iterator[None]:
    parameters = [(each, each.detach().to("cpu", copy=True), each.grad) for each in module.parameters()]
    buffers = [
        (owner, name, each.clone()) for owner in module.modules() for name, each in owner.named_buffers(recurse=False)
    ]
    for parameter, _, _ in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        with torch.no_grad():
            for parameter, values, gradient in parameters:
                parameter.copy_(values)
                parameter.grad = gradient
            for owner, name, values in buffers:
                buffer = owner.get_buffer(name)
                if buffer.shape == values.shape:
                    buffer.copy_(values)
                else:
                    buffer_dict(owner)[name] = values


@contextmanager
def _restoring_source(source: Any) -> Iterator[None]:
    if source.is_one_shot:
        raise MisconfigurationException("A search would use up the data, which is an iterator. Pass a DataLoader.")
    state = RandomState(source._generators)
    try:
        with setting_workers_aside(source.loader):  # they may be in the middle of the run's own pass
            yield
    finally:
        state.restore(source._generators)


def holders_of(module: Any, name: str) -> list[Any]:
    """Those that have a setting of this name, among the module, the data module and their hyperparameters."""
    datamodule = getattr(module._trainer, "datamodule", None)
    owners = [module] if datamodule is None else [module, datamodule]
    return [each for each in owners if hasattr(each, name)] + [each.hparams for each in owners if name in each.hparams]


def get_setting(module: Any, name: str) -> Any:
    """The value of a setting that `holders_of` finds."""
    holders = holders_of(module, name)
    if not holders:
        raise AttributeError(f"Neither {type(module).__name__}, its data module nor their hparams have {name!r}.")
    if isinstance(holders[0], Mapping):
        return holders[0][name]
    return getattr(holders[0], name)


def set_setting(module: Any, name: str, value: Any) -> None:
    """Change a setting wherever `holders_of` finds it."""
    get_setting(module, name)
    for holder in holders_of(module, name):
        (operator.setitem if isinstance(holder, Mapping) else setattr)(holder, name, value)
