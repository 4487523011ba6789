"""An update without weight must not happen, also where the weight is on a GPU and the host does not know it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from ..integrations.dtensor import local_part
from ..integrations.fused_optimizers import can_run_fused, running_fused
from ..integrations.replacing import replacing


class UpdateSkipper:
    """Makes one optimizer leave its weights and its state as they are, unless a weight on the device is positive.

    Args:
        is_sharded: Whether the parameters are shards. torch has no fused SGD for those.
        has_closure: Whether the weight is known only once `step` has begun.
        has_scaler: Whether a gradient scaler may skip the update too.
    """

    def __init__(self, optimizer: Optimizer, is_sharded: bool, has_closure: bool, has_scaler: bool) -> None:
        self._optimizer = optimizer
        self._restores = is_sharded and type(optimizer) is SGD
        # By then, groups of shards have been divided by mesh, and would keep the settings for a fused kernel.
        self._may_fuse = not is_sharded or not (has_closure or isinstance(optimizer, SGD))
        self._has_scaler = has_scaler

    def is_possible(self, device: torch.device) -> bool:
        """If not, the host has to read the weight."""
        return (self._restores or self._may_fuse) and can_run_fused(self._optimizer, device)

    def unless_positive(self, weight: Tensor) -> AbstractContextManager[None]:
        """The context of the update."""
        is_skipped = ~(weight > 0)
        if self._restores:
            return self._restoring(is_skipped)
        return self._fused(is_skipped.float())

    @contextmanager
    def _fused(self, is_skipped: Tensor) -> Iterator[None]:
        """Fused kernels can skip an update for the gradient scaler, which tells them through `found_inf`."""
        optimizer = self._optimizer
        attributes = vars(self._optimizer)

        def join_scalers(*_: Any) -> None:
            attributes["found_inf"] = torch.maximum(attributes.get("found_inf", is_skipped), is_skipped)

        with (
            running_fused(optimizer, is_skipped.device),
            replacing(attributes, found_inf=is_skipped),
            optimizer.register_step_pre_hook(join_scalers) if self._has_scaler else nullcontext(),
        ):
            yield

    @contextmanager
    def _restoring(self, is_skipped: Tensor) -> Iterator[None]:
        """The copies take as much memory as the state that Adam has and SGD has not."""
        changed = []
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                changed.append(parameter)
                if group["momentum"]:
                    state = self._optimizer.state[parameter]
                    if state.get("momentum_buffer") is None:
                        state["momentum_buffer"] = torch.zeros_like(parameter)
                    changed.append(state["momentum_buffer"])
        shards = [local_part(each).detach() for each in changed]
        before = [each.clone() for each in shards]
        yield
        for shard, old in zip(shards, before, strict=True):
            torch.where(is_skipped, old, shard, out=shard)
