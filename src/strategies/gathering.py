"""`all_gather` for nested tensors whose lengths may differ between ranks."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import MisconfigurationException
from ..utils.nesting import items_of, rebuilt, tensors_by_place

_Place = tuple[Any, ...]
_Layout = tuple[tuple[int, ...], torch.dtype]


def all_gather_nested(
    data: Any, group: Any, host_group: Any, device: torch.device, sync_grads: bool, counts: bool
) -> Any:
    """Gather every tensor in a nesting of dicts, lists and tuples.

    Equal shapes are stacked to `(ranks, *shape)`. Where the first dimension differs, the rows are joined to
    `(1, rows, ...)`, so that flattening the first two dimensions gives each row once in both cases. A rank whose
    list is shorter, or whose `counts` is false, adds nothing.
    """
    tensors = dict(tensors_by_place(data))
    own = {place: (tuple(tensor.shape), tensor.dtype) for place, tensor in tensors.items()}
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(
        everyone, (own, counts, _map(data, lambda place, _: torch.empty(0), ())), group=group or host_group
    )
    gathered = {}
    for place in dict.fromkeys(place for layouts, _, _ in everyone for place in layouts):
        layouts = [layouts.get(place) if rank_counts else None for layouts, rank_counts, _ in everyone]
        if any(layouts):
            gathered[place] = _gather(tensors.get(place), layouts, group, device, sync_grads)
    fullest, _, skeleton = max(everyone, key=lambda entry: len(entry[0]))
    return _map(data if len(own) == len(fullest) else skeleton, lambda place, tensor: gathered.get(place, tensor), ())


def _map(data: Any, function: Any, place: _Place) -> Any:
    if isinstance(data, Tensor):
        return function(place, data)
    items = {key: _map(item, function, (*place, key)) for key, item in (items_of(data) or {}).items()}
    return items if isinstance(data, Mapping) else rebuilt(data, items) if items else data


def _gather(
    tensor: Tensor | None, layouts: list[_Layout | None], group: Any, device: torch.device, sync_grads: bool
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
    flat = torch.empty(0) if tensor is None else tensor.reshape(-1)[: sizes[dist.get_rank(group)]]
    flat = flat.to(device, dtype) if sync_grads else flat.detach().to(device, dtype)
    padded = torch.cat([flat, flat.new_zeros(max(*sizes, 1) - len(flat))])
    rows = _AllGather.apply(padded, group)  # type: ignore[no-untyped-call]
    joined = torch.cat([row[:size] for row, size in zip(rows, sizes, strict=True)])
    if all(layout[0] == shape for layout in present):
        return joined.reshape(len(present), *shape)
    return joined.reshape(1, -1, *shape[1:])


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, flat: Tensor, group: Any) -> Tensor:
        context.group = group
        rows = flat.new_empty(dist.get_world_size(group), len(flat))
        dist.all_gather(list(rows), flat, group=group)
        return rows

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=context.group)
        return total[dist.get_rank(context.group)], None
