"""Lightning's private attributes that libraries reach for. Importing this adds them to Fulmen's classes."""

from typing import Any

from ..trainer.loops.fit import FitLoop
from ..trainer.trainer import Trainer
from .extras import NotInFulmenError, _AcceleratorConnector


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


def _tracker(loop: FitLoop, counter: str) -> _View:
    return _View(loop.progress, dict.fromkeys(("processed", "completed"), counter))


def _connector(trainer: Trainer) -> _AcceleratorConnector:
    connector = object.__new__(_AcceleratorConnector)
    connector.strategy = trainer.strategy
    return connector


def _epoch_loop(loop: FitLoop) -> _View:
    return _View(
        loop.progress,
        {"_batches_that_stepped": "windows", "global_step": "global_step"},
        batch_idx=loop.batch_idx,
        batch_progress=_View(
            loop.progress,
            {"is_last_batch": "is_last_batch"},
            current=_tracker(loop, "batches"),
            total=_tracker(loop, "total_batches"),
        ),
        val_loop=_View(_data_source=loop.trainer._data["val"]),
    )


def _epoch_progress(loop: FitLoop) -> _View:
    return _View(current=_tracker(loop, "epoch"), total=_tracker(loop, "epoch"))


for _owner, _name, _getter in (
    (Trainer, "_accelerator_connector", _connector),
    (FitLoop, "epoch_loop", _epoch_loop),
    (FitLoop, "epoch_progress", _epoch_progress),
    (FitLoop, "_data_source", lambda loop: loop.trainer._data["train"]),
):
    setattr(_owner, _name, property(_getter))
