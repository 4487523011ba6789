"""Ordering FSDP's all-gathers after what a step writes into shards, as when it updates a teacher.

FSDP gathers on streams of its own, which wait for the step's stream only as the step begins. To wait before each gather
would end the overlap of a block's gather with the block before it, so that one case goes on without waiting.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ...utils.replacing import replacing
from ...utils.shards import local_part
from .lockstep import parameter_groups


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
        self._root, self._device = root, device
        self._names = {group: name for unit, name in units.items() for group in parameter_groups(unit)}
        self._versions: dict[Any, int] = {}
        self._latest = ""
        for group in self._names:
            self._follow(group, stack)

    def _follow(self, group: Any, stack: ExitStack) -> None:
        gather = group.unshard

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def unshard(*args: Any, **kwargs: Any) -> Any:
            streams = group.comm_ctx
            is_idle = group._all_gather_result is not None or group.is_unsharded
            if is_idle or not hasattr(streams, "all_gather_stream"):  # they are made in the first pass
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

    def _may_have_changed(self, group: Any) -> bool:
        name = self._names[group]
        follows_neighbour = are_neighbours(name, self._latest)
        self._latest = name
        if not follows_neighbour:
            self._versions = {each: _count_writes(each) for each in self._names}
            return True
        # A write through `.data` is not counted, and is how a frozen copy of a model is often updated.
        is_frozen = not any(each.sharded_param.requires_grad for each in group.fsdp_params)
        return is_frozen or self._versions[group] != _count_writes(group)


def _count_writes(group: Any) -> int:
    shards = [each.sharded_param for each in group.fsdp_params]
    return sum(shard._version + local_part(shard)._version for shard in shards)
