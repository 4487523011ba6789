"""Completing the gradients that FSDP does not: over copies of the weights, and over the stages that share one."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..integrations.dtensor import local_part
from ..utils.shards import as_part_of
from .sparse import average_sparse

_BUCKET_ELEMENTS = 2**24


def add_up(parameters: list[Tensor], sparse: set[Tensor], group: Any, device: torch.device, averages: bool) -> None:
    """Sum or average the gradients over the group. One that a rank lacks counts as zero."""
    buckets: dict[torch.dtype, list[list[Tensor]]] = {}
    filled: dict[torch.dtype, int] = {}
    for parameter in (each for each in parameters if each not in sparse):
        if parameter.grad is None:
            parameter.grad = as_part_of(parameter, torch.zeros_like(local_part(parameter)))
        part = local_part(parameter.grad)
        filled[part.dtype] = filled.get(part.dtype, _BUCKET_ELEMENTS) + part.numel() + 1
        if filled[part.dtype] > _BUCKET_ELEMENTS:
            filled[part.dtype] = part.numel()
            buckets.setdefault(part.dtype, []).append([])
        buckets[part.dtype][-1].append(part)
    for parts in (bucket for of_dtype in buckets.values() for bucket in of_dtype):
        flat = torch.cat([part.reshape(-1) for part in parts])
        dist.all_reduce(flat.div_(group.size()) if averages else flat, group=group)
        for part, total in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
            part.copy_(total.view(part.shape))
    average_sparse(rest := [each for each in parameters if each in sparse], group, None, device)
    for parameter in () if averages else rest:
        parameter.grad = None if parameter.grad is None else parameter.grad * group.size()
