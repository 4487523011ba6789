"""Making Adam, AdamW and SGD capturable for the length of their `step`.

Outside it, the parameter groups stay as the user made them. So schedulers, loggers and checkpoints see plain numbers.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...integrations.fused_optimizers import can_run_fused, running_fused
from ...integrations.replacing import replacing


class FusedUpdate:
    """Runs an optimizer with its fused kernel, and its learning rates in tensors on the device."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._device = device
        self._rates: dict[int, Tensor] = {}
        self._values: dict[int, float] = {}

    @property
    def is_possible(self) -> bool:
        """Whether a fused kernel computes what the optimizer does."""
        return can_run_fused(self._optimizer, self._device)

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
            if not has_own_kernels:
                stack.enter_context(running_fused(self._optimizer, self._device, is_capturing))
            yield
