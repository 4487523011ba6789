"""Parameters with sparse gradients. They stay whole on every rank, and no wrapper knows them.

DDP divides a sparse gradient in place, though it may share memory with a dense one, and needs it on every rank.
FSDP and NCCL do not take one at all.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..distributed.gathering import all_gather_nested
from ..integrations.tensors import sparse_indices, sparse_values

UNANNOUNCED = (
    "A parameter got a sparse gradient, which ranks can average only for an nn.Embedding or nn.EmbeddingBag with "
    "sparse=True. Use one of those, or pass sparse=False."
)


def sparse_parameters(module: nn.Module) -> list[Tensor]:
    """The weights of embeddings with `sparse=True`."""
    layers = (each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse)
    return list(dict.fromkeys(p for layer in layers for p in layer.parameters(recurse=False)))


def average_sparse(parameters: Sequence[Tensor], group: Any, host_group: Any, device: torch.device) -> None:
    """Average the gradients over `group`, by default all ranks. Each has the layout that one process would give it."""
    if not (parameters := [parameter for parameter in parameters if parameter.requires_grad]):
        return
    size = dist.get_world_size(group)
    layouts: list[Any] = [None] * size
    own = [None if p.grad is None else p.grad.is_sparse for p in parameters]
    dist.all_gather_object(layouts, own, group=group or host_group)
    for parameter, are_sparse in zip(parameters, zip(*layouts, strict=True), strict=True):
        gradient = parameter.grad
        if False in are_sparse:  # a tied weight is also used densely
            total = torch.zeros_like(parameter) if gradient is None else gradient.to_dense() / size
            dist.all_reduce(total, group=group)
            parameter.grad = total
        elif True in are_sparse:
            rows = {}
            if gradient is not None:
                rows = {"at": sparse_indices(gradient).T, "values": sparse_values(gradient)}
            rows = all_gather_nested(rows, group, host_group, device, None, counts=True)
            at = rows["at"].flatten(0, 1).T
            values = rows["values"].flatten(0, 1) / size
            parameter.grad = torch.sparse_coo_tensor(at, values, parameter.shape, check_invariants=False).coalesce()
