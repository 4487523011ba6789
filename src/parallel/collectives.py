"""Collectives inside a forward pass, each with the one that its backward pass needs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ..utils.placeholder import Placeholder
from ..utils.shadowed import row_by_row

Sizes = Sequence[int]
"""The length of each rank's part."""

Split = tuple[int, Sizes]
"""A dimension, and how it is divided between the ranks."""

Ranges = list[range]
"""Some features, in rising order."""

_Collective = Callable[[Tensor], Tensor]


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, forward: _Collective, backward: _Collective) -> Tensor:
        context.backward_function = backward
        return forward(tensor)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.backward_function(gradients[0]), None, None


def _paired(tensor: Tensor, forward: _Collective, backward: _Collective) -> Tensor:
    result: Tensor = _Paired.apply(tensor, forward, backward)  # type: ignore[no-untyped-call]
    return result


def sum_parts(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """The sum of the ranks' tensors, for code that all ranks then run alike."""
    return _paired(tensor, forward=partial(row_by_row, partial(_all_reduce, group=group)), backward=_identity)


def sum_gradient(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """A tensor that all ranks have, for code of which each runs a part."""
    if not tensor.requires_grad:
        return tensor
    return _paired(tensor, forward=_identity, backward=partial(_all_reduce, group=group))


def gather(shard: Tensor, dimension: int, sizes: Sizes, group: ProcessGroup, sums_gradients: bool = False) -> Tensor:
    """The ranks' shards, joined. Without `sums_gradients`, all ranks must get the same gradient for the result."""

    def backward(gradient: Tensor) -> Tensor:
        if sums_gradients:
            gradient = _all_reduce(gradient, group)
        return local_shard(gradient, dimension, sizes, group)

    forward: _Collective = partial(_all_gather, dimension=dimension, sizes=sizes, group=group)
    if dimension == -1:
        forward = partial(row_by_row, forward)
    return _paired(shard, forward, backward)


def scatter(full: Tensor, dimension: int, sizes: Sizes, group: ProcessGroup) -> Tensor:
    """The inverse of `gather`."""
    return _paired(
        full,
        forward=partial(local_shard, dimension=dimension, sizes=sizes, group=group),
        backward=partial(_all_gather, dimension=dimension, sizes=sizes, group=group),
    )


def exchange(tensor: Tensor, cut: Split, join: Split, group: ProcessGroup) -> Tensor:
    """An all-to-all: the tensor is split as `join` says before, and as `cut` says afterwards."""
    return _paired(
        tensor,
        forward=partial(_all_to_all, cut=cut, join=join, group=group),
        backward=partial(_all_to_all, cut=join, join=cut, group=group),
    )


def exchange_rows(rows: Tensor, send_counts: list[int], receive_counts: list[int], group: ProcessGroup) -> Tensor:
    """An all-to-all in which each rank sends any number of rows to each other."""
    return _paired(
        rows,
        forward=partial(all_to_all_rows, send_counts=send_counts, receive_counts=receive_counts, group=group),
        backward=partial(all_to_all_rows, send_counts=receive_counts, receive_counts=send_counts, group=group),
    )


def redistribute(tensor: Tensor, held: list[Ranges], wanted: list[Ranges], group: ProcessGroup) -> Tensor:
    """Trade features, the last dimension. Each rank holds one run of them, and several may want the same."""
    (own,) = held[group.rank()]
    outgoing = [[_overlap(own, each) for each in ranges] for ranges in wanted]
    incoming = [[_overlap(other, each) for each in wanted[group.rank()]] for (other,) in held]
    parts = [tensor[..., each.start - own.start : each.stop - own.start] for ranges in outgoing for each in ranges]
    send_counts = [sum(map(len, ranges)) for ranges in outgoing]
    receive_counts = [sum(map(len, ranges)) for ranges in incoming]
    received = exchange_rows(torch.cat(parts, -1).movedim(-1, 0), send_counts, receive_counts, group)
    return received.movedim(0, -1).contiguous()


def _overlap(run: range, other: range) -> range:
    """It lies inside `run`, even if it is empty."""
    start = min(max(run.start, other.start), run.stop)
    return range(start, max(start, min(run.stop, other.stop)))


def scale_gradient(tensor: Tensor, factor: Callable[[], float]) -> Tensor:
    """The tensor, whose gradient is multiplied. With a factor of zero it is zero, even where it was NaN."""

    def backward(gradient: Tensor) -> Tensor:
        number = factor()
        return gradient * number if number else torch.zeros_like(gradient)

    if not tensor.requires_grad:
        return tensor
    return _paired(tensor, forward=_identity, backward=backward)


def local_shard(full: Tensor, dimension: int, sizes: Sizes, group: ProcessGroup) -> Tensor:
    """This rank's part, as a view."""
    rank = group.rank()
    return full.narrow(dimension, sum(sizes[:rank]), sizes[rank])


def shard(full: Tensor, dimension: int, mesh: Any) -> Tensor:
    """A `DTensor` with a copy of this rank's part. Each dimension of the mesh cuts that of the one before it."""
    from torch.distributed.tensor import DTensor, Shard

    part = full.detach()
    for group in mesh.get_all_groups():
        part = local_shard(part, dimension, shard_sizes(part.size(dimension), group.size()), group)
    part = part.clone(memory_format=torch.contiguous_format)
    strides = torch.empty(full.shape, device="meta").stride()
    return DTensor.from_local(part, mesh, [Shard(dimension)] * mesh.ndim, shape=full.shape, stride=strides)


def shard_sizes(length: int, count: int) -> list[int]:
    """The lengths of the parts into which torch's `Shard` cuts."""
    longest = math.ceil(length / count)
    return [max(0, min(longest, length - index * longest)) for index in range(count)]


def balanced_sizes(length: int, count: int) -> list[int]:
    """Lengths that differ by one at most."""
    return [length // count + (index < length % count) for index in range(count)]


def _identity(tensor: Tensor) -> Tensor:
    return tensor


# A stage of a pipeline may run a layer on a placeholder. All ranks of that stage then do, so none sends anything.


def _all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    if not isinstance(tensor, Placeholder):
        dist.all_reduce(total, group=group)
    return total


def _all_gather(shard: Tensor, dimension: int, sizes: Sizes, group: ProcessGroup) -> Tensor:
    if isinstance(shard, Placeholder):
        return Placeholder(_resized(shard.shape, dimension, sum(sizes)), shard.dtype, shard.device, shard.origin)
    # The collective takes only equal shapes, so each shard is padded to the longest.
    rows = shard.new_empty(len(sizes), *_resized(shard.shape, dimension, max(sizes)))
    padded = torch.empty_like(rows[0])
    padded.narrow(dimension, 0, shard.size(dimension)).copy_(shard)
    dist.all_gather(list(rows), padded, group=group)
    return torch.cat([row.narrow(dimension, 0, size) for row, size in zip(rows, sizes, strict=True)], dimension)


def _all_to_all(tensor: Tensor, cut: Split, join: Split, group: ProcessGroup) -> Tensor:
    cut_dimension, cut_sizes = cut
    join_dimension, join_sizes = join

    outgoing = tensor.split(list(cut_sizes), cut_dimension)
    send_counts = [chunk.numel() for chunk in outgoing]
    sent = tensor.new_empty(sum(send_counts))
    for place, chunk in zip(sent.split(send_counts), outgoing, strict=True):
        place.view(chunk.shape).copy_(chunk)

    shapes = [_resized(outgoing[group.rank()].shape, join_dimension, size) for size in join_sizes]
    receive_counts = [math.prod(shape) for shape in shapes]
    received = tensor.new_empty(sum(receive_counts))
    dist.all_to_all_single(received, sent, receive_counts, send_counts, group=group)

    incoming = [flat.view(shape) for flat, shape in zip(received.split(receive_counts), shapes, strict=True)]
    return torch.cat(incoming, join_dimension)


def all_to_all_rows(rows: Tensor, send_counts: list[int], receive_counts: list[int], group: ProcessGroup) -> Tensor:
    """As `exchange_rows`, without a gradient."""
    received = rows.new_empty(sum(receive_counts), *rows.shape[1:])
    dist.all_to_all_single(received, rows.contiguous(), receive_counts, send_counts, group=group)
    return received


def _resized(shape: Sequence[int], dimension: int, size: int) -> list[int]:
    resized = list(shape)
    resized[dimension] = size
    return resized
