"""Starting ranks by running the script again, with the calling process as this node's first rank."""

import atexit
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from ...errors import Preempted, RankError, is_lost_connection
from ...plugins.environments import ClusterEnvironment
from .command import command_and_folder
from .launcher import (
    GRACE_SECONDS,
    Launcher,
    describe_failure,
    exit_with_parent,
    flush_output,
    host_meeting_point,
    is_alive,
    mixed_launchers,
)

T = TypeVar("T")

_PARENT = "FULMEN_PARENT_PID"
_REPORTS = "FULMEN_REPORTS"
_FAREWELL = "farewell"  # among the reports once the parent's script has ended, with the last call that it finished
_ORDERLY_EXITS = {0, *(128 + number for number in signal.valid_signals())}


class ScriptLauncher(Launcher):
    """Runs the same command once more for each further rank. The ranks live until the script ends.

    Args:
        processes: How many ranks this node has.
        environment: Where the ranks meet. If it has started the processes itself, none are added.
    """

    _family: "_Family | None" = None
    _calls = _last_finished = 0
    _is_in_call = False

    def __init__(self, processes: int, environment: ClusterEnvironment) -> None:
        self.processes = processes
        self.environment = environment

    @property
    def watches_ranks(self) -> bool:  # type: ignore[override]
        return _PARENT in os.environ or ScriptLauncher._family is not None

    def launch(self, function: Callable[..., T], *args: Any) -> T:
        ScriptLauncher._calls += 1
        if _PARENT in os.environ:
            return self._run_as_child(function, *args)
        if not self.environment.creates_processes_externally and not dist.is_initialized():
            if Launcher.spawned_by is not None:
                raise mixed_launchers()
            ScriptLauncher._family = _Family(self.processes, self.environment)
        family = ScriptLauncher._family
        try:
            result = function(*args)
        except Preempted:
            ScriptLauncher._last_finished = ScriptLauncher._calls
            raise
        except Exception as error:
            failure = family.wait_for_failure() if family and is_lost_connection(error) else None
            if failure is None:
                raise
            raise RankError(failure) from None
        ScriptLauncher._last_finished = ScriptLauncher._calls
        return result

    def _run_as_child(self, function: Callable[..., T], *args: Any) -> T:
        if ScriptLauncher._calls == 1:
            exit_with_parent(partial(_parent_takes_part, int(os.environ[_PARENT]), Path(os.environ[_REPORTS])))
        ScriptLauncher._is_in_call = True
        try:
            return function(*args)
        except Exception as error:
            if is_lost_connection(error):  # the rank that failed first has the story; this one would bury it
                time.sleep(GRACE_SECONDS + 1)
            else:
                with suppress(OSError):
                    Path(os.environ[_REPORTS], os.environ["RANK"]).write_bytes(traceback.format_exc().encode())
            raise
        finally:
            ScriptLauncher._is_in_call = False


def _parent_takes_part(parent: int, reports: Path) -> bool:
    """A parent whose script has ended lives on to wait for its children, so one that waits for it has to give up."""

    def waits_in_vain() -> bool:
        with suppress(OSError, ValueError):
            return ScriptLauncher._is_in_call and int((reports / _FAREWELL).read_bytes()) < ScriptLauncher._calls
        return False

    if waits_in_vain():
        time.sleep(GRACE_SECONDS)  # it may be on its way out with the same error
        if waits_in_vain():
            # The parent's exit code tells how the script ended.
            _leave_saying(f"Rank {os.environ['RANK']} stops, as its node's first rank has left the run.", 0)
    if not is_alive(parent):
        shutil.rmtree(reports, ignore_errors=True)
        return False
    return True


def _leave_saying(message: str | None, code: int) -> None:
    try:
        print(message, file=sys.stderr)
        flush_output()
    finally:  # whoever read the output may have closed it
        os._exit(code)


class _Family:
    """The processes that this one started. A thread watches them, so that none waits for a dead one."""

    def __init__(self, processes: int, environment: ClusterEnvironment) -> None:
        variables, self._store = host_meeting_point(environment, processes)
        self._first_rank = environment.node_rank() * processes
        self._pid = os.getpid()
        self._failure: str | None = None
        self._has_failed = threading.Event()
        self._is_handled = threading.Event()
        self._reports = Path(tempfile.mkdtemp(prefix="fulmen-ranks-"))
        self._children = []
        os.environ.update(variables, LOCAL_RANK="0", RANK=str(self._first_rank))
        command, folder = command_and_folder()
        for local_rank in range(1, processes):
            own = {"LOCAL_RANK": local_rank, "RANK": self._first_rank + local_rank}
            family = {_PARENT: self._pid, _REPORTS: self._reports}
            inherited = {**os.environ, **{name: str(value) for name, value in (own | family).items()}}
            self._children.append(subprocess.Popen(command, env=inherited, cwd=folder))
        threading.Thread(target=self._watch, name="fulmen-rank-watch", daemon=True).start()
        atexit.register(self._finish)

    def wait_for_failure(self) -> str | None:
        """What became of the child that failed, if one has or does soon."""
        if not self._has_failed.wait(GRACE_SECONDS) and any(self._reports.glob("*")):
            self._has_failed.wait(10 * GRACE_SECONDS)  # one has left its report, but a busy host is slow to end it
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
        for rank, child in enumerate(self._children, start=self._first_rank + 1):
            if self._failure is None and child.poll() is not None and child.returncode not in _ORDERLY_EXITS:
                report = self._reports / str(rank)
                story = report.read_bytes().decode() if report.exists() else ""
                self._failure = describe_failure(rank, child.returncode, story)
        return self._failure

    def _finish(self) -> None:
        if os.getpid() != self._pid:
            return
        if hasattr(sys, "last_value"):  # the script ends with an exception, which says it all
            self._is_handled.set()
            self._kill()
            return
        with suppress(OSError):
            (self._reports / _FAREWELL).write_bytes(b"%d" % ScriptLauncher._last_finished)
        if dist.is_initialized():
            dist.destroy_process_group()  # releases children that wait for this rank
        for child in self._children:
            child.wait()
        if self._find_failure() and not self._is_handled.is_set():
            self._abort()
        self._kill()

    def _kill(self) -> None:
        for child in self._children:
            child.kill()
            child.wait()
        shutil.rmtree(self._reports, ignore_errors=True)

    def _abort(self) -> None:
        self._kill()
        _leave_saying(self._failure, 1)
