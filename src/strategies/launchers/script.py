"""Starting ranks by running the script again, with the calling process as this node's first rank."""

import atexit
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from ...errors import RankError
from ...plugins.environments import ClusterEnvironment
from .launcher import (
    GRACE_SECONDS,
    Launcher,
    describe_failure,
    exit_with_parent,
    flush_output,
    host_meeting_point,
    is_lost_connection,
    mixed_launchers,
)

T = TypeVar("T")

_PARENT, _REPORT = "FULMEN_PARENT_PID", "FULMEN_REPORT_FD"
_START_FOLDER = os.getcwd()  # the script's arguments are relative to it, wherever the script has gone since
_ORDERLY_EXITS = {0, *(128 + number for number in signal.valid_signals())}


class ScriptLauncher(Launcher):
    """Runs the same command once more for each further rank. The ranks live until the script ends.

    Args:
        processes: How many ranks this node has.
        environment: Where the ranks meet. If it has started the processes itself, none are added.
    """

    _family: "_Family | None" = None
    _is_watching_parent = False

    def __init__(self, processes: int, environment: ClusterEnvironment) -> None:
        self.processes, self.environment = processes, environment

    def launch(self, function: Callable[..., T], *args: Any) -> T:
        if _PARENT in os.environ:
            return self._run_as_child(function, *args)
        if not self.environment.creates_processes_externally and not dist.is_initialized():
            if Launcher.spawned_by is not None:
                raise mixed_launchers()
            ScriptLauncher._family = _Family(self.processes, self.environment)
        family = ScriptLauncher._family
        try:
            return function(*args)
        except Exception as error:
            failure = family.wait_for_failure() if family and is_lost_connection(error) else None
            if failure is None:
                raise
            raise RankError(failure) from None

    def _run_as_child(self, function: Callable[..., T], *args: Any) -> T:
        if not ScriptLauncher._is_watching_parent:
            ScriptLauncher._is_watching_parent = True
            exit_with_parent(lambda: os.getppid() == int(os.environ[_PARENT]))
        try:
            return function(*args)
        except Exception as error:
            if is_lost_connection(error):  # the rank that failed first has the story; this one would bury it
                time.sleep(GRACE_SECONDS)
            else:
                with suppress(OSError):
                    os.write(int(os.environ[_REPORT]), traceback.format_exc().encode())
            raise


class _Family:
    """The processes that this one started. A thread watches them, so that none waits for a dead one."""

    def __init__(self, processes: int, environment: ClusterEnvironment) -> None:
        variables, self._store = host_meeting_point(environment, environment.world_size())
        self._first_rank = environment.node_rank() * processes
        self._pid = os.getpid()
        self._failure: str | None = None
        self._has_failed, self._is_handled = threading.Event(), threading.Event()
        self._reports = [tempfile.TemporaryFile() for _ in range(1, processes)]  # noqa: SIM115
        self._children = []
        os.environ.update(variables, LOCAL_RANK="0", RANK=str(self._first_rank))
        for local_rank, report in enumerate(self._reports, start=1):
            own = {
                "LOCAL_RANK": local_rank,
                "RANK": self._first_rank + local_rank,
                _PARENT: self._pid,
                _REPORT: report.fileno(),
            }
            self._children.append(
                subprocess.Popen(
                    [sys.executable, *sys.orig_argv[1:]],
                    env={**os.environ, **{name: str(value) for name, value in own.items()}},
                    cwd=_START_FOLDER,
                    pass_fds=[report.fileno()],
                )
            )
        threading.Thread(target=self._watch, name="fulmen-rank-watch", daemon=True).start()
        atexit.register(self._finish)

    def wait_for_failure(self) -> str | None:
        """What became of the child that failed, if one has or does soon."""
        self._has_failed.wait(GRACE_SECONDS)
        self._is_handled.set()
        return self._failure

    def _watch(self) -> None:
        while self._find_failure() is None:
            if all(child.poll() is not None for child in self._children):
                return
            time.sleep(0.1)
        self._has_failed.set()
        self._kill()
        if not self._is_handled.wait(GRACE_SECONDS):  # this process is stuck in a collective, or busy elsewhere
            self._abort()

    def _find_failure(self) -> str | None:
        for offset, (child, report) in enumerate(zip(self._children, self._reports, strict=True), start=1):
            if self._failure is None and child.poll() is not None and child.returncode not in _ORDERLY_EXITS:
                report.seek(0)
                self._failure = describe_failure(self._first_rank + offset, child.returncode, report.read().decode())
        return self._failure

    def _finish(self) -> None:
        if os.getpid() != self._pid:
            return
        if hasattr(sys, "last_value"):  # the script ends with an exception, which says it all
            self._is_handled.set()
            self._kill()
            return
        if dist.is_initialized():
            dist.destroy_process_group()  # releases children that wait for this rank
        for child in self._children:
            child.wait()
        if self._find_failure() and not self._is_handled.is_set():
            self._abort()

    def _kill(self) -> None:
        for child in self._children:
            child.kill()
            child.wait()

    def _abort(self) -> None:
        print(self._failure, file=sys.stderr)
        flush_output()
        os._exit(1)
