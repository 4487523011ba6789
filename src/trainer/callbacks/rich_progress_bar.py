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


def _id_of(kind: str) -> property:
    return property(lambda bar: bar._ids.get(kind), doc="That bar's place in `progress.tasks`, once it has been shown.")


def _task_of(kind: str) -> property:
    return property(lambda bar: bar._task(kind), doc="That bar's task.")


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
        self.theme = theme or RichProgressBarTheme()
        self._console_kwargs = console_kwargs or {}
        self.progress: Any = None
        self._ids: dict[str, Any] = {}
        self._shown: set[str] = set()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _ids={}, _shown=set())

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"progress": None}

    train_progress_bar_id = _id_of("train")
    val_progress_bar_id = val_sanity_progress_bar_id = _id_of("val")
    test_progress_bar_id = _id_of("test")
    predict_progress_bar_id = _id_of("predict")
    train_progress_bar = _task_of("train")
    val_progress_bar = val_sanity_check_bar = _task_of("val")
    test_progress_bar = _task_of("test")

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
        if self._shown:
            self.progress.refresh()

    def _get_train_description(self, current_epoch: int) -> str:
        limit = self.trainer.max_epochs
        return f"Epoch {current_epoch}" + (f"/{limit - 1}" if limit and limit > 0 else "")

    def _is_redraw_due(self, done: int) -> bool:
        self._next_redraw = monotonic() + 1 / min(self.refresh_rate or 1, 10)
        return self.is_enabled

    def _open(self, kind: str) -> None:
        if self.is_disabled or kind in self._shown:
            return
        if not self._shown:
            from rich import console, progress

            metrics = progress.TextColumn("{task.fields[metrics]}", style=self.theme.metrics, markup=False)
            screen = console.Console(**self._console_kwargs)
            self.progress = progress.Progress(
                *self.configure_columns(self.trainer), metrics, console=screen, auto_refresh=False
            )
            self._ids = {}
            self.progress.start()
        if kind not in self._ids:
            self._ids[kind] = self.progress.add_task("", total=None, batches="", time="", speed="", metrics="", first=0)
        self.progress.update(self._ids[kind], visible=True)
        self._shown.add(kind)

    def _restart(self, kind: str, title: str, done: int, total: int | None) -> None:
        self._open(kind)
        if kind in self._shown:
            title = self._get_train_description(self.trainer.current_epoch) if kind == "train" else title
            self._task(kind).total = total
            self.progress.reset(self._ids[kind], completed=done, description=title)
            self._task(kind).fields["first"] = done
            self._draw(kind, done)

    def _task(self, kind: str) -> Any:
        return self.progress.tasks[self._ids[kind]]

    def _draw(self, kind: str, done: int, metrics: dict[str, Any] | None = None) -> None:
        if kind not in self._shown:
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
        if kind not in self._shown:
            return
        self._shown.remove(kind)
        if self._shown or self.trainer.sanity_checking:  # hidden, as subclasses take an id for a place in `tasks`
            self.progress.update(self._ids[kind], visible=False)
        if not self._shown:
            self.progress.stop()


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(max(int(seconds), 0), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
