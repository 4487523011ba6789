"""Making process groups and device meshes, within the rules of NCCL and the limits of the system."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import MisconfigurationException

_SPARE_FILES = 1024
_FILES_PER_RANK = 16  # a gloo group keeps a socket to each of its ranks, and a run has several groups


def device_to_bind(backend: str | None, device: torch.device) -> torch.device | None:
    """The `device_id` of the default group. Without one, NCCL from torch 2.15 on takes `cuda:LOCAL_RANK`."""
    if device.type == "cuda" and "nccl" in str(backend):
        return device
    return None


def check_bound_device(device: torch.device) -> None:
    """Raise if the default group's communicator is on another GPU than this rank is to use."""
    bound = dist.group.WORLD.bound_device_id  # type: ignore[union-attr]
    if bound is not None and bound.type == device.type == "cuda" and bound != device:
        raise MisconfigurationException(
            f"This rank is to run on {device}, but the script's process group is bound to {bound}. Give every "
            "Trainer of a script the same devices, and pass device_id to a process group that you start yourself."
        )


def raise_open_file_limit(world_size: int) -> None:
    """The usual soft limit of 1,024 is too low for a few hundred ranks."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _SPARE_FILES + _FILES_PER_RANK * world_size
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a ceiling below the hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def new_group(backend: str | None, timeout: timedelta | None, parts: Sequence[list[int]] | None = None) -> Any:
    """A group of all ranks, or of those in this rank's part. `None` is the devices' backend. All ranks call this."""
    with _unbound(backend == "gloo"):
        if parts is None:
            return dist.new_group(backend=backend, timeout=timeout)
        return dist.new_subgroups_by_enumeration(list(parts), timeout, backend)[0]


@contextmanager
def _unbound(is_for_host: bool) -> Iterator[None]:
    """Before 2.15, ranks outside a new gloo group split the bound NCCL communicator, while those inside do not."""
    world: Any = dist.group.WORLD
    bound = world.bound_device_id
    if is_for_host:
        world.bound_device_id = None
    try:
        yield
    finally:
        world.bound_device_id = bound


def new_mesh(device_type: str, sizes: Mapping[str, int], timeout: timedelta | None) -> Any:
    """A `DeviceMesh` with these dimensions, outermost first. All ranks call this."""
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():
        if timeout is not None and group is not dist.group.WORLD:  # torch gives them its own default
            with suppress(RuntimeError):  # a backend such as MPI has no timeout
                group.set_timeout(timeout)
    return mesh
