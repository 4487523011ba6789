"""What goes into a checkpoint, and putting it back: the same for every strategy."""

import copy
import inspect
import pickle
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import CheckpointError
from ...plugins.io.checkpoint_io import load_with
from ...utils.messages import rank_zero_warn
from ...utils.nesting import tensors_by_place
from ...utils.secrets import is_secret, without_secrets
from ...utils.shards import is_partial
from ...utils.storage import Path
from ...version import LIGHTNING_API_VERSION, __version__
from ..callbacks.callback import Callback, Checkpoint
from ..callbacks.weight_averaging import WeightAveraging
from ..run.run import Run
from ..state import trained_only
from ..state.format import FORMAT_VERSION, LEFT_OUT_KEY, OWN_KEY, STAMP_PREFIX, checked, mismatch
from .export import LAYOUTS_KEY, layouts_in
from .lightning_format import to_loops
from .matching import optimizers_with_states, schedulers_with_states

_LARGEST_COPY = 1 << 14
_SCALER_KEYS = ("MixedPrecision", "FSDPPrecision", "MixedPrecisionPlugin")


def dump(run: Run, point: dict[str, Any] | None) -> dict[str, Any]:
    """A checkpoint that resumes at `point`, or without one only has weights.

    Every rank has to call this; rank zero's result is the whole one.
    """
    module = run.module
    datamodule = run.settings.datamodule
    strategy = run.strategy
    own = {"format": FORMAT_VERSION, "release": __version__, "module": type(module).__qualname__}
    with trained_only.leaving_out_base(module, strategy.ranks.all_gather_object) as base:
        state_dict = strategy.lightning_module_state_dict()
    optional = {trained_only.BASE_KEY: base, LAYOUTS_KEY: layouts_in(module)}
    own |= {key: value for key, value in optional.items() if value}
    checkpoint: dict[str, Any] = {
        OWN_KEY: {**own, "stamp": f"{STAMP_PREFIX}{time.time_ns()}", "run": run.identity.as_text()},
        "epoch": run.progress.epoch,
        "global_step": run.progress.global_step,
        "pytorch-lightning_version": LIGHTNING_API_VERSION,
        "state_dict": state_dict,
        "loops": to_loops(run.progress, module.automatic_optimization),
    }
    if point is not None:
        checkpoint["callbacks"] = callback_states(run)
        checkpoint["optimizer_states"] = [strategy.optimizer_state(optimizer) for optimizer in run.optimizers]
        checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in run.scheduler_configs]
        checkpoint[OWN_KEY]["resume"] = point
        if state := run.strategy.precision_plugin.state_dict():
            checkpoint[type(run.strategy.precision_plugin).__qualname__] = state
    for owner in (module, datamodule):
        if owner is not None and owner.hparams:
            _add_hyperparameters(checkpoint, owner)
        if owner is not None and owner._class_path:
            checkpoint[OWN_KEY].setdefault("classes", {})[owner.CHECKPOINT_HYPER_PARAMS_KEY] = owner._class_path
    if datamodule is not None and (state := datamodule.state_dict()):
        checkpoint[type(datamodule).__qualname__] = state
    if point is None:  # callbacks are not asked then, but validation has scored the average
        for averaging in _averaging_callbacks(run):
            averaging.save_average(run.hooks.trainer, module, checkpoint)
    (run.hooks.only_module if point is None else run.hooks.everyone)("on_save_checkpoint")(checkpoint)
    weights = [value for value in checkpoint.get("state_dict", {}).values() if isinstance(value, Tensor)]
    if weights and OWN_KEY in checkpoint and not any(each.is_cpu or is_partial(each) for each in weights):
        checkpoint[OWN_KEY]["device"] = str(weights[0].device)  # an asynchronous write stores copies on the host
    return checkpoint


def read(run: Run, path: Path) -> dict[str, Any]:
    """A checkpoint's contents, in the present format. Every rank has to call this."""
    return checked(load_with(run.strategy.load_checkpoint, path, run.weights_only), path)


