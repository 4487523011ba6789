"""What goes into a checkpoint, and putting it back: the same for every strategy."""

import copy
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
from ...utils.shards import is_partial
from ...utils.storage import Path
from ...version import LIGHTNING_API_VERSION, __version__
from ..callbacks.callback import Callback, Checkpoint
from ..run.run import Run
from ..state import trained_only
from ..state.format import FORMAT_VERSION, OWN_KEY, STAMP_PREFIX, checked, mismatch
from .export import LAYOUTS_KEY, layouts_in
from .lightning_format import to_loops

_LARGEST_COPY = 1 << 14
_SCALER_KEYS = ("MixedPrecision", "FSDPPrecision", "MixedPrecisionPlugin")


def dump(run: Run, point: dict[str, Any] | None) -> dict[str, Any]:
    """A checkpoint that resumes at `point`, or without one only has weights.

    Every rank has to call this; rank zero's result is the whole one.
    """
    module, datamodule, strategy = run.module, run.settings.datamodule, run.strategy
    own = {"format": FORMAT_VERSION, "release": __version__, "module": type(module).__qualname__}
    with trained_only.leaving_out_base(module, strategy.all_gather_object) as base:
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
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_NAME] = owner._hparams_name
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = _picklable(owner.hparams)
        if owner is not None and owner._class_path:
            checkpoint[OWN_KEY].setdefault("classes", {})[owner.CHECKPOINT_HYPER_PARAMS_KEY] = owner._class_path
    if datamodule is not None and (state := datamodule.state_dict()):
        checkpoint[type(datamodule).__qualname__] = state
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


def _picklable(hparams: Any) -> Any:
    if not isinstance(hparams, dict):
        return hparams
    kept = {}
    for name, value in hparams.items():
        try:
            if not isinstance(value, Tensor | nn.Module):
                pickle.dumps(value)
            kept[name] = value
        except Exception as error:
            rank_zero_warn(
                f"The hyperparameter {name!r} is left out of checkpoints, as it cannot be pickled ({error}). To say "
                f"that this is meant, call save_hyperparameters(ignore=[{name!r}])."
            )
    return kept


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


def restore_module(run: Run, checkpoint: dict[str, Any], path: str) -> None:
    """Load the weights and the data module's state."""
    module, datamodule = run.module, run.settings.datamodule
    trained_only.complete(module, checkpoint, path, run.strategy.all_gather_object)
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


def restore_optimizers(run: Run, checkpoint: dict[str, Any], path: str) -> None:
    """Load the states of the optimizers, the schedulers and the gradient scaler."""
    if "optimizer_states" not in checkpoint:
        raise CheckpointError(
            f"{path} holds only weights, so training cannot resume from it. Start from its weights with "
            "load_from_checkpoint, or save with save_weights_only=False."
        )
    states, schedulers = checkpoint["optimizer_states"], checkpoint.get("lr_schedulers", [])
    for kind, saved, present in (
        ("optimizers", states, run.optimizers),
        ("schedulers", schedulers, run.scheduler_configs),
    ):
        if saved and len(saved) != len(present):
            rank_zero_warn(f"{path} holds the states of {len(saved)} {kind}, but the module has {len(present)}.")
    try:
        for optimizer, state in zip(run.optimizers, states, strict=False):
            with settings_in_place(optimizer):
                run.strategy.load_optimizer_state(optimizer, state)
    except (ValueError, KeyError) as error:
        raise mismatch(path, "the optimizer from configure_optimizers", error) from error
    for config, state in zip(run.scheduler_configs, schedulers, strict=False):
        config.scheduler.load_state_dict(state)
    precision = run.strategy.precision_plugin
    keys = [type(precision).__qualname__, *(_SCALER_KEYS if getattr(precision, "scaler", None) else ())]
    if state := next((checkpoint[key] for key in keys if key in checkpoint), None):
        precision.load_state_dict(state)
