"""Tensors of which each rank holds a part: `DTensor`s, and those that only some stages of a pipeline have."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..integrations.dtensor import is_sharded, local_part, local_region, quiet_full_tensor, with_local_shard
from ..integrations.tensors import foreach_mul_, sparse_values
from .placeholder import Placeholder

SENDABLE_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.complex64, torch.complex128),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
"""Those that both gloo and NCCL know."""


def held_by(rank: int | None, tensor: Tensor) -> Tensor:
    """Note on a tensor that only some stages of a pipeline have its values, and the first rank that does."""
    vars(tensor).update({} if rank is None else {"source_rank": rank})
    return tensor


def source_rank(value: object) -> int | None:
    """What `held_by` has noted."""
    if isinstance(value, Tensor):
        return vars(value).get("source_rank")
    return None


def is_partial(value: object) -> bool:
    """Whether `value` is a tensor that not all ranks have whole, so that they have to gather it together."""
    return is_sharded(value) or source_rank(value) is not None


def lay_out_gradients(parameters: Iterable[Any]) -> None:
    """Give each gradient its parameter's placements. On torch 2.11, that of an uneven shard may come out replicated."""
    for parameter in parameters:
        if is_sharded(parameter) and parameter.grad is not None and parameter.grad.placements != parameter.placements:
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)


def gradient_entries(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The numbers that this rank holds of each gradient, as dense tensors that share their memory."""
    entries = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.clone().coalesce()  # its values may be those of another gradient
            entries.append(sparse_values(parameter.grad))
        elif parameter.grad is not None:
            entries.append(local_part(parameter.grad))
    return entries


def as_part_of(like: Any, part: Tensor) -> Tensor:
    """A tensor that is laid out as `like`, of which this rank holds `part`."""
    if isinstance(like, Placeholder):
        return held_by(source_rank(like), Placeholder(like.shape, part.dtype, part.device, like.origin))
    if not is_sharded(like):
        return held_by(source_rank(like), part)
    return held_by(source_rank(like), with_local_shard(like, part))


def shard_like(like: Any, whole: Tensor, device: torch.device | None = None) -> Tensor:
    """Cut a copy of this rank's part out of `whole`, to be laid out as `like`. It involves no other rank."""
    if isinstance(like, Placeholder):
        return as_part_of(like, local_part(like).to(device or like.device, whole.dtype))
    if is_sharded(like):
        region = local_region(like)
    else:
        region = tuple(slice(0, size) for size in like.shape)
    part = whole.read(region) if hasattr(whole, "read") else whole.detach()[region]  # it may still be in storage
    return as_part_of(like, part.to(device or like.device, copy=True, memory_format=torch.contiguous_format))


def gather_whole(tensor: Any) -> Tensor:
    """The whole of a sharded tensor. Every rank of its mesh, and for a pipeline's every rank, has to call this."""
    if (source := source_rank(tensor)) is not None:
        device = _device_of_collectives()
        own = gather_whole(tensor.detach()) if is_sharded(tensor) else tensor.detach()
        is_source = dist.get_rank() == source
        if is_source:
            shared = own.to(device)
        else:
            shared = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        broadcast_part(shared, device, source=source)
        return shared
    full = quiet_full_tensor(tensor.detach().to(tensor.device_mesh.device_type))
    if full.untyped_storage().nbytes() > full.nbytes:
        return full.clone()  # without the padding of uneven shards
    return full


def _device_of_collectives() -> torch.device:
    """Where the default group takes tensors. NCCL has several names, and may stand beside gloo."""
    backends = dist.get_backend_config()
    return torch.device("cpu" if "cpu:" in backends and "nccl" not in backends else "cuda")


def count_parts(tensor: Any) -> int:
    """Into how many different parts a tensor is cut."""
    parts = 1
    for dimension, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):
        parts *= 1 if placement.is_replicate() else tensor.device_mesh.size(dimension)
    return parts


def broadcast_part(tensor: Tensor, device: torch.device, group: Any = None, source: int = 0) -> None:
    """Overwrite what this rank holds of a tensor with what a rank of `group` holds, by default the first."""
    part = local_part(tensor).data
    received = part.to(device).contiguous()
    is_sendable = received.dtype in SENDABLE_DTYPES
    dist.broadcast(received if is_sendable else received.view(-1).view(torch.uint8), group=group, group_src=source)
    part.copy_(received)


def scale_to_norm(parameters: Iterable[Tensor], max_norm: float, norm: Tensor) -> None:
    """Scale gradients whose joint norm is `norm` down, so that it is at most `max_norm`."""
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    parts = gradient_entries(parameters)
    for device in {part.device for part in parts}:
        foreach_mul_([part for part in parts if part.device == device], factor.to(device))
