"""Backward passes that add zeros if a condition on the device holds.

Multiplying the loss by zero is not enough: a mean over nothing is NaN, and so are its gradients, even times zero.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .dtensor import is_sharded
from .loss_graph import leaves_behind


@contextmanager
def dropping_without_weight(loss: Tensor, weight: Tensor, parameters: Iterable[Tensor]) -> Iterator[None]:
    """The context of a backward pass that counts only if the weight is positive."""
    drop = partial(_zeros_if, ~(weight > 0))
    leaves = dict.fromkeys([*leaves_behind(loss), *(each for each in parameters if each.requires_grad)])
    with ExitStack() as stack:
        for leaf in leaves:
            stack.enter_context(leaf.register_hook(drop))
        yield


def _zeros_if(is_dropped: Tensor, gradient: Any) -> Any:
    if gradient is None:
        return None
    if is_sharded(gradient):
        local = _zeros_if(is_dropped, gradient.to_local())
        layout = {"shape": gradient.shape, "stride": gradient.stride(), "run_check": False}
        return type(gradient).from_local(local, gradient.device_mesh, gradient.placements, **layout)
    if gradient.is_sparse:
        masked = gradient.clone()
        masked._values().masked_fill_(is_dropped.to(gradient.device), 0)
        return masked
    return torch.where(is_dropped.to(gradient.device), 0, gradient)
