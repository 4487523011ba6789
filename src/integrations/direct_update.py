"""Stepping one of torch's optimizers without the wrapper that serves hooks and profilers, while there are none."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim import optimizer as optimizer_module

_WRAPPER_CODE = Optimizer.profile_hook_step(lambda: None).__code__


def direct_update(optimizer: Optimizer, usual: Callable[..., Any]) -> Callable[..., Any]:
    """A faster equivalent of `usual`, the plain `Precision.optimizer_step`.

    The wrapper's label for profilers costs a twentieth of a small step, even when nothing is being profiled.
    """
    kind = type(optimizer)
    wrapper = kind.step
    if getattr(wrapper, "__code__", None) is not _WRAPPER_CODE or not kind.__module__.startswith("torch.optim."):
        return usual
    bare_step = wrapper.__wrapped__  # type: ignore[attr-defined]
    attributes = vars(optimizer)
    # A scheduler puts a wrapper of its own on the instance, which only notes that the optimizer has stepped.
    scheduler_wrapper = attributes.get("step")
    if scheduler_wrapper is not None and not _is_scheduler_wrapper(scheduler_wrapper, wrapper):
        return usual

    def update(given: Optimizer, model: Any, closure: Any, **kwargs: Any) -> Any:
        # Hooks, a profiler or another wrapper can come at any time, so each step looks for them.
        if (
            given is not optimizer
            or closure is not None
            or kwargs
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or optimizer_module._global_optimizer_pre_hooks
            or optimizer_module._global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
            or attributes.get("step") is not scheduler_wrapper
            or kind.step is not wrapper
        ):
            return usual(given, model=model, closure=closure, **kwargs)
        if scheduler_wrapper is not None:
            attributes["_opt_called"] = True
        return bare_step(optimizer)

    return update


def _is_scheduler_wrapper(step: Callable[..., Any], wrapped: Callable[..., Any]) -> bool:
    is_from_scheduler = getattr(step, "__globals__", None) is vars(lr_scheduler)
    return is_from_scheduler and getattr(step, "__wrapped__", None) is wrapped
