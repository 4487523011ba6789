"""Backward passes that add zeros if a condition on the device holds.

Multiplying the loss by zero is not enough: a mean over nothing is NaN, and so are its gradients, even times zero.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .dtensor import is_sharded
from .loss_graph import leaves_behind, nodes_behind


@contextmanager
def dropping_without_weight(loss: Tensor, weight: Tensor, parameters: Iterable[Tensor]) -> Iterator[None]:
    """The context of a backward pass that counts only if the weight is positive."""
    drop = partial(_zeros_if, ~(weight > 0))
    leaves = dict.fromkeys([*leaves_behind(loss), *(each for each in parameters if each.requires_grad)])
    with ExitStack() as stack:
        for leaf in leaves:
            stack.enter_context(leaf.register_hook(drop))
        yield


def drop_part_without_weight(loss: Tensor, weight: Tensor, is_shared: Callable[[Any], bool]) -> None:
    """The same for one of several losses in a pass. Its graph ends at leaves, and at the nodes that are shared."""
    is_dropped = ~(weight > 0)

    def drop(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        return tuple(_zeros_if(is_dropped, each) for each in gradients)

    def is_end(node: Any) -> bool:
        return node is not None and (hasattr(node, "variable") or is_shared(node))

    for node in nodes_behind([loss], is_end):
        if not is_end(node) and any(is_end(following) for following, _ in node.next_functions):
            node.register_hook(drop)


def count_parameters_of_part(loss: Tensor, is_shared: Callable[[Any], bool]) -> int:
    """How many parameters such a loss uses, each as a leaf or as an output of a shared node."""
    return len(
        {
            (following, output)
            for node in nodes_behind([loss], is_shared)
            if not is_shared(node)
            for following, output in node.next_functions
            if following is not None
            and (is_shared(following) or isinstance(getattr(following, "variable", None), torch.nn.Parameter))
        }
    )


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
