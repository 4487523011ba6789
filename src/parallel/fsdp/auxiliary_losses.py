"""Gathering a unit for the backward pass of what it computed but did not return, such as an auxiliary loss.

FSDP gathers a unit when a gradient reaches its output. Autograd runs the newest node first, so that is early enough
if the output is the last thing that the unit computed, and takes part in the loss.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.nesting import items_of, map_nested, tensors_by_place
from ...utils.replacing import replacing
from .lockstep import own_modules, parameter_groups

_OF_ANY_MODULE = frozenset(vars(nn.Module()))


def follow_auxiliary_losses(unit: Any, stack: ExitStack) -> None:
    """Do so for one unit, until the stack is closed."""
    state, next_number, first = unit._get_fsdp_state(), torch._C._autograd._get_sequence_nr, 0
    owners = [each for each in own_modules(unit) if not type(each).__module__.startswith("torch.nn.")]
    hook_outputs = state._register_pre_backward_hook

    def before(hook_inputs: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal first
        first = next_number()
        return _keeping_containers(hook_inputs, args, kwargs)

    def after(output: Any) -> Any:
        if not torch.is_grad_enabled():
            return output
        returned = [tensor for _, tensor in tensors_by_place(output) if tensor.requires_grad]
        newest = max(map(_number, returned), default=-1)
        if newest < next_number() - 1:
            output = map_nested(output, Tensor, lambda tensor: tensor.clone() if tensor.requires_grad else tensor)
        for owner in owners:
            for name in vars(owner).keys() - _OF_ANY_MODULE:
                for kept in _latest(vars(owner)[name]):
                    if isinstance(kept, Tensor) and _number(kept) >= first:
                        kept.register_hook(state._pre_backward)
        return hook_outputs(output)

    if not parameter_groups(unit):
        return
    # These run where the compiler does not look, unlike hooks of the module.
    stack.enter_context(replacing(vars(state), _register_pre_backward_hook=after))
    for group in parameter_groups(unit):
        hook_inputs = functools.partial(before, group._register_post_backward_hook)
        stack.enter_context(replacing(vars(group), _register_post_backward_hook=hook_inputs))


def _keeping_containers(hook_inputs: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """FSDP would give the unit copies of lists and dicts, and what it adds to those would be lost."""
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    containers = {key: value for key, value in given.items() if isinstance(value, list | dict)}
    if not containers:
        return hook_inputs(args, kwargs)
    # One input is enough to tell FSDP that the unit's backward pass is over, as its hook is older than all of that.
    has_other = any(isinstance(value, Tensor) and value.requires_grad for value in given.values())
    values, _ = hook_inputs(tuple(None if has_other and key in containers else given[key] for key in given), {})
    new = dict(zip(given, values, strict=True))
    for key, container in containers.items():
        if not has_other and new[key] is not container:
            for place, item in (items_of(new[key]) or {}).items():
                container[place] = item
        new[key] = container
    return tuple(new[index] for index in range(len(args))), {name: new[name] for name in kwargs}


def _number(tensor: Tensor) -> int:
    """The tensor's place in the order in which autograd's nodes were made."""
    return -1 if tensor.grad_fn is None else tensor.grad_fn._sequence_nr()


def _latest(attribute: Any) -> Any:
    if isinstance(attribute, list | tuple):
        return attribute[-8:]  # a list may grow through a whole epoch
    return attribute.values() if isinstance(attribute, dict) and len(attribute) < 64 else (attribute,)
