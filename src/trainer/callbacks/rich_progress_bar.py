"""A progress bar drawn with rich."""

from __future__ import annotations

from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any

from ...utils.messages import import_extra
from .paced_progress_bar import PacedProgressBar

if TYPE_CHECKING:
    from ..trainer import Trainer


@dataclass
class RichProgressBarTheme:
    """The rich style of each part of the bar, and how metrics are written."""

    description: Any = ""
    progress_bar: Any = "cyan"
    progress_bar_finished: Any = "green"
    progress_bar_pulse: Any = "cyan"
    batch_progress: Any = ""
    time: Any = "dim"
    processing_speed: Any = "dim"
    metrics: Any = "bold"
    metrics_text_delimiter: str = " "
    metrics_format: str = ".3f"


class RichProgressBar(PacedProgressBar):
    """Draws progress with rich.

    Args:
        refresh_rate: The most redraws a second, of which no more than 10 happen. 0 shows nothing.
        leave: Whether each epoch's bar stays on the screen.
        theme: Colours and formats.
        console_kwargs: For `rich.console.Console`.
    """

    def __init__(
        self,
        refresh_rate: int = 100,
        leave: bool = False,
        theme: RichProgressBarTheme | None = None,
        console_kwargs: dict[str, Any] | None = None,
    ) -> None:
        import_extra("rich", "rich")
        super().__init__(refresh_rate, leave)
        self.theme, self._console_kwargs = theme or RichProgressBarTheme(), console_kwargs or {}
        self.progress: Any = None
        self._tasks: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"progress": None, "_tasks": {}}

    @property
    def train_progress_bar_id(self) -> Any:
        """The training bar's task in `progress`, while there is one."""
        return self._tasks.get("train")

    def configure_columns(self, trainer: Trainer) -> list[Any]:
        """The rich columns before the metrics."""
        from rich import progress

        theme = self.theme
        return [
            progress.TextColumn("{task.description}", style=theme.description),
            progress.BarColumn(
                complete_style=theme.progress_bar,
                finished_style=theme.progress_bar_finished,
                pulse_style=theme.progress_bar_pulse,
            ),
            progress.TextColumn("{task.fields[batches]}", style=theme.batch_progress),
            progress.TextColumn("{task.fields[time]}", style=theme.time),
            progress.TextColumn("{task.fields[speed]}", style=theme.processing_speed),
        ]

    def refresh(self) -> None:
        """Redraw now."""
        if self.progress is not None:
            self.progress.refresh()

    def _get_train_description(self, current_epoch: int) -> str:
        limit = self.trainer.max_epochs
        return f"Epoch {current_epoch}" + (f"/{limit - 1}" if limit and limit > 0 else "")

    def _is_redraw_due(self, done: int) -> bool:
        self._next_redraw = monotonic() + 1 / min(self.refresh_rate or 1, 10)
        return self.is_enabled

    def _open(self, kind: str) -> None:
        if self.is_disabled or kind in self._tasks:
            return
        if self.progress is None:
            from rich import console, progress

            metrics = progress.TextColumn("{task.fields[metrics]}", style=self.theme.metrics, markup=False)
            screen = console.Console(**self._console_kwargs)
            self.progress = progress.Progress(
                *self.configure_columns(self.trainer), metrics, console=screen, auto_refresh=False
            )
            self.progress.start()
        self._tasks[kind] = self.progress.add_task("", total=None, batches="", time="", speed="", metrics="", first=0)

    def _restart(self, kind: str, title: str, done: int, total: int | None) -> None:
        self._open(kind)
        if kind in self._tasks:
            title = self._get_train_description(self.trainer.current_epoch) if kind == "train" else title
            self._task(kind).total = total
            self.progress.reset(self._tasks[kind], completed=done, description=title)
            self._task(kind).fields["first"] = done
            self._draw(kind, done)

    def _task(self, kind: str) -> Any:
        return next(task for task in self.progress.tasks if task.id == self._tasks[kind])

    def _draw(self, kind: str, done: int, metrics: dict[str, Any] | None = None) -> None:
        if kind not in self._tasks:
            return
        task = self._task(kind)
        seconds = task.elapsed or 0.0
        speed = (done - task.fields["first"]) / seconds if seconds else 0.0
        left = _clock((task.total - done) / speed) if speed and task.total else "?"
        shown = {
            "batches": f"{done}/{task.total or '?'}",
            "time": f"{_clock(seconds)}<{left}",
            "speed": f"{speed:.2f}it/s",
        }
        if metrics is not None:
            shown["metrics"] = self.theme.metrics_text_delimiter.join(
                f"{name}: {value:{self.theme.metrics_format if isinstance(value, float) else ''}}"
                for name, value in metrics.items()
            )
        self.progress.update(task.id, completed=done, refresh=True, **shown)

    def _close(self, kind: str) -> None:
        task = self._tasks.pop(kind, None)
        if task is not None and (self._tasks or self.trainer.sanity_checking):
            self.progress.remove_task(task)
        if task is not None and not self._tasks:
            self.progress.stop()
            self.progress = None


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(max(int(seconds), 0), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
