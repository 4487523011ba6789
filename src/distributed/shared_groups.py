"""The process groups that all runs of a process share, and ending them before Python does."""

import atexit
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .groups import new_group

_host_groups: dict[Any, Any] = {}
_side_groups: dict[tuple[Any, str], Any] = {}
_own_world: Callable[[], Any] | None = None  # a group that the script started is the script's to end


def host_group(timeout: timedelta | None) -> Any:
    """A gloo group of all ranks. All of them have to ask for the first time together."""
    world = dist.group.WORLD
    if world not in _host_groups:
        _host_groups.clear()
        _host_groups[world] = new_group("gloo", timeout)
    return _host_groups[world]


def side_group(purpose: str, backend: str | None, timeout: timedelta | None, parts: Any = None) -> Any:
    """The same for a further group, of all ranks or of those in this rank's part."""
    key = (dist.group.WORLD, purpose)
    if key not in _side_groups:
        _side_groups[key] = new_group(backend, timeout, parts)
    return _side_groups[key]


def own_default_group() -> None:
    """Note that the default group was started by Fulmen."""
    global _own_world
    _own_world = weakref.ref(dist.group.WORLD)


def end_at_exit(has_failed: bool) -> None:
    """After a run. Ending the groups of one that has failed could wait for other ranks."""
    atexit.unregister(_end)
    if not has_failed:
        atexit.register(_end)


def end_at_exit_unless_failed() -> None:
    """For a run that lasts as long as its process."""
    atexit.unregister(_end_unless_failed)
    atexit.register(_end_unless_failed)


def _end() -> None:
    """Join their threads while Python still runs. One that frees a tensor after that aborts the process."""
    while _host_groups:
        world, group = _host_groups.popitem()
        if world is dist.group.WORLD:
            dist.destroy_process_group(group)
    if dist.is_initialized() and _own_world and _own_world() is dist.group.WORLD:
        dist.destroy_process_group()


def _end_unless_failed() -> None:
    if not hasattr(sys, "last_value"):
        _end()
