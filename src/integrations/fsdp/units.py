"""Units, and the state that FSDP keeps for them. Its package is slow to import, and none of this does so."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup


def is_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to the module."""
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def can_shard(parameter: nn.Parameter) -> bool:
    """A scalar cannot be cut, and older versions fail on integers, such as quantized weights."""
    is_integral = not (parameter.is_floating_point() or parameter.is_complex())
    return parameter.ndim > 0 and not (is_integral and torch.__version__ < "2.13")


def own_modules(module: nn.Module, is_boundary: Callable[[nn.Module], bool] = is_unit) -> Iterator[nn.Module]:
    """The module and its submodules, without the units among them."""
    yield module
    for child in module.children():
        if not is_boundary(child):
            yield from own_modules(child, is_boundary)


def parameter_groups(unit: Any) -> list[FSDPParamGroup]:
    """FSDP's own objects that gather, free and reduce the unit's parameters. Older versions have at most one."""
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        groups = state._fsdp_param_groups
    else:
        groups = [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def needs_all_gather(group: FSDPParamGroup) -> bool:
    """Whether `unshard` would start a collective: the group is neither gathered nor being prefetched."""
    return group._all_gather_result is None and not group.is_unsharded


def reshard_unit(unit: Any) -> None:
    """Free a unit's gathered parameters. Torch would keep a prefetch that no pass took up, and use it however stale."""
    if any(group._all_gather_result is not None for group in parameter_groups(unit)):
        unit.unshard()  # which only waits for it
    unit.reshard()


def end_failed_forward(unit: Any) -> None:
    """After an exception in its `forward`. FSDP would take the pass to be under way, and refuse to free the unit."""
    unit._get_fsdp_state()._post_forward(unit, (), None)


def settle_root(root: Any) -> None:
    """Do now what FSDP does in the first pass: take this unit for the root, and read the dtypes of all inside it."""
    root._get_fsdp_state()._lazy_init()


def forget_repeated_forward(unit: nn.Module) -> None:
    """Take a unit's latest call out of the record by which FSDP prefetches in backward, unless it was its only one."""
    for group in parameter_groups(unit):
        if len(group._post_forward_indices) > 1:
            position = group._post_forward_indices.pop()
            del group.comm_ctx.post_forward_order[position]
