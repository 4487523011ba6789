"""What has weight zero must not count, also where the weight is on a GPU and the host does not know it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..integrations.fused_optimizers import running_fused
from ..integrations.loss_graph import leaves_behind
from ..utils.replacing import replacing
from ..utils.shards import is_sharded


@contextmanager
def dropping_without_weight(loss: Tensor, weight: Tensor, parameters: Iterable[Tensor]) -> Iterator[None]:
    """The context of a backward pass that adds zeros unless the weight is positive.

    Multiplying the loss is not enough: a mean over nothing is NaN, and so are its gradients, even times zero.
    """
    is_dropped = ~(weight > 0)

    def drop(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else _zeros_if(gradient, is_dropped)

    leaves = dict.fromkeys([*leaves_behind(loss), *(each for each in parameters if each.requires_grad)])
    with ExitStack() as stack:
        for leaf in leaves:
            stack.enter_context(leaf.register_hook(drop))
        yield


def _zeros_if(gradient: Any, is_dropped: Tensor) -> Tensor:
    if is_sharded(gradient):
        local = _zeros_if(gradient.to_local(), is_dropped)
        layout = {"shape": gradient.shape, "stride": gradient.stride(), "run_check": False}
        masked: Tensor = type(gradient).from_local(local, gradient.device_mesh, gradient.placements, **layout)
    elif gradient.is_sparse:
        masked = gradient.clone()
        masked._values().masked_fill_(is_dropped, 0)
    else:
        masked = torch.where(is_dropped.to(gradient.device), 0, gradient)
    return masked


@contextmanager
def skipping_without_weight(optimizer: Optimizer, weight: Tensor, has_scaler: bool) -> Iterator[None]:
    """The context of an update that leaves weights and state as they are unless the weight is positive.

    It needs `can_run_fused`. Those kernels can do so for the gradient scaler, which tells them through `found_inf`.
    """
    is_skipped = (~(weight > 0)).float()

    def join_scalers(*_: Any) -> None:
        attributes["found_inf"] = torch.maximum(attributes.get("found_inf", is_skipped), is_skipped)

    attributes = vars(optimizer)
    with (
        running_fused(optimizer, weight.device),
        replacing(attributes, found_inf=is_skipped),
        optimizer.register_step_pre_hook(join_scalers) if has_scaler else nullcontext(),
    ):
        yield
