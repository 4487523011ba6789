"""The base class of launchers, and what the ones that start processes share."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch.distributed as dist

from ...errors import MisconfigurationException
from ...integrations import windows
from ...plugins.environments import ClusterEnvironment, LightningEnvironment

T = TypeVar("T")

GRACE_SECONDS = 3.0
"""How long the other ranks get to end by themselves after one has failed."""


class Launcher:
    """Runs a function in every process of a run. This base class runs it in the calling process alone."""

    returns_from_other_process = False
    """Whether the function works on copies of its arguments, so that only its result reaches the caller."""

    watches_ranks = False
    """Whether a process of Fulmen's has started this node's ranks, and so sees when one of them dies."""

    spawned_by: ClassVar[str | None] = None
    """The start method with which this process last spawned ranks."""

    def launch(self, function: Callable[..., T], *args: Any) -> T:
        """Return what `function(*args)` returns in this node's first rank."""
        return function(*args)


def mixed_launchers() -> MisconfigurationException:
    """The error for Trainers that were built to start their ranks in different ways."""
    return MisconfigurationException(
        "This script has Trainers that spawn their ranks and Trainers that run the script again for theirs. Use one "
        "kind, such as 'ddp_spawn' with 'fsdp_spawn', or build each Trainer only after the one before has run."
    )


def host_meeting_point(environment: ClusterEnvironment, processes: int) -> tuple[dict[str, str], Any]:
    """The variables with which this node's ranks find each other, and a store to keep alive while they run."""
    address = environment.main_address
    port = environment.main_port
    store = None
    world_size = environment.world_size()
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if world_size > processes and missing and (port == 0 or type(environment) is LightningEnvironment):
        raise MisconfigurationException(
            f"num_nodes={world_size // processes}, but the nodes cannot find each other without "
            f"{' and '.join(missing)}. Set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node, or start the script "
            "with torchrun or srun."
        )
    address = address if port else "127.0.0.1"
    variables = {"MASTER_ADDR": address, "WORLD_SIZE": str(world_size), "NODE_RANK": str(environment.node_rank())}
    if port == 0:  # holding the port from the start leaves no moment in which another job can take it
        store = dist.TCPStore(  # type: ignore[attr-defined]
            address, 0, is_master=True, wait_for_workers=False, use_libuv=sys.platform != "win32"
        )
        port = store.port
        variables["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # so that rank zero does not host a second one
    return {**variables, "MASTER_PORT": str(port)}, store


def exit_with_parent(is_parent_alive: Callable[[], bool]) -> None:
    """End this process as soon as its parent is gone, even from inside a collective."""

    def watch() -> None:
        while is_parent_alive():
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="fulmen-parent-watch", daemon=True).start()


def is_alive(parent: int) -> bool:
    """Whether the process that started this one still runs."""
    if sys.platform == "win32":  # where `getppid` never changes, and in a virtual environment is a go-between's
        return windows.is_process_running(parent)
    return os.getppid() == parent


def describe_failure(rank: int, exit_code: int | None, traceback: str) -> str:
    """What happened to a rank, for the message of a `RankError`."""
    if traceback:
        return f"Rank {rank} raised an exception:\n\n{traceback}"
    if exit_code is not None and exit_code < 0:
        hint = " The system may have run out of memory." if -exit_code == signal.SIGKILL else ""
        return f"Rank {rank} was killed by {signal.Signals(-exit_code).name}.{hint}"
    return f"Rank {rank} exited with code {exit_code} before the run was over. Its output is above."


def flush_output() -> None:
    """Write out what is buffered, before an exit that skips Python's own clean-up."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
