"""Collectives inside a forward pass, each with the one that its backward pass needs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Sizes = Sequence[int]


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, forward: Callable[[Tensor], Tensor], backward: Any) -> Tensor:
        context.backward_function = backward
        return forward(tensor)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.backward_function(gradients[0]), None, None


_paired: Callable[..., Tensor] = _Paired.apply


def sum_parts(tensor: Tensor, group: Any) -> Tensor:
    """The sum of the ranks' tensors, for code that all ranks then run alike."""
    return _paired(tensor, partial(_all_reduce, group=group), _same)


def sum_gradient(tensor: Tensor, group: Any) -> Tensor:
    """A tensor that all ranks have, for code of which each runs a part."""
    return _paired(tensor, _same, partial(_all_reduce, group=group)) if tensor.requires_grad else tensor


def gather(part: Tensor, dimension: int, sizes: Sizes, group: Any, sums_gradients: bool = False) -> Tensor:
    """The ranks' parts, joined. Without `sums_gradients`, all ranks must get the same gradient for the result."""

    def backward(gradient: Tensor) -> Tensor:
        return own_part(_all_reduce(gradient, group) if sums_gradients else gradient, dimension, sizes, group)

    return _paired(part, partial(_all_gather, dimension=dimension, sizes=sizes, group=group), backward)


def scatter(whole: Tensor, dimension: int, sizes: Sizes, group: Any) -> Tensor:
    """The inverse of `gather`."""
    how = {"dimension": dimension, "sizes": sizes, "group": group}
    return _paired(whole, partial(own_part, **how), partial(_all_gather, **how))


def exchange(tensor: Tensor, cut: tuple[int, Sizes], join: tuple[int, Sizes], group: Any) -> Tensor:
    """Trade being split along one dimension, `join`, for being split along another. Each comes with its sizes."""
    return _paired(tensor, partial(_all_to_all, cut, join, group), partial(_all_to_all, join, cut, group))


def own_part(whole: Tensor, dimension: int, sizes: Sizes, group: Any) -> Tensor:
    """This rank's part, as a view."""
    rank = group.rank()
    return whole.narrow(dimension, sum(sizes[:rank]), sizes[rank])


def shard_sizes(length: int, count: int) -> list[int]:
    """The lengths of the parts into which torch's `Shard` cuts."""
    full = math.ceil(length / count)
    return [max(0, min(full, length - index * full)) for index in range(count)]


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _all_reduce(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _all_gather(part: Tensor, dimension: int, sizes: Sizes, group: Any) -> Tensor:
    rows = part.new_empty(len(sizes), *_resized(part.shape, dimension, max(sizes)))
    padded = torch.empty_like(rows[0])
    padded.narrow(dimension, 0, part.size(dimension)).copy_(part)
    dist.all_gather(list(rows), padded, group=group)
    return torch.cat([row.narrow(dimension, 0, size) for row, size in zip(rows, sizes, strict=True)], dimension)


def _all_to_all(cut: tuple[int, Sizes], join: tuple[int, Sizes], group: Any, tensor: Tensor) -> Tensor:
    pieces = tensor.split(list(cut[1]), cut[0])
    shapes = [_resized(pieces[group.rank()].shape, join[0], size) for size in join[1]]
    incoming, outgoing = [math.prod(shape) for shape in shapes], [piece.numel() for piece in pieces]
    sent, received = tensor.new_empty(sum(outgoing)), tensor.new_empty(sum(incoming))
    for place, piece in zip(sent.split(outgoing), pieces, strict=True):
        place.view(piece.shape).copy_(piece)
    dist.all_to_all_single(received, sent, incoming, outgoing, group=group)
    arrived = received.split(incoming)
    return torch.cat([flat.view(shape) for flat, shape in zip(arrived, shapes, strict=True)], join[0])


def _resized(shape: Sizes, dimension: int, size: int) -> list[int]:
    resized = list(shape)
    resized[dimension] = size
    return resized
