"""Ordering FSDP's all-gathers after what a step writes into shards, as when it updates a teacher.

FSDP gathers on streams of its own, which wait for the step's stream only as the step begins. To wait before each gather
would end the overlap of a block's gather with the block before it, so that one case goes on without waiting.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..dtensor import local_part
from ..replacing import replacing
from .units import needs_all_gather, parameter_groups

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup


def are_neighbours(name: str, other: str) -> bool:
    """Whether these are the names of two blocks that stand next to each other in one list."""
    parent, _, index = name.rpartition(".")
    other_parent, _, other_index = other.rpartition(".")
    if parent != other_parent or not (index.isdecimal() and other_index.isdecimal()):
        return False
    return abs(int(index) - int(other_index)) == 1


class GatherStreams:
    """Watches the units inside `root`, which come with their names, until the stack is closed."""

    def __init__(self, root: nn.Module, units: Mapping[nn.Module, str], device: torch.device, stack: ExitStack) -> None:
        self._root = root
        self._device = device
        self._names = {group: name for unit, name in units.items() for group in parameter_groups(unit)}
        self._versions: dict[FSDPParamGroup, int] = {}
        self._latest = ""
        for group in self._names:
            self._follow(group, stack)

    def _follow(self, group: FSDPParamGroup, stack: ExitStack) -> None:
        gather = group.unshard

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def unshard(*args: Any, **kwargs: Any) -> Any:
            streams = group.comm_ctx
            has_streams = hasattr(streams, "all_gather_stream")  # FSDP makes them in the first pass
            if not (needs_all_gather(group) and has_streams):
                return gather(*args, **kwargs)
            if self._may_have_changed(group):
                current = torch.cuda.current_stream(self._device)
                streams.all_gather_copy_in_stream.wait_stream(current)
                streams.all_gather_stream.wait_stream(current)
            result = gather(*args, **kwargs)
            if self._root.training and any(each.offload_to_cpu for each in group.fsdp_params):
                streams.all_gather_copy_in_stream.synchronize()  # the step may go on to change the shards on the host
            return result

        stack.enter_context(replacing(vars(group), unshard=unshard))

    def _may_have_changed(self, group: FSDPParamGroup) -> bool:
        """Whether the step may have written into the group's shards since the gather streams last waited for it."""
        name = self._names[group]
        follows_neighbour = are_neighbours(name, self._latest)
        self._latest = name
        if not follows_neighbour:
            self._versions = {each: _count_writes(each) for each in self._names}
            return True
        # A write through `.data` is not counted, and is how a frozen copy of a model is often updated.
        is_frozen = not any(each.sharded_param.requires_grad for each in group.fsdp_params)
        return is_frozen or self._versions[group] != _count_writes(group)


def _count_writes(group: FSDPParamGroup) -> int:
    shards = [each.sharded_param for each in group.fsdp_params]
    return sum(shard._version + local_part(shard)._version for shard in shards)
