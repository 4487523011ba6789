"""The profiler that records each Python function."""

import cProfile
import io
import marshal
import pstats
import re
from typing import Any

from ...errors import MisconfigurationException
from ...utils.storage import Path, atomic_write
from .profiler import Profiler


class AdvancedProfiler(Profiler):
    """Runs cProfile for each part. A function counts for the innermost part that is running.

    Args:
        dirpath: The folder for files. By default `trainer.log_dir`.
        filename: With this, the report goes to a file instead of the screen.
        line_count_restriction: How many functions each part shows: a number, or a fraction of all.
        dump_stats: Whether to also write a `.prof` file for each part, for viewers such as snakeviz.
    """

    def __init__(
        self,
        dirpath: Path | None = None,
        filename: str | None = None,
        line_count_restriction: float = 1.0,
        dump_stats: bool = False,
    ) -> None:
        super().__init__(dirpath, filename)
        self.line_count_restriction = line_count_restriction
        self.dump_stats = dump_stats
        self.profiled_actions: dict[str, cProfile.Profile] = {}
        self._running: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"profiled_actions": {}, "_running": []}

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        super().setup(stage, local_rank, log_dir)
        self.profiled_actions = {}

    def _run_only(self, running: list[str]) -> None:
        """Python runs one profile at a time."""
        if self._running:
            self.profiled_actions[self._running[-1]].disable()
        self._running = running
        if running:
            self.profiled_actions[running[-1]].enable()

    def start(self, action_name: str) -> None:
        if action_name not in self.profiled_actions:
            self.profiled_actions[action_name] = cProfile.Profile()
        self._run_only([*self._running, action_name])

    def stop(self, action_name: str) -> None:
        if action_name not in self._running:
            raise MisconfigurationException(f"The profiler was told to stop {action_name!r}, which has not started.")
        others = self._running[::-1]
        others.remove(action_name)
        self._run_only(others[::-1])

    def summary(self) -> str:
        report = io.StringIO()
        for name, profile in self.profiled_actions.items():
            report.write(f"Profile of {name}\n")
            stats = pstats.Stats(profile, stream=report).strip_dirs().sort_stats("cumulative")
            stats.print_stats(self.line_count_restriction)
        return report.getvalue()

    def describe(self) -> None:
        super().describe()
        if self.dump_stats:
            for name, profile in self.profiled_actions.items():
                profile.create_stats()
                label = "-".join(filter(None, [self.filename, re.sub(r"[^\w.]+", "_", name).strip("_")]))
                with atomic_write(self._path(label, ".prof")) as file:
                    file.write(marshal.dumps(profile.stats))

    def teardown(self, stage: str | None) -> None:
        self._run_only([])
