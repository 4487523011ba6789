"""Making Adam, AdamW and SGD capturable for the length of their `step`.

Outside it, the parameter groups stay as the user made them. So schedulers, loggers and checkpoints see plain numbers.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...utils.replacing import replacing

_FUSABLE = ("torch.optim.adam", "torch.optim.adamw", "torch.optim.sgd")


class FusedUpdate:
    """Runs an optimizer with its fused kernel, and its learning rates in tensors on the device."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._rates: dict[int, Tensor] = {}
        self._values: dict[int, float] = {}

    @property
    def is_possible(self) -> bool:
        """Whether a fused kernel computes what the optimizer does."""
        groups = self._optimizer.param_groups
        parameters = [parameter for group in groups for parameter in group["params"]]
        return (
            type(self._optimizer).step.__module__ in _FUSABLE
            and not any(group.get("differentiable") or group.get("dampening") for group in groups)
            and all(p.is_floating_point() and p.device == self._device for p in parameters)
            and not any(p.grad is not None and p.grad.is_sparse for p in parameters)
        )

    @property
    def fed_groups(self) -> list[dict[str, Any]]:
        """The groups whose learning rate is not on the device already."""
        groups = self._optimizer.param_groups
        return [group for group in groups if getattr(group["lr"], "device", None) != self._device]

    def feed(self) -> None:
        """Bring the rates on the device up to date. It must not happen inside a capture."""
        for index, group in enumerate(self.fed_groups):
            if self._values.get(index) != (rate := float(group["lr"])):
                if index not in self._rates:
                    self._rates[index] = torch.empty((), dtype=torch.float32, device=self._device)
                self._rates[index].fill_(rate)
                self._values[index] = rate

    @contextmanager
    def applied(self, is_capturing: bool) -> Iterator[None]:
        """The context of `optimizer.step()`."""
        self.feed()
        groups = self._optimizer.param_groups
        has_own_kernels = any(group.get("capturable") and not group["fused"] for group in groups)
        with ExitStack() as stack:
            for index, group in enumerate(self.fed_groups):
                stack.enter_context(replacing(group, lr=self._rates[index]))
            for group in () if has_own_kernels else groups:
                # Fused kernels do not depend on `capturable`, but torch warns if it is set outside a capture.
                stack.enter_context(replacing(group, fused=True, foreach=None, capturable=is_capturing))
                self._prepare_state(group)
            if not has_own_kernels:  # the gradient scaler then leaves skipping a step to the kernel
                stack.enter_context(replacing(vars(self._optimizer), _step_supports_amp_scaling=True))
            yield

    def _prepare_state(self, group: dict[str, Any]) -> None:
        states = self._optimizer.state
        for parameter in group["params"]:
            step = states[parameter].get("step") if parameter in states else None
            if step is not None and (step.device, step.dtype) != (self._device, torch.float32):
                states[parameter]["step"] = step.to(self._device, torch.float32)  # as a checkpoint left it
            # Fused SGD leaves new buffers unfilled if the scaler skips their first step.
            needs_buffer = group.get("momentum") and parameter.grad is not None
            if needs_buffer and states[parameter].get("momentum_buffer") is None:
                states[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
