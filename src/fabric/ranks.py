"""The part of Fabric that starts processes, and lets them talk."""

import atexit
import functools
import inspect
import math
import numbers
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from ..distributed import shared_groups
from ..errors import MisconfigurationException
from ..loggers.folder import FolderLogger
from ..parallel.explanations import explaining
from ..strategies import Strategy
from ..strategies.watching import watch_until_exit, watching
from ..utils.nesting import map_nested

T = TypeVar("T")

_NUMBER_DTYPES = {bool: torch.uint8, int: torch.int32, float: torch.float32}


class Ranks:
    """Launching, ranks and collectives."""

    def __init__(self, strategy: Strategy, loggers: list[Any], report_stall_after: float | None) -> None:
        self._strategy = strategy
        self._report_stall_after = report_stall_after
        self._loggers = loggers
        self._launched_in: int | None = None
        self._meetings = 0

    @property
    def strategy(self) -> Any:
        """Decides where modules run and how processes work together."""
        return self._strategy

    @property
    def accelerator(self) -> Any:
        """The kind of device."""
        return self._strategy.accelerator

    @property
    def device(self) -> torch.device:
        """The device of this process."""
        return self._strategy.root_device

    @property
    def global_rank(self) -> int:
        """This process's index among all processes."""
        return self._strategy.global_rank

    @property
    def local_rank(self) -> int:
        """This process's index on its node."""
        return self._strategy.local_rank

    @property
    def node_rank(self) -> int:
        """The index of this process's node."""
        return self._strategy.node_rank

    @property
    def world_size(self) -> int:
        """The number of processes."""
        return self._strategy.world_size

    @property
    def is_global_zero(self) -> bool:
        """Whether this is the process that writes logs and checkpoints."""
        return self._strategy.is_global_zero

    # Launching

    def launch(self, function: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Start the processes, and have them meet.

        Without a function, the script goes on from here in each of them. With one, each calls
        `function(fabric, *args, **kwargs)`, and this returns its result. Strategies that spawn or fork need one.
        """
        if function is not None and not callable(function):
            raise TypeError(f"launch got {function!r}. Pass a function, without calling it, and then its arguments.")
        with suppress(ValueError):  # a built-in has no signature
            if function is not None and not inspect.signature(function).parameters:
                raise TypeError("The function that launch calls gets the Fabric as its first argument. Give it one.")
        if function is None and self._spawns:
            raise MisconfigurationException(
                "This strategy starts new processes for a function. Call fabric.launch(train), where train takes the "
                "Fabric, or use a strategy without _spawn, _fork or _notebook in its name."
            )
        return self._launch(None if function is None else functools.partial(function, self, *args, **kwargs))

    @property
    def _is_launched(self) -> bool:
        return self._launched_in == os.getpid()

    @property
    def _spawns(self) -> bool:
        return self._strategy.launcher.returns_from_other_process and not self._is_launched

    def _launch(self, job: Callable[[], T] | None) -> T | None:
        if not self._spawns:
            is_in_spawned_rank = self._strategy.launcher.returns_from_other_process
            if is_in_spawned_rank:
                return self._work(job)
            return self._strategy.launcher.launch(self._work, job)
        if self.node_rank == 0:
            for logger in self._loggers:
                if isinstance(logger, FolderLogger):
                    logger.claim_version()  # so that this process knows the folder that the ranks write to
        return self._strategy.launcher.launch(self._work_and_leave, job)

    def _work(self, job: Callable[[], T] | None) -> T | None:
        strategy = self._strategy
        if not self._is_launched:
            strategy.setup_environment()
            strategy.ranks.end_run()  # a loop of the user's sends no step flags, and has no teardown
            shared_groups.end_at_exit_unless_failed()
            self._launched_in = os.getpid()
            watch_until_exit(strategy, self._report_stall_after)
            atexit.register(_leave, self._launched_in, self._loggers, strategy.checkpoint_io)
            if strategy.ranks.is_distributed and strategy.plan.subgroup is None:
                self._agree_on_log_folders()
        if job is None:
            return None
        with explaining(strategy.plan), watching(strategy, self._report_stall_after, is_own_loop=True):
            return job()

    def _work_and_leave(self, job: Callable[[], T] | None) -> T | None:
        """In a spawned process, which runs no exit handlers."""
        try:
            result = self._work(job)
            with suppress(torch.distributed.DistError):
                self._strategy.ranks.decline(self._next_meeting())
            return result
        finally:
            _leave(os.getpid(), self._loggers, self._strategy.checkpoint_io)

    def _agree_on_log_folders(self) -> None:
        own = [logger for logger in self._loggers if isinstance(logger, FolderLogger)]
        if self.is_global_zero:
            for logger in own:
                logger.claim_version()
        versions = self._strategy.broadcast([logger.version for logger in own])
        for logger, version in zip(own, versions, strict=False):
            logger._version = version if logger._version is None or not self.is_global_zero else logger._version

    def _need_ranks(self, method: str) -> None:
        """Launch, where that starts no process."""
        if self._is_launched:
            return
        environment = self._strategy.cluster_environment
        are_there = self.world_size == 1 or (environment is not None and environment.creates_processes_externally)
        if self._spawns or not are_there:
            if self._spawns:
                how = "inside the function given to fabric.launch"
            else:
                how = "after fabric.launch()"
            raise _NotLaunched(f"The {self.world_size} processes have not been started. Call fabric.{method} {how}.")
        self._launch(None)

    # Collectives

    def barrier(self, name: str | None = None) -> None:
        """Wait for all processes. `name` shows in the error if some never come."""
        self._need_ranks("barrier")
        self._strategy.ranks.decline(self._next_meeting())  # a rank that is in `save` instead learns of it at once
        self._strategy.barrier(name)

    def _next_meeting(self) -> str:
        self._meetings += 1
        return f"meeting/{self._meetings}"

    def _need_all_ranks(self, method: str) -> None:
        self._need_ranks(method)
        try:
            have_come = self._strategy.ranks.all_call(self._next_meeting())
        except torch.distributed.DistError:  # the rank that keeps the count has left
            have_come = False
        if not have_come:
            self._meetings -= 1  # the others have counted something else in its place
            raise MisconfigurationException(
                f"Not all ranks called fabric.{method}. Call it on every rank, not under `if fabric.is_global_zero`: "
                "each has a part of the state, and Fabric sees to it that a file is written once. If some rank is "
                "only late, call fabric.barrier() first."
            )

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Return rank `src`'s object in every process."""
        self._need_ranks("broadcast")
        return self._strategy.broadcast(obj, src)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Gather the tensors and numbers in any nesting from all ranks, along a new first dimension.

        Where ranks have different numbers of rows, the result has the shape `(1, all rows, ...)`. With one process,
        no dimension is added. With `sync_grads`, gradients flow back to the rank that each part came from.
        """
        self._need_ranks("all_gather")
        return self._strategy.all_gather(as_tensors(data, self.device), group, sync_grads)

    def all_reduce(self, data: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Combine the tensors and numbers in any nesting over all ranks, by `"mean"`, `"sum"`, `"max"` or `"min"`.

        Tensors are overwritten with the result, unless they cannot hold it, as with the mean of integers.
        """
        self._need_ranks("all_reduce")

        def reduce(tensor: Tensor) -> Tensor:
            result: Tensor = self._strategy.all_reduce(tensor, group, reduce_op)
            if tensor.requires_grad and result is not tensor:
                tensor.data.copy_(result)
                return tensor
            return result

        return map_nested(as_tensors(data, self.device), Tensor, reduce)

    @contextmanager
    def rank_zero_first(self, local: bool = False) -> Iterator[None]:
        """Rank zero runs the block, however long it takes, and then the others. With `local`, each node's first."""
        self._need_ranks("rank_zero_first")
        is_first = (self.local_rank if local else self.global_rank) == 0
        handover = self._next_meeting()
        end = self._next_meeting()
        if not is_first:
            self._strategy.ranks.all_arrive(handover, math.inf)
        try:
            yield
        except BaseException:
            self._strategy.ranks.decline(handover)
            self._strategy.ranks.decline(end)
            raise
        if is_first:
            self._strategy.ranks.all_arrive(handover, math.inf)
        self._strategy.ranks.all_arrive(end, math.inf)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print from the first process of each node."""
        if self.local_rank == 0:
            print(*args, **kwargs)


class _NotLaunched(MisconfigurationException, RuntimeError):
    """Lightning raises a `RuntimeError` here."""


def as_tensors(data: Any, device: torch.device) -> Any:
    """The nesting with its numbers and arrays as tensors, and all on the device."""

    def convert(value: Any) -> Tensor:
        is_wide = type(value) is int and not -(2**31) <= value < 2**31
        return torch.as_tensor(value, dtype=None if is_wide else _NUMBER_DTYPES.get(type(value)), device=device)

    return apply_to_collection(data, (numbers.Number, np.ndarray), convert)


def _leave(process: int, loggers: list[Any], checkpoint_io: Any) -> None:
    """Write out what is waiting."""
    if process == os.getpid():
        try:
            checkpoint_io.teardown()
        finally:
            for logger in loggers:
                logger.finalize("success")
