"""Making a unit reduce all its trainable parameters, also those that this rank has not used.

Otherwise ranks that use different parameters would send messages of different sizes, or mix up their gradients.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from ..replacing import replacing
from .units import parameter_groups

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup


def reduce_unused(unit: Any, stack: ExitStack) -> None:
    """Do so for one unit. torch has a switch for it from 2.13 on."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        return
    for group in parameter_groups(unit):
        stack.enter_context(replacing(vars(group), post_backward=_with_zero_gradients(group)))


def _with_zero_gradients(group: FSDPParamGroup) -> Any:
    """The group's `post_backward`, which first gives zeros to each gathered parameter that has no gradient."""
    post_backward = group.post_backward

    def add_zeros_and_reduce(*args: Any) -> Any:
        for parameter in group.fsdp_params:
            gathered = getattr(parameter, "_unsharded_param", None)
            if not group.reduce_grads or gathered is None or not gathered.requires_grad:
                continue
            if gathered.grad is None and parameter.unsharded_accumulated_grad is None:
                gathered.grad = torch.zeros_like(gathered)
        return post_backward(*args)

    return torch.compiler.disable(add_zeros_and_reduce)
