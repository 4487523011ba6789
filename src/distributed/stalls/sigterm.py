"""Hearing of SIGTERM while the main thread is inside a collective, where Python runs no handler."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class SigtermListener:
    """Python's handler in C writes each signal's number into a pipe, which any thread can read."""

    def __init__(self) -> None:
        self._ends: tuple[int, int] | None = None
        self._previous: int | None = None
        if sys.platform != "win32":
            self._ends = os.pipe()
            for end in self._ends:
                os.set_blocking(end, False)
            os.register_at_fork(after_in_child=self._stop)  # a signal for a loader's worker is none for the rank

    @contextmanager
    def listening(self) -> Iterator[None]:
        """The context in which it hears."""
        is_main = threading.current_thread() is threading.main_thread()
        if self._ends is None or not is_main or self._previous is not None:
            yield
            return
        self.has_heard()  # of an earlier run
        self._previous = signal.set_wakeup_fd(self._ends[1], warn_on_full_buffer=False)
        try:
            yield
        finally:
            self._stop()

    def _stop(self) -> None:
        if self._previous is not None:
            with suppress(ValueError, OSError):
                signal.set_wakeup_fd(self._previous)
            self._previous = None

    def has_heard(self) -> bool:
        """Whether one has come since the last call."""
        numbers = b""
        if self._ends is not None:
            with suppress(OSError):
                numbers = os.read(self._ends[0], 4096)
                if self._previous not in (None, -1):  # as for asyncio
                    os.write(self._previous or 0, numbers)
        return signal.SIGTERM in numbers
