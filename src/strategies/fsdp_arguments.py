"""Reading the arguments of `FSDPStrategy`, which may be objects of FSDP1 or of FSDP2."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..distributed.groups import new_mesh
from ..errors import MisconfigurationException
from ..utils.messages import nearest, unknown_choice

SHARDING_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")

_KEYWORDS = (
    *("ignored_modules", "ignored_states", "process_group", "device_id"),
    *("forward_prefetch", "sync_module_states", "param_init_fn"),
)
# FSDP1's switches of which FSDP2 has one position only.
_FIXED = {"use_orig_params": True, "limit_all_gathers": True, "backward_prefetch": "BACKWARD_PRE"}
KEYWORD_TYPES = {
    **dict.fromkeys([*_KEYWORDS, *_FIXED], Any),
    **dict.fromkeys(["forward_prefetch", "sync_module_states"], bool),
    "param_init_fn": Callable[..., Any] | None,
}


def read_keywords(given: dict[str, Any], named: Iterable[str]) -> dict[str, Any]:
    """Check FSDP1's keyword arguments, and return those that have a counterpart."""
    for name, value in given.items():
        if name in _FIXED and getattr(value, "name", value) != _FIXED[name]:
            raise MisconfigurationException(
                f"{name}={value!r} has no counterpart in FSDP2, which always works as with {name}={_FIXED[name]}. "
                "Remove the argument."
            )
        if name not in _FIXED and name not in _KEYWORDS:
            raise MisconfigurationException(f"FSDP has no argument {name!r}.{nearest(name, [*_KEYWORDS, *named])}")
    kept = {name: value for name, value in given.items() if name in _KEYWORDS and value is not None}
    for name in kept.keys() & {"ignored_modules", "ignored_states"}:
        kept[name] = tuple(kept[name])
        if not all(isinstance(item, nn.Module | nn.Parameter) for item in kept[name]):
            raise MisconfigurationException(f"{name} must hold submodules or parameters of the module, not classes.")
    return kept


def read_sharding_strategy(given: Any) -> str:
    """The name of a sharding strategy, from the name or from FSDP1's `ShardingStrategy`."""
    name = str(getattr(given, "name", given)).upper()
    if name not in SHARDING_STRATEGIES:
        raise unknown_choice("sharding_strategy", given, SHARDING_STRATEGIES)
    return name


def read_offload(given: Any) -> tuple[bool, bool]:
    """Whether to offload and whether to pin, from a flag, FSDP1's `CPUOffload` or FSDP2's `OffloadPolicy`."""
    if given is None or isinstance(given, bool) or hasattr(given, "offload_params"):
        return bool(getattr(given, "offload_params", given)), True
    if any(kind.__name__ == "OffloadPolicy" for kind in type(given).__mro__):
        return hasattr(given, "pin_memory"), getattr(given, "pin_memory", True)
    raise MisconfigurationException(f"cpu_offload={given!r} is not valid. Give True, False or a CPUOffload.")


def mesh_shape(sharding: str, given: Any, world_size: int, num_nodes: int) -> tuple[int, ...]:
    """`(shards,)` or `(replicas, shards)`, from a shape, a mesh, process groups or nothing."""
    if given is None:
        hybrid = (num_nodes, world_size // num_nodes)
        if sharding == "NO_SHARD":
            return (world_size, 1)
        if "HYBRID" in sharding:
            return hybrid
        return (world_size,)
    if hasattr(given, "mesh"):
        shape = tuple(given.shape)
    else:
        items = list(given) if isinstance(given, tuple | list) else [given]
        is_shape = all(isinstance(item, int) for item in items)
        if not is_shape and not all(isinstance(item, dist.ProcessGroup) for item in items):
            raise MisconfigurationException(f"{given!r} is not a DeviceMesh, its shape, or process groups.")
        shape = tuple(items) if is_shape else tuple(group.size() for group in reversed(items))
    if len(shape) != (2 if "HYBRID" in sharding else 1) or min(shape) < 1 or torch.Size(shape).numel() != world_size:
        if "HYBRID" in sharding:
            needed = "(replicas, shards), whose product is"
        else:
            needed = "one dimension, whose size is"
        raise MisconfigurationException(
            f"The mesh has the shape {shape}, but sharding_strategy={sharding!r} needs {needed} the number of ranks, "
            f"{world_size}. Only 'HYBRID_SHARD' takes two dimensions."
        )
    return (world_size, 1) if sharding == "NO_SHARD" else shape


def build_mesh(shape: tuple[int, ...], given: Any, device_type: str, timeout: timedelta | None) -> Any:
    """The mesh for `mesh_shape`'s result. Every rank has to call this."""
    from torch.distributed.device_mesh import DeviceMesh

    names = ("replicate", "shard")[-len(shape) :]
    groups = list(given)[::-1] if isinstance(given, tuple | list) else [given]
    if hasattr(given, "mesh") and given.ndim == len(shape):
        return given
    if not isinstance(groups[0], dist.ProcessGroup) or len(groups) != len(shape):
        return new_mesh(device_type, dict(zip(names, shape, strict=True)), timeout)
    if len(groups) == 1:
        return DeviceMesh.from_group(groups[0], device_type, mesh_dim_names=names)
    rows: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(rows, tuple(dist.get_process_group_ranks(groups[1])))
    return DeviceMesh.from_group(groups, device_type, torch.tensor(sorted(set(rows))), mesh_dim_names=names)
