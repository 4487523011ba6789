"""Counting the bytes that a rank sends, as collectives on a ring would."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..distributed.topology import Topology
from .results import Traffic

NAMESPACES = ("c10d", "_c10d_functional")

Sent = Counter[tuple[int, ...]]
"""Bytes by the global ranks of the group that they go to. For `send`, those are the sender and the receiver."""


def named_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """All arguments of one of torch's operations, in their order."""
    given = {each.name: each.default_value for each in func._schema.arguments}
    return given | dict(zip(given, args, strict=False)) | dict(kwargs)


def group_of(given: Mapping[str, Any]) -> Any:
    """The process group among an operation's arguments, or `None`."""
    group = given.get("process_group", given.get("group_name"))
    if isinstance(group, str):
        return dist.distributed_c10d._resolve_process_group(group)  # type: ignore[attr-defined,arg-type]
    if group is None or isinstance(group, dist.ProcessGroup):
        return group
    return dist.ProcessGroup.unbox(group)


def sent_by(func: Any, args: Any, kwargs: Any) -> Sent:
    """What this rank sends in one operation of `NAMESPACES`."""
    given = named_arguments(func, args, kwargs)
    name = func.overloadpacket.__name__.replace("_", "")
    if (group := group_of(given)) is None or group.size() == 1 or "recv" in name or "barrier" in name:
        return Counter()
    ranks = dist.get_process_group_ranks(group)
    own = group.rank()
    inputs = next((value for key, value in given.items() if "input" in key or key.startswith("tensor")), ())
    size = sum(map(_bytes, tree_leaves(inputs)))
    if name == "send":
        return Counter({tuple(sorted((ranks[own], ranks[given["dst"]]))): size})
    if "allreduce" in name:
        share = 2 * (len(ranks) - 1) / len(ranks)
    elif "allgather" in name:
        share = len(ranks) - 1
    elif splits := given.get("input_split_sizes"):
        share = 1 - splits[own] / max(sum(splits), 1)
    elif "scatter" in name or "alltoall" in name:
        share = 1 - 1 / len(ranks)
    else:  # a broadcast is passed on once, and so is a part of a gather
        share = 1
    return Counter({tuple(ranks): round(size * share)})


def _bytes(value: Any) -> int:
    if not isinstance(value, Tensor):
        return 0
    if value.is_sparse:
        return value._values().nbytes + value._indices().nbytes
    return value.nbytes


def described(sent: Sent, sizes: Mapping[str, int], ranks_per_node: int) -> tuple[Traffic, ...]:
    """Each group with its place in the topology of these `sizes`, the busiest first."""

    def traffic(ranks: tuple[int, ...], count: int) -> Traffic:
        dimensions = [name for name in sizes if len({Topology(rank, sizes).index(name) for rank in ranks}) > 1]
        return Traffic(ranks, tuple(dimensions), len({rank // ranks_per_node for rank in ranks}) > 1, count)

    return tuple(traffic(ranks, count) for ranks, count in sent.most_common() if count)
