"""Starting ranks with `multiprocessing`, while the calling process waits for them."""

import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

from ...distributed import shipping
from ...errors import MisconfigurationException, Preempted, RankError, is_lost_connection
from ...integrations.compiler import DYNAMO
from ...plugins.environments import ClusterEnvironment
from ...utils.random_state import RandomState
from .launcher import (
    GRACE_SECONDS,
    Launcher,
    describe_failure,
    exit_with_parent,
    host_meeting_point,
    mixed_launchers,
)

T = TypeVar("T")


class SpawnLauncher(Launcher):
    """Runs the function in new processes, on copies of its arguments.

    Args:
        start_method: `"spawn"`, `"fork"` or `"forkserver"`.
        processes: How many ranks to start on this node.
        environment: Where the ranks meet.
        devices: Each rank's device, where its copies of CUDA tensors go.
    """

    returns_from_other_process = True
    watches_ranks = True

    def __init__(
        self, start_method: str, processes: int, environment: ClusterEnvironment, devices: Sequence[torch.device] = ()
    ) -> None:
        self.start_method = start_method
        self.processes = processes
        self.environment = environment
        self.gpus = [device for device in devices if device.type == "cuda"]

    def launch(self, function: Callable[..., T], *args: Any) -> T:
        if self.environment.creates_processes_externally:
            raise mixed_launchers()
        Launcher.spawned_by = self.start_method
        context: Any = multiprocessing.get_context(self.start_method)
        job = (function, args, _ProcessSettings())
        shared: list[Any] = []
        packed = None if self.start_method == "fork" else self._pack(job, shared)
        if packed is None and torch.cuda.is_initialized():
            raise MisconfigurationException(
                "This process has used CUDA already, so forked ranks cannot. Make no CUDA call before the Trainer "
                "runs (in a notebook, restart the kernel), or use strategy='ddp' or 'ddp_spawn' from a script."
            )
        if packed is None:
            importlib.import_module(DYNAMO)  # optimizers need it; else each rank of each call imports it anew
        variables, _store = host_meeting_point(self.environment, self.processes)
        first_rank = self.environment.node_rank() * self.processes
        ranks: list[_Rank] = []
        try:
            for local_rank in range(self.processes):
                own = {"LOCAL_RANK": str(local_rank), "RANK": str(first_rank + local_rank)}
                ours, theirs = context.Pipe()
                gpu = self.gpus[local_rank] if self.gpus else None
                arguments = (theirs, {**os.environ, **variables, **own}, None if packed else job, shared, gpu)
                process = context.Process(target=_run_rank, args=arguments)
                process.start()
                theirs.close()
                ranks.append(_Rank(first_rank + local_rank, process, ours))
            with _passing_signals_to(ranks) as received:
                for rank in ranks:
                    # Sent apart from the start, which would block for ever on a child that dies while importing.
                    with suppress(OSError):
                        rank.connection.send_bytes(packed or b"")
                result: T = _result_of(ranks, received)
                return result
        finally:
            for rank in ranks:
                rank.process.kill()
                rank.process.join()
                rank.connection.close()

    def _pack(self, job: Any, shared: list[Any]) -> bytes:
        try:
            return shipping.pack(job, shared)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise MisconfigurationException(
                f"The start method {self.start_method!r} copies the module, data and callbacks to new processes, but "
                f"one of them cannot be pickled: {error}. Define classes and functions at the top level of a file, "
                "or use strategy='ddp' or 'ddp_fork', which copy nothing."
            ) from error


class _ProcessSettings:
    """What a program sets process-wide before training, which a new process would otherwise lack."""

    def __init__(self) -> None:
        self.random_state = RandomState()
        self.seed = torch.initial_seed()
        self.dtype = torch.get_default_dtype()
        self.deterministic = torch.are_deterministic_algorithms_enabled()
        self.warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        self.cudnn = (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic)
        self.matmul_precision = None
        with suppress(RuntimeError):  # torch refuses to tell once its per-backend settings have been used
            self.matmul_precision = torch.get_float32_matmul_precision()

    def apply(self) -> None:
        torch.manual_seed(self.seed)  # for the devices' generators
        self.random_state.restore()
        torch.set_default_dtype(self.dtype)
        if self.deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(self.deterministic, warn_only=self.warn_only)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = self.cudnn
        if self.matmul_precision is not None:
            torch.set_float32_matmul_precision(self.matmul_precision)


