"""What is checked of a module and its data before anything is launched."""

import inspect

from ...errors import MisconfigurationException, PossibleUserWarning
from ...strategies import DeepSpeedStrategy
from ...utils.messages import nearest, rank_zero_warn
from ..module import LightningModule
from ..run.hooks import is_overridden
from ..run.run import Run
from ..state.states import TrainerFn
from .unused_overrides import warn_about_unused_overrides

_NEEDS = {
    TrainerFn.FITTING: ("train", ["training_step", "configure_optimizers"]),
    TrainerFn.VALIDATING: ("val", ["validation_step"]),
    TrainerFn.TESTING: ("test", ["test_step"]),
    TrainerFn.PREDICTING: ("predict", []),
}
_RETIRED_HOOKS = {
    "training_epoch_end": "on_train_epoch_end",
    "validation_epoch_end": "on_validation_epoch_end",
    "test_epoch_end": "on_test_epoch_end",
}


def check_run(run: Run, fn: TrainerFn) -> None:
    """Raise if the module, the data and the flags cannot make this call work."""
    module = run.module
    name = type(module).__name__
    (kind, methods) = _NEEDS[fn]

    def defines(method: str) -> bool:
        return is_overridden(method, module, LightningModule)

    if isinstance(run.strategy, DeepSpeedStrategy) and run.strategy.has_optimizer:
        methods = [method for method in methods if method != "configure_optimizers"]
    for method in methods:
        if not defines(method):
            hint = nearest(method, set(dir(type(module))) - set(dir(LightningModule)))
            hint = hint.replace(" Did you mean", " Is it misspelt as")
            raise MisconfigurationException(f"{fn} needs the method {method}, but {name} has none. Define it.{hint}")
    if fn == TrainerFn.PREDICTING and not defines("predict_step") and not defines("forward"):
        raise MisconfigurationException(f"predict needs predict_step or forward, but {name} has neither. Define one.")
    if not run.data[kind].is_defined() and run.data[kind].limit != 0:
        raise MisconfigurationException(
            f"{fn} got no data. Pass a loader or a data module to it, or define {kind}_dataloader in {name}."
        )
    for step in filter(defines, ("training_step", "validation_step", "test_step", "predict_step")):
        if "dataloader_iter" in inspect.signature(getattr(module, step)).parameters:
            raise MisconfigurationException(
                f"{step} asks for dataloader_iter, but Fulmen fetches the batches itself, so that it can resume "
                "exactly. Take (batch, batch_idx), and group batches in the loader."
            )
    warn_about_unused_overrides(run.settings)
    if fn == TrainerFn.FITTING:
        _check_fit(run, defines("validation_step"))
    if callable(getattr(module, "configure_sharded_model", None)):
        raise MisconfigurationException(
            f"{name}.configure_sharded_model would never be called. Rename it configure_model."
        )
    for retired, successor in _RETIRED_HOOKS.items():
        concerns_this_call = retired.startswith("test") == (fn == TrainerFn.TESTING) and fn != TrainerFn.PREDICTING
        if concerns_this_call and callable(getattr(module, retired, None)) and not defines(successor):
            raise MisconfigurationException(
                f"{name}.{retired} would never be called. Rename it to {successor}, and collect the steps' outputs "
                "in an attribute."
            )


def _check_fit(run: Run, has_validation_step: bool) -> None:
    has_validation_data = run.data["val"].is_defined()
    if has_validation_data and not has_validation_step:
        rank_zero_warn("There is validation data but no validation_step, so validation is skipped.")
    elif has_validation_step and not has_validation_data and run.settings.limit_val_batches:
        rank_zero_warn(
            "There is a validation_step but no validation data, so validation is skipped.", PossibleUserWarning
        )
    if run.module.automatic_optimization:
        return
    if run.settings.gradient_clip_val:
        raise MisconfigurationException(
            f"gradient_clip_val={run.settings.gradient_clip_val} has no effect under manual optimization. "
            "Remove it, and call self.clip_gradients(optimizer, ...) before optimizer.step()."
        )
    if run.settings.micro_batch_size is not None:
        raise MisconfigurationException(
            "micro_batch_size needs automatic optimization, as each micro-batch would step the optimizers. Remove "
            "it, and split the batch in training_step."
        )
    if run.settings.accumulate_grad_batches != 1:
        raise MisconfigurationException(
            f"accumulate_grad_batches={run.settings.accumulate_grad_batches} has no effect under manual optimization. "
            "Remove it, and step the optimizer only on some batches."
        )
