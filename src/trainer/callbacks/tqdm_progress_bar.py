"""The default progress bar."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from .paced_progress_bar import PacedProgressBar
from .progress_lines import ProgressLines
from .screen import can_redraw

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer

_KINDS = ("train", "val", "test", "predict")


class TQDMProgressBar(PacedProgressBar):
    """Draws progress with tqdm, at most ten times a second. To restyle a bar, override its `init_*_tqdm`.

    Where the output is neither a terminal nor a notebook with `ipywidgets`, it prints a plain line now and then.
    `FULMEN_PROGRESS=bar` or `lines` in the environment decides instead.

    Args:
        refresh_rate: Redraw only at multiples of this many batches, or of `TQDM_MINITERS` if that is more.
            0 shows nothing.
        process_position: How many other runs' bars to leave room for above these.
        leave: Whether each epoch's bar stays on the screen.
    """

    BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_noinv_fmt}{postfix}]"

    train_progress_bar: Any = None
    val_progress_bar: Any = None
    test_progress_bar: Any = None
    predict_progress_bar: Any = None
    _lines: ProgressLines | None = None

    def __init__(self, refresh_rate: int = 1, process_position: int = 0, leave: bool = False) -> None:
        least = os.environ.get("TQDM_MINITERS", "")
        super().__init__(max(refresh_rate, int(least)) if least.isdecimal() and refresh_rate else refresh_rate, leave)
        self._process_position = process_position

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {f"{kind}_progress_bar": None for kind in _KINDS} | {"_lines": None}

    @property
    def process_position(self) -> int:
        """How many other runs' bars are above these."""
        return self._process_position

    def init_sanity_tqdm(self) -> Any:
        """Make the sanity check's bar."""
        return self._new_bar(self.sanity_check_description, leave=False)

    def init_train_tqdm(self) -> Any:
        """Make the training bar."""
        return self._new_bar(self.train_description)

    def init_validation_tqdm(self) -> Any:
        """Make the validation bar. During `fit` it is below the training bar, and goes away."""
        is_fitting = self.trainer.state.fn == "fit"
        return self._new_bar(self.validation_description, leave=not is_fitting, line=int(is_fitting))

    def init_test_tqdm(self) -> Any:
        """Make the test bar."""
        return self._new_bar(self.test_description)

    def init_predict_tqdm(self) -> Any:
        """Make the prediction bar."""
        return self._new_bar(self.predict_description)

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        from .tqdm_bar import Tqdm

        with Tqdm.external_write_mode(file=kwargs.get("file")):
            print(*args, sep=sep, **kwargs)

    def _new_bar(self, title: str, leave: bool = True, line: int = 0) -> Any:
        from .tqdm_bar import Tqdm, UndrawnTqdm

        return (Tqdm if can_redraw() else UndrawnTqdm)(
            desc=title,
            position=2 * self.process_position + line,
            disable=self.is_disabled,
            leave=leave,
            dynamic_ncols=True,
            file=sys.stdout,
            smoothing=0,
            bar_format=self.BAR_FORMAT,
        )

    def _bar(self, kind: str) -> Any:
        """The bar, if it is open and drawn."""
        bar = getattr(self, f"{kind}_progress_bar")
        return None if bar is None or bar.disable else bar

    def _lines_for(self, kind: str) -> ProgressLines | None:
        """What prints this bar, if it is open and not drawn."""
        from .tqdm_bar import UndrawnTqdm

        if not isinstance(self._bar(kind), UndrawnTqdm):
            return None
        self._lines = self._lines or ProgressLines()
        return self._lines

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._lines = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if lines := self._lines_for("train"):
            lines.start("train", trainer.fit_loop.progress.total_batches)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        if lines := self._lines_for("train"):
            lines.after_epoch(trainer, self.train_progress_bar)

    def _open(self, kind: str) -> None:
        word = {"val": "sanity" if self.trainer.sanity_checking else "validation"}.get(kind, kind)
        setattr(self, f"{kind}_progress_bar", getattr(self, f"init_{word}_tqdm")())

    def _restart(self, kind: str, title: str, done: int, total: int | None) -> None:
        if self._leave and self._bar(kind) is None:
            self._open(kind)
        if (bar := self._bar(kind)) is not None:
            bar.set_description(title, refresh=False)
            bar.total = total
            bar.initial = 0
            bar.reset(total)
            bar.n = bar.initial = done
            if kind != "train" and (lines := self._lines_for(kind)):
                lines.start(kind, done)

    def _draw(self, kind: str, done: int, metrics: dict[str, Any] | None = None) -> None:
        if (bar := self._bar(kind)) is not None:
            if metrics is not None:
                bar.set_postfix(metrics, refresh=False)
            bar.n = done
            bar.refresh()
            if lines := self._lines_for(kind):
                lines.after_draw(self.trainer, kind, bar, metrics is not None)

    def _close(self, kind: str) -> None:
        if (bar := self._bar(kind)) is not None:
            if bar.leave and (lines := self._lines_for(kind)):
                lines.print(self.trainer, kind, bar, self.trainer.state.status != "interrupted")
            bar.close()
