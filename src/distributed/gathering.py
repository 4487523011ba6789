"""`all_gather` for nested tensors whose lengths may differ between ranks."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import MisconfigurationException
from ..integrations.autograd import node_number, set_node_number
from ..utils.nesting import items_of, rebuilt, tensors_by_place

_Place = tuple[Any, ...]
_Layout = tuple[tuple[int, ...], torch.dtype]


class SyncedGathers:
    """The gathers with `sync_grads` that no backward pass has reached. If it does on one rank, it must on all.

    Attributes:
        group: Where their gradients are summed. It is not the wrappers', as a rank's loss may reach only some.
    """

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.waiting: list[tuple[Tensor, Any]] = []

    def missed_by(self, loss: Tensor | None) -> Tensor | None:
        """A zero that leads to those which only other ranks' losses reach. Every rank has to call this."""
        own = reached_nodes(loss, {rows.grad_fn for rows, _ in self.waiting})
        waiting = self.waiting
        self.waiting = []
        missed = []
        for rows, host_group in waiting:
            everyone = [False] * dist.get_world_size(host_group)
            dist.all_gather_object(everyone, rows.grad_fn in own, group=host_group)
            if not any(everyone):
                self.waiting.append((rows, host_group))
            elif rows.grad_fn not in own:
                missed.append(rows[:0].sum().real.float())
        return torch.stack(missed).sum() if missed else None


def with_gathers_first(loss: Tensor, gathers: list[Tensor]) -> Tensor:
    """The loss, such that no parameter gets its gradient before the backward pass has been through these gathers.

    DDP sends a bucket once its gradients are there. If that came before a gather's all-reduce on one rank and after it
    on another, NCCL could deadlock. Autograd runs the newest ready node first, so an old one holds them back.
    """
    oldest = min(node_number(rows.grad_fn) for rows in gathers)
    queue: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(queue)
    early = []
    for node in queue:
        for following, _ in node.next_functions:
            if following is None or following in seen:
                continue
            seen.add(following)
            if hasattr(following, "variable"):
                early.append(following.variable)
            elif node_number(following) > oldest:
                queue.append(following)
    if not early:
        return loss
    zero = _Holding.apply(loss.detach(), *early)  # type: ignore[no-untyped-call]
    set_node_number(zero.grad_fn, max(oldest - 1, 0))
    held: Tensor = loss + zero
    return held


class _Holding(torch.autograd.Function):
    """A zero that depends on tensors, and adds nothing to their gradients."""

    @staticmethod
    def forward(context: Any, like: Tensor, *tensors: Tensor) -> Tensor:
        context.count = len(tensors)
        return torch.zeros_like(like)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * int(context.count + 1)


def reached_nodes(loss: Tensor | None, nodes: set[Any]) -> set[Any]:
    """Those of the nodes that a backward pass from `loss` would run."""
    queue: list[Any] = [] if loss is None or loss.grad_fn is None else [loss.grad_fn]
    seen = set(queue)
    left = set(nodes)
    for node in queue:
        left.discard(node)
        if not left:
            break
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                queue.append(following)
    return nodes - left


def all_gather_nested(
    data: Any, group: Any, host_group: Any, device: torch.device, synced: SyncedGathers | None, counts: bool
) -> Any:
    """Gather every tensor in a nesting of dicts, lists and tuples.

    Equal shapes are stacked to `(ranks, *shape)`. Where the first dimension differs, the rows are joined to
    `(1, rows, ...)`, so that flattening the first two dimensions gives each row once in both cases. A rank whose
    list is shorter, or whose `counts` is false, adds nothing. Gradients flow back only with `synced`.
    """
    tensors = dict(tensors_by_place(data))
    own = {place: (tuple(tensor.shape), tensor.dtype) for place, tensor in tensors.items()}
    everyone: list[Any] = [None] * dist.get_world_size(group)
    tracked = {place for place, tensor in tensors.items() if synced and tensor.requires_grad}
    skeleton = _map(data, lambda place, _: torch.empty(0), ())
    dist.all_gather_object(everyone, (own, counts, tracked, skeleton), group=group or host_group)
    gathered = {}
    for place in dict.fromkeys(place for layouts, *_ in everyone for place in layouts):
        layouts = [layouts.get(place) if rank_counts else None for layouts, rank_counts, *_ in everyone]
        if any(layouts):
            is_tracked = torch.is_grad_enabled() and any(place in places for _, _, places, _ in everyone)
            tracker = synced if is_tracked else None
            gathered[place] = _gather(tensors.get(place), layouts, group, host_group, device, tracker)
    fullest, *_, skeleton = max(everyone, key=lambda entry: len(entry[0]))
    return _map(data if len(own) == len(fullest) else skeleton, lambda place, tensor: gathered.get(place, tensor), ())


def _map(data: Any, function: Any, place: _Place) -> Any:
    if isinstance(data, Tensor):
        return function(place, data)
    items = {key: _map(item, function, (*place, key)) for key, item in (items_of(data) or {}).items()}
    if isinstance(data, Mapping):
        return items
    if items:
        return rebuilt(data, items)
    return data


def _gather(
    tensor: Tensor | None,
    layouts: list[_Layout | None],
    group: Any,
    host_group: Any,
    device: torch.device,
    synced: SyncedGathers | None,
) -> Tensor:
    present = [layout for layout in layouts if layout is not None]
    filled = [layout for layout in present if math.prod(layout[0])] or present
    if len({(shape[1:], len(shape), dtype) for shape, dtype in filled}) > 1:
        raise MisconfigurationException(
            f"all_gather got tensors of these shapes and dtypes from the ranks: {present}. "
            "They may differ in their first dimension only; pad or cast them."
        )
    shape, dtype = filled[0]
    sizes = [math.prod(layout[0]) if layout else 0 for layout in layouts]
    if tensor is None:
        flat = torch.empty(0)
    else:
        flat = tensor.reshape(-1)[: sizes[dist.get_rank(group)]]
    flat = flat.to(device, dtype) if synced else flat.detach().to(device, dtype)
    padded = torch.cat([flat, flat.new_zeros(max(*sizes, 1) - len(flat))])
    if synced:
        padded.requires_grad_()  # also where this rank's part needs no gradient, as the others wait for its sum
    rows = _AllGather.apply(padded, group, group or (synced and synced.group))  # type: ignore[no-untyped-call]
    if synced:
        synced.waiting.append((rows, group or host_group))
    joined = torch.cat([row[:size] for row, size in zip(rows, sizes, strict=True)])
    if all(layout[0] == shape for layout in present):
        return joined.reshape(len(present), *shape)
    return joined.reshape(1, -1, *shape[1:])


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, flat: Tensor, group: Any, backward_group: Any) -> Tensor:
        context.group = backward_group
        rows = flat.new_empty(dist.get_world_size(group), len(flat))
        dist.all_gather(list(rows), flat, group=group)
        return rows

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        total = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=context.group)
        return total[dist.get_rank(context.group)], None, None
