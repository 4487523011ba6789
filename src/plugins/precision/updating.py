"""Stepping one of torch's optimizers without the wrapper that serves hooks and profilers, while there are none."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim import optimizer as torchs

_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


def direct_update(optimizer: Optimizer, usual: Callable[..., Any]) -> Callable[..., Any]:
    """A stand-in for `usual`, the plain `Precision.optimizer_step`.

    The wrapper's label for profilers costs a twentieth of a small step, even when nothing is being profiled.
    """
    kind = type(optimizer)
    wrapper = kind.step
    if getattr(wrapper, "__code__", None) is not _WRAPPER or not kind.__module__.startswith("torch.optim."):
        return usual
    inner, attributes = wrapper.__wrapped__, vars(optimizer)  # type: ignore[attr-defined]
    of_scheduler = attributes.get("step")  # a scheduler's wrapper only notes the call
    if of_scheduler is not None and not _is_schedulers(of_scheduler, wrapper):
        return usual

    def update(given: Optimizer, model: Any, closure: Any, **kwargs: Any) -> Any:
        if (
            given is not optimizer
            or closure is not None
            or kwargs
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or torchs._global_optimizer_pre_hooks
            or torchs._global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
            or attributes.get("step") is not of_scheduler
            or kind.step is not wrapper
        ):
            return usual(given, model=model, closure=closure, **kwargs)
        if of_scheduler is not None:
            attributes["_opt_called"] = True
        return inner(optimizer)

    return update


def _is_schedulers(step: Any, wrapper: Any) -> bool:
    return getattr(step, "__globals__", None) is vars(lr_scheduler) and getattr(step, "__wrapped__", None) is wrapper
