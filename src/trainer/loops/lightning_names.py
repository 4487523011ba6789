"""The attributes of Lightning's fit loop that libraries reach for, as views of our progress."""

from typing import Any

from ...errors import NotInFulmenError
from ..run.run import Run


class _View:
    """Attributes to read. Those that stand for one of the loop's counters can be set, and setting another raises."""

    def __init__(self, progress: Any = None, counters: dict[str, str] | None = None, **values: Any) -> None:
        vars(self).update(values, _progress=progress, _counters=counters or {})

    def __getattr__(self, name: str) -> Any:
        if name not in self._counters:
            raise AttributeError(f"Fulmen's loops have no {name!r}. Their counters are in trainer.fit_loop.progress.")
        return getattr(self._progress, self._counters[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._counters:
            raise NotInFulmenError(f"{name} cannot be set. The loops' counters are in trainer.fit_loop.progress.")
        setattr(self._progress, self._counters[name], value)


class LightningNames:
    """A base class of `FitLoop`."""

    _run: Run
    batch_idx: int

    def _tracker(self, counter: str) -> _View:
        return _View(self._run.progress, dict.fromkeys(("processed", "completed"), counter))

    @property
    def trainer(self) -> Any:
        return self._run.settings

    @property
    def epoch_loop(self) -> _View:
        batches = {"current": self._tracker("batches"), "total": self._tracker("total_batches")}
        return _View(
            self._run.progress,
            {"_batches_that_stepped": "windows", "global_step": "global_step"},
            batch_idx=self.batch_idx,
            batch_progress=_View(self._run.progress, {"is_last_batch": "is_last_batch"}, **batches),
            val_loop=_View(_data_source=self._run.data["val"]),
        )

    @property
    def epoch_progress(self) -> _View:
        return _View(current=self._tracker("epoch"), total=self._tracker("epoch"))

    @property
    def _data_source(self) -> Any:
        return self._run.data["train"]