def snapshot(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy that hooks cannot reach. Large tensors are shared with it, so that it takes next to no memory."""
    large = {
        id(tensor): tensor
        for _, tensor in tensors_by_place(checkpoint)
        if tensor.numel() > _LARGEST_COPY or type(tensor) is not Tensor
    }
    return copy.deepcopy(checkpoint, large)


def _add_hyperparameters(checkpoint: dict[str, Any], owner: Any) -> None:
    """All but secrets and what cannot be pickled. The names of the latter are saved, so that loading asks for them."""
    hparams = without_secrets(owner.hparams)
    checkpoint[owner.CHECKPOINT_HYPER_PARAMS_NAME] = owner._hparams_name
    if not isinstance(hparams, dict):
        checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = hparams
        return
    kept = {}
    left_out = []
    for name, value in hparams.items():
        if owner._hparams_name == "kwargs" and is_secret(name, owner.hparams[name]):
            continue  # so that the argument takes its default, or has to be given
        try:
            if not isinstance(value, Tensor | nn.Module):
                pickle.dumps(value)
            kept[name] = value
        except Exception as error:
            if not _is_default(type(owner), name, value):
                left_out.append(name)
                rank_zero_warn(
                    f"The hyperparameter {name!r} is left out of checkpoints, as it cannot be pickled ({error}). "
                    "load_from_checkpoint will ask for it."
                )
    checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = kept
    if left_out:
        checkpoint[OWN_KEY].setdefault(LEFT_OUT_KEY, {})[owner.CHECKPOINT_HYPER_PARAMS_KEY] = left_out


def _is_default(kind: type, name: str, value: Any) -> bool:
    """Whether building the class without this argument gives it this very value."""
    for base in kind.__mro__:
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            parameter = inspect.signature(constructor).parameters.get(name)
            if parameter is not None:
                return parameter.default is value
    return False


def _keyed_callbacks(run: Run) -> Iterator[tuple[str, Callback]]:
    """Callbacks that share a `state_key` are told apart by their order."""
    seen: Counter[str] = Counter()
    for callback in run.settings.callbacks:
        seen[key := callback.state_key] += 1
        yield key if seen[key] == 1 else f"{key} #{seen[key]}", callback


def callback_states(run: Run, without: type | tuple[()] = ()) -> dict[str, Any]:
    """The states of the callbacks that have any."""
    chosen = [(key, callback) for key, callback in _keyed_callbacks(run) if not isinstance(callback, without)]
    return {key: state for key, callback in chosen if (state := callback.state_dict())}


def load_callback_states(run: Run, states: Mapping[str, Any]) -> None:
    """The inverse of `callback_states`."""
    for key, callback in _keyed_callbacks(run):
        if states.get(key):
            callback.load_state_dict(states[key])


def _averaging_callbacks(run: Run) -> list[WeightAveraging]:
    return [callback for callback in run.settings.callbacks if isinstance(callback, WeightAveraging)]


@contextmanager
def trained_weights_in(run: Run, checkpoint: dict[str, Any]) -> Iterator[None]:
    """For a run that goes on without its `WeightAveraging`: in the block, `state_dict` is not the average."""
    if "current_model_state" not in checkpoint or _averaging_callbacks(run):
        yield
        return
    average = checkpoint["state_dict"]
    checkpoint["state_dict"] = checkpoint["current_model_state"]
    yield
    checkpoint["state_dict"] = average  # a callback of the user's own may look for it


def restore_module(run: Run, checkpoint: dict[str, Any], path: str) -> None:
    """Load the weights and the data module's state."""
    module = run.module
    datamodule = run.settings.datamodule
    trained_only.complete(module, checkpoint, path, run.strategy.ranks.all_gather_object)
    run.hooks.only_module("on_load_checkpoint")(checkpoint)
    try:
        run.strategy.load_model_state_dict(checkpoint, strict=module._loads_strictly)
    except RuntimeError as error:
        raise mismatch(path, f"this {type(module).__name__}", error) from error
    if datamodule is not None and type(datamodule).__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])


def restore_callbacks(run: Run, checkpoint: dict[str, Any], path: str, resumes: bool) -> None:
    """Load the callbacks' states. Unless the run `resumes`, those that save keep what they know of later files."""
    states = checkpoint.get("callbacks") or {}
    present = dict(_keyed_callbacks(run))
    if not resumes:
        states = {key: state for key, state in states.items() if not isinstance(present.get(key), Checkpoint)}
    elif absent := sorted(map(str, states.keys() - present.keys())):
        rank_zero_warn(
            f"{path} holds the state of callbacks that this Trainer lacks: {absent}. Add them to go on as before."
        )
    run.hooks.only_callbacks("on_load_checkpoint")(checkpoint)
    load_callback_states(run, states)


@contextmanager
def settings_in_place(optimizer: Optimizer) -> Iterator[None]:
    """Where the block replaces a setting that is a tensor, such as a learning rate, the new one goes to its device."""
    before = [dict(group) for group in optimizer.param_groups]
    yield
    for old, group in zip(before, optimizer.param_groups, strict=False):
        for name, value in group.items():
            if isinstance(value, Tensor) and isinstance(old.get(name), Tensor):
                group[name] = value.to(old[name].device)


def load_scheduler_states(run: Run, states: list[Any], path: str) -> None:
    """Give each scheduler its own among the states."""
    for scheduler, state in schedulers_with_states([each.scheduler for each in run.scheduler_configs], states, path):
        scheduler.load_state_dict(state)


def has_same_scale(run: Run, checkpoint: dict[str, Any]) -> bool:
    """Whether the loss is scaled in both this run and the saved one, or in neither."""
    precision = run.strategy.precision_plugin
    states = [checkpoint.get(key) for key in (type(precision).__qualname__, *_SCALER_KEYS)]
    was_scaled = any(isinstance(state, Mapping) and "scale" in state for state in states)
    return was_scaled == ("scale" in precision.state_dict())


def restore_optimizers(run: Run, checkpoint: dict[str, Any], path: str) -> None:
    """Load the states of the optimizers, the schedulers and the gradient scaler."""
    if "optimizer_states" not in checkpoint:
        raise CheckpointError(
            f"{path} holds only weights, so training cannot resume from it. Start from its weights with "
            "load_from_checkpoint, or save with save_weights_only=False."
        )
    with_states = optimizers_with_states(run.optimizers, checkpoint["optimizer_states"], path)
    try:
        for optimizer, state in with_states:
            with settings_in_place(optimizer):
                run.strategy.load_optimizer_state(optimizer, state)
    except (ValueError, KeyError) as error:
        raise mismatch(path, "the optimizer from configure_optimizers", error) from error
    load_scheduler_states(run, checkpoint.get("lr_schedulers", []), path)
    precision = run.strategy.precision_plugin
    keys = [type(precision).__qualname__, *(_SCALER_KEYS if getattr(precision, "scaler", None) else ())]
    if state := next((checkpoint[key] for key in keys if key in checkpoint), None):
        precision.load_state_dict(state)
