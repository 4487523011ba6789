"""Running Adam, AdamW and SGD with their fused kernels for the length of their `step`.

Outside it, the parameter groups stay as the user made them. So schedulers, loggers and checkpoints see no change.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from .replacing import replacing

_FUSABLE = ("torch.optim.adam", "torch.optim.adamw", "torch.optim.sgd")


def can_run_fused(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether a fused kernel computes what the optimizer does."""
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    return (
        type(optimizer).step.__module__ in _FUSABLE
        and not any(group.get("differentiable") or group.get("dampening") for group in groups)
        and all(each.is_floating_point() and each.device == device for each in parameters)
        and not any(each.grad is not None and each.grad.is_sparse for each in parameters)
    )


@contextmanager
def running_fused(optimizer: Optimizer, device: torch.device, is_capturing: bool = False) -> Iterator[None]:
    """The context of `optimizer.step()`."""
    with ExitStack() as stack:
        for group in optimizer.param_groups:
            # Fused kernels do not depend on `capturable`, but torch warns if it is set outside a capture.
            stack.enter_context(replacing(group, fused=True, foreach=None, capturable=is_capturing))
            _prepare_state(optimizer, group, device)
        # The gradient scaler then leaves skipping a step to the kernel.
        stack.enter_context(replacing(vars(optimizer), _step_supports_amp_scaling=True))
        yield


def _prepare_state(optimizer: Optimizer, group: dict[str, Any], device: torch.device) -> None:
    states = optimizer.state
    for parameter in group["params"]:
        step = states[parameter].get("step") if parameter in states else None
        if step is not None and (step.device, step.dtype) != (device, torch.float32):
            states[parameter]["step"] = step.to(device, torch.float32)  # as a checkpoint left it
        # Fused SGD leaves new buffers unfilled if their first step is skipped.
        needs_buffer = group.get("momentum") and parameter.grad is not None
        if needs_buffer and states[parameter].get("momentum_buffer") is None:
            states[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
