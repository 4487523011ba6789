"""The base class of profilers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...utils.messages import rank_zero_info
from ...utils.storage import Path, atomic_write


class Profiler(ABC):
    """Is told when each part of a run starts and stops. Parts can nest.

    Args:
        dirpath: The folder for files. By default `trainer.log_dir`.
        filename: With this, each rank's report goes to `<stage>-<filename>[-<rank>].txt` instead of the screen.
    """

    def __init__(self, dirpath: Path | None = None, filename: str | None = None) -> None:
        self.dirpath = dirpath
        self.filename = filename
        self._stage: str | None = None
        self._local_rank: int | None = None

    @abstractmethod
    def start(self, action_name: str) -> None:
        """A part begins."""

    @abstractmethod
    def stop(self, action_name: str) -> None:
        """A part ends."""

    @contextmanager
    def profile(self, action_name: str) -> Iterator[str]:
        """Measure a block under this name."""
        self.start(action_name)
        try:
            yield action_name
        finally:
            self.stop(action_name)

    def summary(self) -> str:
        """The report."""
        return ""

    def describe(self) -> None:
        """Show the report, or write it to its file."""
        report = self.summary()
        if report and self.filename:
            with atomic_write(self._path(self.filename, ".txt")) as file:
                file.write(report.encode())
        elif report:
            rank_zero_info(report)

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        """Called at the start of each run. `local_rank` is None where there is one process."""
        self._stage = stage
        self._local_rank = local_rank
        self.dirpath = self.dirpath or log_dir

    def teardown(self, stage: str | None) -> None:
        """Called at the end of each run."""

    @property
    def local_rank(self) -> int:
        """This process's rank on its machine."""
        return self._local_rank or 0

    def _path(self, name: str, extension: str) -> str:
        parts = (str(part) for part in (self._stage, name, self._local_rank) if part is not None)
        return os.path.join(self.dirpath or ".", "-".join(parts) + extension)


class PassThroughProfiler(Profiler):
    """The profiler of a Trainer that has none. The loops do not even call it."""

    def start(self, action_name: str) -> None:
        pass

    def stop(self, action_name: str) -> None:
        pass


def timed(profiler: Any, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function itself, or with a real profiler one that reports to it."""
    if isinstance(profiler, PassThroughProfiler):
        return function

    def report(*args: Any, **kwargs: Any) -> Any:
        profiler.start(name)
        try:
            return function(*args, **kwargs)
        finally:
            profiler.stop(name)

    report.__wrapped__ = function  # type: ignore[attr-defined]
    return report
