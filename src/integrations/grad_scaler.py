"""torch's `GradScaler`: unscaling sharded gradients, and taking a scaler off its device."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .dtensor import local_part


class ShardedScaler(GradScaler):
    """A gradient scaler with which all ranks skip a step if the gradients of any have overflowed."""

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        # torch is shown only the local shards, which lets sharded and whole parameters share an optimizer.
        holders = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    holder = local_part(parameter.grad).detach()
                    holder.grad = local_part(parameter.grad)
                    holders.append(holder)
        local_optimizer: Any = SimpleNamespace(param_groups=[{"params": holders}])

        device = found_inf.device
        if any(holder.is_cpu for holder in holders):
            # The scaler's own copy to the host, for offloaded gradients, would not wait for the device.
            device = torch.device("cpu")
        by_device = super()._unscale_grads_(local_optimizer, inv_scale.to(device), found_inf.to(device), allow_fp16)

        overflows = torch.zeros_like(found_inf)
        for flag in by_device.values():
            overflows = overflows + flag.to(found_inf.device)
        if dist.is_initialized():
            dist.all_reduce(overflows, dist.ReduceOp.MAX)
        return {found_inf.device: overflows}


def release_device_state(scaler: GradScaler) -> None:
    """Turn a scaler's tensors back into numbers on the host, from which its next use makes tensors on its device."""
    if getattr(scaler, "_scale", None) is None:
        return
    state = scaler.state_dict()
    scaler._scale = None
    scaler._growth_tracker = None
    scaler._per_optimizer_states.clear()
    scaler.load_state_dict(state)
