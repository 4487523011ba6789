"""The options of `FSDPStrategy`, with FSDP1's objects translated for `fully_shard`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...distributed.groups import new_mesh
from ...errors import MisconfigurationException
from ...plugins.precision import MixedPrecision, Precision
from ...utils.messages import nearest, unknown_choice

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


@dataclass(frozen=True)
class Dtypes:
    """The dtypes of gathered parameters, reduced gradients, buffers, outputs and shards. `None` leaves one as it is."""

    parameters: torch.dtype | None = None
    reduction: torch.dtype | None = None
    buffers: torch.dtype | None = None
    outputs: torch.dtype | None = None
    casts_unit_inputs: bool = False
    casts_batch: bool = False
    exempt_classes: tuple[type, ...] = (nn.modules.batchnorm._BatchNorm,)
    shards: torch.dtype | None = None

    @classmethod
    def under(cls, precision: Precision, config: Any) -> "Dtypes":
        """Those for a precision and for a strategy's `mixed_precision`, which may be `None`."""
        dtype = getattr(precision, "dtype", None)
        is_mixed = precision.precision.endswith("-mixed")
        if config is not None:
            dtypes = cls.of(config)
        elif is_mixed and hasattr(precision, "mixed_precision_config"):
            dtypes = replace(cls.of(precision.mixed_precision_config), buffers=None)
        elif isinstance(precision, MixedPrecision):
            dtypes = cls(parameters=dtype, reduction=torch.float32)
        else:
            dtypes = cls()
        if is_mixed:  # under autocast, targets need not be rounded
            return replace(dtypes, casts_batch=False)
        if dtype == torch.float32:
            return dtypes
        return replace(dtypes, shards=dtype)

    @classmethod
    def of(cls, config: Any) -> "Dtypes":
        """Translate FSDP1's `MixedPrecision` or FSDP2's `MixedPrecisionPolicy`."""
        if not hasattr(config, "param_dtype"):
            raise MisconfigurationException(
                f"mixed_precision={config!r} is not valid. Give a MixedPrecision or a MixedPrecisionPolicy of "
                "torch.distributed.fsdp, or use the Trainer's precision flag."
            )
        if getattr(config, "keep_low_precision_grads", False):
            raise MisconfigurationException(
                "keep_low_precision_grads=True has no counterpart in FSDP2, where a gradient has its shard's dtype. "
                "Remove it, or use precision='bf16-true'."
            )
        return cls(
            config.param_dtype,
            config.reduce_dtype,
            getattr(config, "buffer_dtype", None),
            getattr(config, "output_dtype", None),
            config.cast_forward_inputs,
            getattr(config, "cast_root_forward_inputs", config.cast_forward_inputs),
            tuple(getattr(config, "_module_classes_to_ignore", cls.exempt_classes)),
        )


@dataclass(frozen=True)
class ShardingOptions:
    """How one module is sharded."""

    mesh: Any
    device: torch.device
    policy: Any
    checkpointing_policy: Any
    reshards_after_forward: bool
    offloads: bool
    pins_memory: bool
    dtypes: Dtypes
    ignored: tuple[Any, ...]
    prefetches: bool
    synchronises: bool
    initialise: Callable[[nn.Module], Any] | None


def check_same_dtypes(earlier: Dtypes, wanted: Dtypes) -> None:
    """Raise unless a module that an earlier run has left sharded computes as this run would have it."""
    if earlier != wanted:
        raise MisconfigurationException(
            "The module is still sharded from an earlier run, which computed in "
            f"{earlier.parameters or earlier.shards or torch.float32}, and this run's precision or mixed_precision is "
            "another. Use those of that run, or build the module anew and load a checkpoint."
        )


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
        return (world_size, 1) if sharding == "NO_SHARD" else hybrid if "HYBRID" in sharding else (world_size,)
    if hasattr(given, "mesh"):
        shape = tuple(given.shape)
    else:
        items = list(given) if isinstance(given, tuple | list) else [given]
        is_shape = all(isinstance(item, int) for item in items)
        if not is_shape and not all(isinstance(item, dist.ProcessGroup) for item in items):
            raise MisconfigurationException(f"{given!r} is not a DeviceMesh, its shape, or process groups.")
        shape = tuple(items) if is_shape else tuple(group.size() for group in reversed(items))
    if len(shape) != (2 if "HYBRID" in sharding else 1) or min(shape) < 1 or torch.Size(shape).numel() != world_size:
        needed = "(replicas, shards), whose product is" if "HYBRID" in sharding else "one dimension, whose size is"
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
