"""The thread that notices a stall, and what a process does about one."""

import atexit
import hashlib
import math
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from ...errors import RankError, is_lost_connection, is_timeout, without_passwords
from ...integrations.process_groups import collectives_started
from .report import Answers, describe, waits
from .sigterm import SigtermListener
from .survey import POLL_SECONDS, Survey
from .whereabouts import Whereabouts, locate

DEADLOCK_SECONDS = 15.0
"""For how long all ranks have to have waited before they are taken to wait for each other."""

SIGTERM_SECONDS = 20.0
"""After that signal, for how long ranks may wait for another before the run ends without its checkpoint."""

_SILENT_STORE = "Rank 0, which holds the ranks' store, does not answer: it was killed, is suspended, or has left."


class Watchdog:
    """That of this process. It answers the other ranks for as long as they are connected, also between runs.

    Attributes:
        calls: How often the process has called a model. That and starting a collective count as progress.
    """

    calls = 0
    _current: "Watchdog | None" = None

    def __init__(self, has_gpu: bool) -> None:
        self._world = weakref.ref(dist.group.WORLD)
        self._pid = os.getpid()
        self._rank = dist.get_rank()
        self._has_gpu = has_gpu
        self._thread = threading.get_ident()
        self._progress: object = None
        self._progress_time = time.monotonic()
        self._error: BaseException | None = None
        self._cause: str | None = None
        self._has_left = threading.Event()

        # The run that is being watched
        self._seconds = math.inf
        self._needs_a_wait = False
        self._is_reported = False
        self._next_survey = 0.0
        self._sigterm = SigtermListener()
        self._sigterm_time: float | None = None

        store = dist.group.WORLD.get_group_store().clone()  # type: ignore[union-attr]
        self._survey = Survey(store, self._rank, dist.get_world_size(), self._locate, _end_process)
        threading.Thread(target=self._watch, name="fulmen-stall-watch", daemon=True).start()
        atexit.register(self._leave)

    @staticmethod
    def current() -> "Watchdog | None":
        """The one for the present process group, if a run has started it."""
        watchdog = Watchdog._current
        return watchdog if watchdog is not None and watchdog._is_connected else None

    @staticmethod
    def start(has_gpu: bool) -> "Watchdog":
        """Once the ranks have met."""
        Watchdog._current = Watchdog.current() or Watchdog(has_gpu)
        return Watchdog._current

    @property
    def _is_connected(self) -> bool:
        return os.getpid() == self._pid and dist.is_initialized() and self._world() is dist.group.WORLD

    @contextmanager
    def watching(self, seconds: float, needs_a_wait: bool) -> Iterator[None]:
        """The context of a run. With `needs_a_wait`, it is no stall unless some rank waits for another."""
        before = self._seconds, self._needs_a_wait
        self._seconds = seconds
        self._needs_a_wait = needs_a_wait
        self._thread = threading.get_ident()
        self._sigterm_time = None
        if self._error is not None:  # the script has caught it, and goes on
            self._error = self._cause = None
            with suppress(RuntimeError):
                self._survey.answer()
        Watchdog.calls += 1
        try:
            with self._sigterm.listening():
                yield
        finally:
            self._seconds, self._needs_a_wait = before

    # Noticing a stall

    def _idle_seconds(self) -> float:
        progress = Watchdog.calls, collectives_started()
        if progress != self._progress:
            self._progress = progress
            self._progress_time = time.monotonic()
            self._is_reported = False
        return time.monotonic() - self._progress_time

    def _locate(self) -> Whereabouts:
        own = locate(self._thread, self._has_gpu)
        own.idle = self._idle_seconds()
        own.calls = Watchdog.calls
        own.started = collectives_started()
        own.has_left = self._has_left.is_set()
        if self._error is not None:
            own.error = f"{type(self._error).__name__}: {str(self._error).partition(chr(10))[0][:300]}"
            own.is_consequence = is_lost_connection(self._error) or is_timeout(self._error)
        return own

    def _watch(self) -> None:
        while not self._has_left.wait(POLL_SECONDS) and self._is_connected:
            idle = self._idle_seconds()
            now = time.monotonic()
            if self._sigterm.has_heard() and self._sigterm_time is None:
                self._sigterm_time = now
                self._next_survey = 0.0
            if now < self._next_survey or self._seconds == math.inf:
                continue
            if self._sigterm_time is not None:
                if idle >= self._seconds or min(idle, now - self._sigterm_time) >= SIGTERM_SECONDS:
                    self._end_if_stalled()
            elif idle >= self._seconds and not self._is_reported:
                self._report_if_stalled()

    def _report_if_stalled(self) -> None:
        pause = min(self._seconds, 5.0)
        self._next_survey = time.monotonic() + pause
        has_turn = self._survey.is_first(f"turn/{time.time() // pause}")  # so that hundreds do not ask at once
        if has_turn is False:
            return
        answers = self._survey.ask() if has_turn else None
        if answers is None:
            self._is_reported = True
            is_reporter = self._rank == 1
        elif self._is_stalled(answers):
            self._is_reported = True
            state = [each and (each.calls, each.started) for each in answers]
            is_reporter = bool(self._survey.is_first(f"report/{hashlib.sha256(str(state).encode()).hexdigest()}"))
        else:
            return
        if is_reporter:
            _say(f"No rank has made progress for {self._seconds:g} s. The run goes on.\n{self._describe(answers)}")

    def _is_stalled(self, answers: Answers) -> bool:
        return _shortest_idle(answers) >= self._seconds and (bool(waits(answers)) or not self._needs_a_wait)

    def _describe(self, answers: Answers | None) -> str:
        if answers is not None:
            return describe(answers)
        if self._survey.farewell is not None:
            return self._survey.farewell
        own = self._locate()
        return f"  {_SILENT_STORE}\n  Rank {self._rank} is at {own.place}"

    def _end_if_stalled(self) -> None:
        self._next_survey = time.monotonic() + 2.0
        answers = self._survey.ask()
        if answers is not None:
            is_held_up = bool(waits(answers)) and _shortest_idle(answers) >= SIGTERM_SECONDS
            if not (is_held_up or self._is_stalled(answers)) or any(each.is_saving for each in filter(None, answers)):
                return
        if self._survey.is_first("stopping") is not False:
            _say(f"SIGTERM ends the run, which is stalled, so that nothing can be saved.\n{self._describe(answers)}")
            self._survey.stop_all()
            _end_process()

    def find_deadlock(self) -> str | None:
        """For a rank that waits: where all are, if none of them will ever come."""
        if self._idle_seconds() < DEADLOCK_SECONDS:
            return None
        answers = self._survey.ask()
        if answers is None:
            return self._describe(None)
        waiting = waits(answers)
        is_stuck = all(rank in waiting or (each and (each.has_left or each.error)) for rank, each in enumerate(answers))
        return describe(answers) if is_stuck and _shortest_idle(answers) >= DEADLOCK_SECONDS else None

    # Errors

    def explain(self, error: BaseException, names_dead_ranks: bool) -> RankError | None:
        """Tell the others that this rank's run has failed. If that is due to them, returns an error that names them."""
        self._error = error
        with suppress(RuntimeError):
            self._survey.answer()
        if isinstance(error, RankError):
            return None
        if is_timeout(error):
            opening = "The timeout has passed while ranks waited."
        elif is_lost_connection(error) and names_dead_ranks:
            opening = "The connection to another rank is lost."
        else:
            return None
        self._cause = self._describe(self._survey.ask())
        return RankError(f"{opening}\n{self._cause}")

    def _leave(self) -> None:
        if os.getpid() != self._pid or self._has_left.is_set():
            return
        self._has_left.set()
        farewell = None
        if self._rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            farewell = self._cause or describe([self._locate()])
        self._survey.leave(farewell)


def _shortest_idle(answers: Answers) -> float:
    running = [each for each in answers if each is not None and not each.has_left and each.error is None]
    return min((each.idle for each in running), default=math.inf)


def _say(text: str) -> None:
    """Whichever rank it is, and whatever becomes of the process next."""
    with suppress(OSError, ValueError):
        print(f"\n{without_passwords(text)}", file=sys.stderr, flush=True)


def _end_process() -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(128 + signal.SIGTERM)
