"""The attributes of Lightning's loops that libraries reach for, as views of our progress."""

from types import SimpleNamespace
from typing import Any

from ...errors import NotInFulmenError
from ..metrics.series import LOADER_SUFFIX
from ..run.run import Run
from ..run.split import DataSplit
from ..state.progress import Task


class _View:
    """Attributes to read. Those that stand for one of the loop's counters can be set, and setting another raises."""

    _counters: dict[str, str]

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


class ResultNames:
    """Stands for `trainer._results`. The values are in `trainer.callback_metrics`."""

    DATALOADER_SUFFIX = LOADER_SUFFIX


class PassNames:
    """Stands for the loop over validation, test or prediction data."""

    _run: Run
    _data_source: DataSplit
    restarting = False  # a pass that was broken off is run anew

    def __init__(self, run: Run, kind: str) -> None:
        vars(self).update(_run=run, _data_source=run.data[kind])

    @property
    def trainer(self) -> Any:
        return self._run.settings

    @property
    def max_batches(self) -> list[int | float]:
        if self.trainer.sanity_checking:
            return list(self.trainer.num_sanity_val_batches)
        return self._data_source.loader_counts

    @property
    def num_dataloaders(self) -> int:
        return len(self._data_source.loader_counts)

    @property
    def inference_mode(self) -> bool:
        return self._run.settings.inference_mode

    @inference_mode.setter
    def inference_mode(self, is_on: bool) -> None:
        self._run.settings.inference_mode = is_on


class PassView(PassNames):
    """Those names with no pass behind them, so that what is set here would have no effect."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "inference_mode":
            raise NotInFulmenError(
                f"A loop's {name} cannot be set. Use the Trainer's flags, or its methods' arguments."
            )
        super().__setattr__(name, value)


class LightningNames:
    """A base class of `FitLoop`."""

    _run: Run
    batch_idx: int
    saved: Any

    _other_steps: SimpleNamespace | None = None

    def _tracker(self, counter: str, has_begun_next: bool = False) -> _View:
        """`ready` and `started` count a batch or an epoch once it has begun, the others once it has ended."""
        progress = self._run.progress
        begun = getattr(progress, counter) + has_begun_next
        return _View(progress, dict.fromkeys(("processed", "completed"), counter), ready=begun, started=begun)

    def _optimizer_steps(self, automatic: bool) -> _View:
        """The optimizer steps of one kind. Only the module's own kind is `global_step`, as in Lightning."""
        module = self._run.strategy.lightning_module
        if getattr(module, "automatic_optimization", True) == automatic:
            return _View(total=self._tracker("global_step"))
        if self._other_steps is None:
            self._other_steps = SimpleNamespace(ready=0, completed=0)
        return _View(total=self._other_steps)

    @property
    def _is_in_batch(self) -> bool:
        progress = self._run.progress
        return progress.in_epoch and not progress.due and self.batch_idx == progress.batches

    @property
    def trainer(self) -> Any:
        return self._run.settings

    @property
    def restarting(self) -> bool:
        return self.saved is not None and self._run.progress.in_epoch

    @property
    def total_batch_idx(self) -> int:
        return self._run.progress.total_batches - 1 + self._is_in_batch

    @property
    def max_batches(self) -> int | float:
        return self._run.data["train"].first_count

    @property
    def epoch_loop(self) -> _View:
        batches = {
            "current": self._tracker("batches", self._is_in_batch),
            "total": self._tracker("total_batches", self._is_in_batch),
        }
        automatic = _View(optimizer=_View(step=self._optimizer_steps(automatic=True)))
        return _View(
            self._run.progress,
            {"_batches_that_stepped": "windows", "global_step": "global_step"},
            batch_idx=self.batch_idx,
            total_batch_idx=self.total_batch_idx,
            batch_progress=_View(self._run.progress, {"is_last_batch": "is_last_batch"}, **batches),
            val_loop=PassView(self._run, "val"),
            automatic_optimization=_View(optim_progress=automatic),
            manual_optimization=_View(optim_step_progress=self._optimizer_steps(automatic=False)),
        )

    @property
    def epoch_progress(self) -> _View:
        progress = self._run.progress
        has_begun = progress.in_epoch or Task.BEGIN_EPOCH in progress.due or Task.CLOSE_EPOCH in progress.due
        return _View(current=self._tracker("epoch", has_begun), total=self._tracker("epoch", has_begun))

    @property
    def _data_source(self) -> Any:
        return self._run.data["train"]
