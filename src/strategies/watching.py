"""Watching a run of several ranks for stalls, and naming the rank that a failure is due to."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType

from ..distributed.stalls.watchdog import Watchdog
from ..errors import MisconfigurationException
from .strategy import Strategy

DEFAULT_SECONDS = 300.0


def checked_seconds(given: object) -> float | None:
    """The flag `report_stall_after`."""
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, int | float) or not 0 < given < math.inf:
        raise MisconfigurationException(
            f"report_stall_after={given!r} is not valid. Give a number of seconds above 0, or None for no report."
        )
    return float(given)


@contextmanager
def watching(strategy: Strategy, seconds: float | None, is_own_loop: bool = False) -> Iterator[None]:
    """The context of a run, once its ranks have met. A loop of the user's may well do other work for long."""
    if seconds is None or not strategy.ranks.is_distributed:
        yield
        return
    watchdog = Watchdog.start(has_gpu=strategy.root_device.type == "cuda")
    with watchdog.watching(seconds, needs_a_wait=is_own_loop):
        try:
            yield
        except Exception as error:
            explained = watchdog.explain(error, names_dead_ranks=not _launcher_sees_all(strategy))
            if explained is None:
                raise
            raise explained from error


_until_exit = ExitStack()


def watch_until_exit(strategy: Strategy, seconds: float | None) -> None:
    """For a script that goes on in each rank, where an error is seen only once nothing has caught it."""
    _until_exit.close()
    if seconds is None or not strategy.ranks.is_distributed:
        return
    watchdog = Watchdog.start(has_gpu=strategy.root_device.type == "cuda")
    _until_exit.enter_context(watchdog.watching(seconds, needs_a_wait=True))
    names_dead_ranks = not _launcher_sees_all(strategy)
    print_error = sys.excepthook

    def explain(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        explained = watchdog.explain(error, names_dead_ranks) if Watchdog.current() is watchdog else None
        if explained is None:
            print_error(kind, error, traceback)
        else:
            explained.__cause__ = error
            print_error(type(explained), explained, None)

    sys.excepthook = explain
    _until_exit.callback(setattr, sys, "excepthook", print_error)


def _launcher_sees_all(strategy: Strategy) -> bool:
    """It then names a rank that dies, with its exit code."""
    return strategy.num_nodes == 1 and strategy.launcher.watches_ranks
