"""Making a unit reduce all its trainable parameters, also those that this rank has not used.

Otherwise ranks that use different parameters would send messages of different sizes, or mix up their gradients.
"""

from contextlib import ExitStack
from typing import Any

import torch

from ...utils.replacing import replacing


def reduce_unused(unit: Any, groups: list[Any], stack: ExitStack) -> None:
    """Do so for one unit with these groups of parameters. torch has a switch for it from 2.13 on."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        return
    for group in groups:
        stack.enter_context(replacing(vars(group), post_backward=_filling_first(group)))


def _filling_first(group: Any) -> Any:
    post_backward = group.post_backward

    def fill_and_reduce(*args: Any) -> Any:
        for parameter in group.fsdp_params:
            gathered = getattr(parameter, "_unsharded_param", None)
            if not group.reduce_grads or gathered is None or not gathered.requires_grad:
                continue
            if gathered.grad is None and parameter.unsharded_accumulated_grad is None:
                gathered.grad = torch.zeros_like(gathered)
        return post_backward(*args)

    return torch.compiler.disable(fill_and_reduce)