@dataclass
class _Failure:
    traceback: str
    time: float
    is_consequence: bool
    is_misconfiguration: bool


@dataclass
class _Rank:
    index: int
    process: Any
    connection: Connection
    has_reported: bool = False
    report: Any = None


def _run_rank(
    connection: Connection, variables: dict[str, str], job: Any, shared: list[Any], gpu: torch.device | None
) -> None:
    """The whole life of a spawned process."""
    os.environ.clear()
    os.environ.update(variables)
    parent = multiprocessing.parent_process()
    first_parent_id = os.getppid()
    exit_with_parent(lambda: parent is not None and parent.is_alive() and os.getppid() == first_parent_id)
    if job is not None:
        gc.freeze()  # collecting would touch, and so copy, all of the parent's memory
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and waiting for them would hang
        os.environ["OMP_NUM_THREADS"] = "1"
    try:
        # A forked rank waits for this too. Else it would keep the parent's store busy during the later forks, whose
        # copies of that thread's locks would stay held for ever.
        packed = connection.recv_bytes()
        function, args, settings = job or shipping.unpack(packed, shared, gpu)
        settings.apply()
        result = function(*args)
        connection.send_bytes(shipping.pack(result if variables["LOCAL_RANK"] == "0" else None))
    except BaseException as error:
        is_misconfiguration = isinstance(error, MisconfigurationException)
        failure = _Failure(traceback.format_exc(), time.time(), is_lost_connection(error), is_misconfiguration)
        connection.send_bytes(shipping.pack(failure))
    else:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def _result_of(ranks: list[_Rank], signals_received: list[int]) -> Any:
    """Wait for the ranks. Returns the first one's result, or raises for the one that failed first."""
    running = list(ranks)
    failed = []
    deadline = None
    while running and (deadline is None or time.monotonic() < deadline):
        ready = wait([rank.connection for rank in running], timeout=0.1)
        for rank in [rank for rank in running if rank.connection in ready or not rank.process.is_alive()]:
            running.remove(rank)
            with suppress(EOFError, OSError):
                if rank.connection.poll():
                    rank.report = shipping.unpack(rank.connection.recv_bytes(), device=torch.device("cpu"))
                    rank.has_reported = True
            if not rank.has_reported or isinstance(rank.report, _Failure):
                failed.append(rank)
                deadline = deadline or time.monotonic() + GRACE_SECONDS
    if not failed:
        for rank in ranks:
            rank.process.join(GRACE_SECONDS)
        return ranks[0].report

    # A rank that died without a word comes first: the others only noticed.
    first = min(failed, key=lambda rank: (rank.report.is_consequence, rank.report.time) if rank.report else (False, 0))
    failure = first.report
    if failure is None:
        first.process.join(GRACE_SECONDS)
        if signals_received:  # it came before the ranks had anything to save
            raise Preempted(signals_received[0])
    message = describe_failure(first.index, first.process.exitcode, failure.traceback if failure else "")
    if failure is None and first.process.exitcode == 1:
        message += ' A script that spawns ranks must start training under `if __name__ == "__main__":`.'
    raise (_MisconfiguredRank if failure and failure.is_misconfiguration else RankError)(message)


class _MisconfiguredRank(RankError, MisconfigurationException):
    """Caught by the same `except` as in a one-process run."""


@contextmanager
def _passing_signals_to(ranks: list[_Rank]) -> Iterator[list[int]]:
    received: list[int] = []

    def pass_on(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.kill(rank.process.pid, number)

    if threading.current_thread() is threading.main_thread():
        names = ["SIGTERM", "SIGINT", "SIGUSR1"]
    else:
        names = []
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    previous = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
