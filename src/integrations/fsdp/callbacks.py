"""Callbacks at moments for which FSDP has no hook. They run outside compiled code, unlike the hooks of a module."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..replacing import replacing
from .units import needs_all_gather, parameter_groups

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def before_collectives(
    group: FSDPParamGroup, before_gather: Callable[[], None], before_reduce: Callable[[], None], stack: ExitStack
) -> None:
    """Call these just before the group starts an all-gather of its parameters, or a reduction of its gradients."""
    gather = group.unshard
    reduce = group.post_backward

    def unshard(*args: Any, **kwargs: Any) -> Any:
        if needs_all_gather(group):
            before_gather()
        return gather(*args, **kwargs)

    def post_backward(*args: Any) -> Any:
        if any(each.sharded_param.requires_grad for each in group.fsdp_params):
            before_reduce()
        return reduce(*args)

    disable: Any = torch.compiler.disable
    stack.enter_context(replacing(vars(group), unshard=disable(unshard), post_backward=disable(post_backward)))


def around_forward(unit: Any, before: Callable[[], None], after: Callable[[Any], Any], stack: ExitStack) -> None:
    """Call `before` just before FSDP hooks into the unit's inputs, and `after` just before it hooks into the output.

    `after` is given the output, and returns it or another. The unit also gets its caller's own lists and dicts.
    """
    state = unit._get_fsdp_state()
    hook_output = state._register_pre_backward_hook

    def on_inputs(hook_inputs: Callable[..., _Arguments], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        before()
        return _keeping_containers(hook_inputs, args, kwargs)

    def on_output(output: Any) -> Any:
        return hook_output(after(output))

    stack.enter_context(replacing(vars(state), _register_pre_backward_hook=on_output))
    for group in parameter_groups(unit):
        patched = partial(on_inputs, group._register_post_backward_hook)
        stack.enter_context(replacing(vars(group), _register_post_backward_hook=patched))


def gather_when_reached(unit: Any, tensor: Tensor) -> None:
    """Gather the unit when the backward pass reaches this tensor, as FSDP does for the unit's output."""
    tensor.register_hook(unit._get_fsdp_state()._pre_backward)


def _keeping_containers(
    hook_inputs: Callable[..., _Arguments], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Arguments:
    """FSDP would give the unit copies of lists and dicts, and what it adds to those would be lost."""
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    containers = {key: value for key, value in given.items() if isinstance(value, list | dict)}
    if not containers:
        return hook_inputs(args, kwargs)

    # One hooked input is enough to tell FSDP that the unit's backward pass is over, as its node is older than all
    # that the unit computes. So if there is one outside the containers, FSDP is not shown those.
    has_other_input = any(isinstance(value, Tensor) and value.requires_grad for value in given.values())
    shown = given
    if has_other_input:
        shown = given | dict.fromkeys(containers)
    values, _ = hook_inputs(tuple(shown.values()), {})
    hooked = dict(zip(given, values, strict=True))

    for key, container in containers.items():
        if not has_other_input and hooked[key] is not container:
            _copy_items(hooked[key], container)
        hooked[key] = container
    return tuple(hooked[index] for index in range(len(args))), {name: hooked[name] for name in kwargs}


def _copy_items(source: list[Any] | dict[Any, Any], target: Any) -> None:
    items = source.items() if isinstance(source, dict) else enumerate(source)
    for place, item in items:
        target[place] = item
