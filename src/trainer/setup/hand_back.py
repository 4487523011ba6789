"""After a spawned run: leaving the parent's objects as a run in one process would have."""

import numbers
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from ...utils.random_state import RandomState
from ...weights.meta_init import allocate
from ...weights.state_dicts import clean_state_dict, load_clean_state_dict
from ..checkpoints import contents
from ..checkpoints.point import ResumePoint
from ..hparams import AttributeDict
from ..run.run import Run
from ..state.states import TrainerFn, TrainerState

_TORCH_ATTRIBUTES = set(vars(nn.Module()))
_CONTAINERS = (list, tuple, set, deque, dict, OrderedDict, Counter, AttributeDict)


@dataclass
class Outcome:
    """What the first rank sends to its parent."""

    result: Any
    signal: int | None
    state: TrainerState
    should_stop: bool
    ckpt_path: str | None
    progress: dict[str, Any]
    metrics: dict[str, Any]
    batch_counts: dict[str, tuple[list[int | float], list[int | float]]]
    random_state: RandomState
    attributes: list[tuple[str, dict[str, Any]]]
    callbacks: dict[str, Any]
    datamodule: dict[str, Any]
    weights: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)


def collect(run: Run, resume_point: ResumePoint, result: Any, signal: int | None = None) -> Outcome:
    """Gather the outcome. Every rank has to call this."""
    strategy = run.strategy
    module = run.module
    trains = run.settings.state.fn == TrainerFn.FITTING
    outcome = Outcome(
        result=result,
        signal=signal,
        state=run.settings.state,
        should_stop=run.settings.should_stop,
        ckpt_path=run.ckpt_path,
        progress=run.progress.state_dict(),
        metrics={**run.metrics.state_dict(), "series": []},
        batch_counts={kind: (split.batch_counts, split.loader_counts) for kind, split in run.data.items()},
        random_state=RandomState(),
        attributes=[
            (type(owner).__qualname__, _plain_attributes(owner)) for owner in (module, *run.settings.callbacks)
        ],
        callbacks=contents.callback_states(run),
        datamodule=run.settings.datamodule.state_dict() if run.settings.datamodule is not None else {},
    )
    with strategy.models.saving_full_tensors():
        if trains or run.ckpt_path is not None:
            outcome.weights = strategy.get_module_state_dict(module)
        if trains:
            outcome.training = {
                "optimizers": [strategy.get_optimizer_state(optimizer) for optimizer in run.optimizers],
                "groups": _group_members(run),
                "schedulers": [config.scheduler.state_dict() for config in run.scheduler_configs],
                "precision": run.strategy.precision_plugin.state_dict(),
                "resume": resume_point.state_dict(),
            }
    return outcome


def apply(run: Run, resume_point: ResumePoint, outcome: Outcome) -> None:
    """Bring the outcome into the parent's Trainer, module, callbacks and data module."""
    run.settings.state = outcome.state
    run.settings.should_stop = outcome.should_stop
    run.ckpt_path = outcome.ckpt_path
    run.progress.load_state_dict(outcome.progress)
    run.metrics.reset()
    run.metrics.load_state_dict(outcome.metrics)
    for kind, counts in outcome.batch_counts.items():
        run.data[kind].batch_counts, run.data[kind].loader_counts = counts
    if outcome.weights:
        _load_weights(run, outcome.weights)
    for owner, (kind, attributes) in zip((run.module, *run.settings.callbacks), outcome.attributes, strict=False):
        if type(owner).__qualname__ == kind:
            _set_attributes(owner, attributes)
    contents.load_callback_states(run, outcome.callbacks)
    if run.settings.datamodule is not None and outcome.datamodule:
        run.settings.datamodule.load_state_dict(outcome.datamodule)
    if outcome.training:
        run.strategy.precision_plugin.load_state_dict(outcome.training["precision"])
        resume_point.frozen = outcome.training["resume"]
        run.build_optimizers = lambda: _rebuild_optimizers(run, outcome.training)
    outcome.random_state.restore()


def _load_weights(run: Run, weights: dict[str, Any]) -> None:
    module = run.module

    def lacks_layers() -> bool:
        return bool(weights.keys() - clean_state_dict(module).keys())

    if lacks_layers() and run.settings.datamodule is not None and run.hooks.only_module("setup"):
        run.settings.datamodule.trainer = run.settings
        run.settings.datamodule.setup(stage=str(run.settings.state.fn))
    if lacks_layers():
        module.setup(stage=str(run.settings.state.fn))
    if lacks_layers():
        module.configure_model()
    allocate(module)
    run.strategy.precision_plugin.convert_module(module)
    load_clean_state_dict(module, weights, module._loads_strictly)


def _group_members(run: Run) -> list[list[list[int | None]]]:
    """For each parameter group of each optimizer, its parameters' places in the module."""
    places = {parameter: place for place, parameter in enumerate(run.module.parameters())}
    return [[list(map(places.get, group["params"])) for group in each.param_groups] for each in run.optimizers]


def _rebuild_optimizers(run: Run, states: dict[str, Any]) -> None:
    run.configure_optimizers()
    parameters = list(run.module.parameters())
    for optimizer, state, groups in zip(run.optimizers, states["optimizers"], states["groups"], strict=True):
        if [len(group["params"]) for group in optimizer.param_groups] != list(map(len, groups)):  # as in fine-tuning
            optimizer.param_groups = [{"params": [parameters[place] for place in places]} for places in groups]
        optimizer.load_state_dict(state)
    for config, state in zip(run.scheduler_configs, states["schedulers"], strict=False):
        config.scheduler.load_state_dict(state)


def _plain_attributes(owner: object) -> dict[str, Any]:
    """The attributes that are only data, such as counters and lists of results."""
    return {name: value for name, value in vars(owner).items() if name not in _TORCH_ATTRIBUTES and _is_plain(value)}


def _is_plain(value: Any, depth: int = 8) -> bool:
    if type(value) in _CONTAINERS:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(_is_plain(item, depth - 1) for item in items)
    if isinstance(value, Tensor):
        return type(value) is Tensor and not value.requires_grad
    is_array = isinstance(value, np.ndarray) and value.dtype != object
    return is_array or isinstance(value, numbers.Number | str | bytes | None)


def _set_attributes(owner: object, attributes: dict[str, Any]) -> None:
    own = vars(owner)
    for name, value in attributes.items():
        if type(value) is list and type(own.get(name)) is list:
            own[name][:] = value  # the caller may hold the same list
        elif type(value) is dict and type(own.get(name)) is dict:
            own[name].clear()
            own[name].update(value)
        else:
            own[name] = value
