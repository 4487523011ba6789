"""Completing the gradients that FSDP does not: over copies of the weights, and over the stages that share one."""

from collections.abc import Container, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ..integrations.dtensor import local_part
from ..utils.shards import as_part_of
from .sparse import average_sparse

_BUCKET_ELEMENTS = 2**24


def add_up(
    parameters: list[Tensor], sparse: Container[Tensor], group: ProcessGroup, device: torch.device, averages: bool
) -> None:
    """Sum or average the gradients over the group. One that a rank lacks counts as zero."""
    dense = [each for each in parameters if each not in sparse]
    for parameter in dense:
        if parameter.grad is None:
            parameter.grad = as_part_of(parameter, torch.zeros_like(local_part(parameter)))
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
    for bucket in _buckets([local_part(each.grad) for each in dense]):
        flat = torch.cat([gradient.reshape(-1) for gradient in bucket]).to(device)
        if averages:
            flat /= group.size()
        dist.all_reduce(flat, group=group)
        for gradient, total in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
            gradient.copy_(total.view(gradient.shape))

    rest = [each for each in parameters if each in sparse]
    average_sparse(rest, group, None, device)
    if not averages:
        for parameter in rest:
            if parameter.grad is not None:
                parameter.grad = parameter.grad * group.size()


def _buckets(gradients: list[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of gradients of one dtype that are sent together."""
    for dtype in dict.fromkeys(each.dtype for each in gradients):
        bucket: list[Tensor] = []
        size = 0
        for gradient in (each for each in gradients if each.dtype == dtype):
            if bucket and size + gradient.numel() > _BUCKET_ELEMENTS:
                yield bucket
                bucket = []
                size = 0
            bucket.append(gradient)
            size += gradient.numel()
        yield bucket
