"""Gathering a unit for the backward pass of what it computed but did not return, such as an auxiliary loss.

FSDP gathers a unit when a gradient reaches its output. Autograd runs the newest node first, so that is early enough
if the output is the last thing that the unit computed, and takes part in the loss.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...integrations.autograd import next_node_number, node_number
from ...integrations.fsdp.callbacks import around_forward, gather_when_reached
from ...integrations.fsdp.units import own_modules, parameter_groups
from ...utils.nesting import map_nested, tensors_by_place

_OF_ANY_MODULE = frozenset(vars(nn.Module()))


def follow_auxiliary_losses(unit: nn.Module, stack: ExitStack) -> None:
    """Do so for one unit, until the stack is closed."""
    if not parameter_groups(unit):
        return
    # torch's own layers keep no results in attributes.
    owners = [each for each in own_modules(unit) if not type(each).__module__.startswith("torch.nn.")]
    first_node = 0

    def before() -> None:
        nonlocal first_node
        first_node = next_node_number()

    def after(output: Any) -> Any:
        if not torch.is_grad_enabled():
            return output
        returned = [tensor for _, tensor in tensors_by_place(output) if tensor.requires_grad]
        newest_node = max(map(_node_of, returned), default=-1)
        if newest_node < next_node_number() - 1:
            # The unit computed something after its output. A copy of the output is newer than that.
            output = map_nested(output, Tensor, _renewed)
        # The loss may not use the output at all, but only a result of this call that the unit keeps in an attribute.
        for owner in owners:
            for name in vars(owner).keys() - _OF_ANY_MODULE:
                for kept in _latest_values(vars(owner)[name]):
                    if isinstance(kept, Tensor) and _node_of(kept) >= first_node:
                        gather_when_reached(unit, kept)
        return output

    around_forward(unit, before, after, stack)


def _renewed(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        return tensor.clone()
    return tensor


def _node_of(tensor: Tensor) -> int:
    """The tensor's place in the order in which autograd's nodes were made."""
    if tensor.grad_fn is None:
        return -1
    return node_number(tensor.grad_fn)


def _latest_values(attribute: object) -> Iterable[object]:
    """What a call may have stored there. A list or a dict may grow through a whole epoch, so the search is bounded."""
    if isinstance(attribute, list | tuple):
        return attribute[-8:]
    if isinstance(attribute, dict) and len(attribute) < 64:
        return attribute.values()
    return (attribute,)
