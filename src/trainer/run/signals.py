"""Preemption: a signal sets a flag, and at the end of the step all ranks save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ...errors import Preempted
from ...plugins.environments import SLURMEnvironment
from ...strategies import Strategy
from ...utils.messages import is_interactive


class Signals:
    """Notes the stop signal that this process has received during `fit`."""

    def __init__(self) -> None:
        self.received: int | None = None

    @contextmanager
    def listening(self, strategy: Strategy) -> Iterator[None]:
        """Handle stop signals inside the block. Handlers that the program had set are still called."""
        self.received = None
        numbers = {signal.SIGTERM, signal.SIGINT, getattr(signal, "SIGUSR1", None), requeue_signal(strategy)} - {None}
        # A spawned rank hears Ctrl-C twice, from the terminal and from its parent. The parent counts the presses.
        counts_presses = not strategy.launcher.returns_from_other_process
        previous: dict[Any, Any] = {}

        def handle(number: int, frame: FrameType | None) -> None:
            if number == signal.SIGINT and self.received is not None and counts_presses:
                raise KeyboardInterrupt
            self.received = self.received or number
            if callable(previous[number]) and previous[number] is not signal.default_int_handler:
                previous[number](number, frame)

        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                assert number is not None
                previous[number] = signal.getsignal(number)
                signal.signal(number, handle)
        try:
            yield
        finally:
            for number, handler in previous.items():
                if signal.getsignal(number) is handle:
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)


def requeue_signal(strategy: Strategy) -> signal.Signals | None:
    """The signal after which the job goes back in SLURM's queue."""
    environment = strategy.cluster_environment
    requeues = isinstance(environment, SLURMEnvironment) and environment.auto_requeue and environment.job_id()
    if requeues:
        return getattr(environment, "requeue_signal", None)
    return None


def stop_exception(number: int) -> BaseException:
    """What a run ends with after a signal. At a prompt, Ctrl-C must not end Python."""
    if number == signal.SIGINT and is_interactive():
        return KeyboardInterrupt()
    return Preempted(number)
