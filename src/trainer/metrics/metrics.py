"""Collecting what `self.log` records, and publishing it when someone looks."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import MisconfigurationException, MissingMetricError
from ...integrations.torchmetrics.metric import compute_on_this_rank, is_metric, step_value
from ...utils.messages import nearest, rank_zero_warn
from ..state.progress import Progress
from ..state.settings import Settings
from ..state.states import RunningStage
from .batch_size import batch_lengths, confirms_count
from .buffer import LogBuffer, LogCall
from .empty_means import Absorbed
from .separation import SeparateStates
from .series import ARGUMENT_NAMES, Series, new_series, scalar, weighted
from .sync import gather_without_waiting

_Key = tuple[str | None, str, int | None]


class Metrics:
    """The logged values of the running epoch, and the three dicts through which the Trainer shows them.

    `log` only stores. Tensors for `callback_metrics` and floats for loggers are made when they are read.

    Attributes:
        samples: How many samples the loader has put into `batch`, if it knows.
        buffer: What takes the calls of `log` for now, if anything.
        is_padding: Whether the training batch is another rank's, so that its values count for no mean or sum.
        means_of_step: While a training step runs, what it has logged towards a mean over batches or ranks.
    """

    samples: int | None = None
    is_padding = False
    means_of_step: list[Absorbed] | None = None

    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._settings = settings
        self._progress = progress
        self.hook: str | None = None
        self.dataloader_idx: int | None = None
        self.batch: Any = None
        self.buffer: LogBuffer | None = None
        self.has_unsynced_steps = False
        self.for_callbacks: dict[str, Tensor] = {}
        self.for_loggers: dict[str, Tensor] = {}
        self.for_progress_bar: dict[str, Any] = {}
        self._series: dict[_Key, Series] = {}
        self._epoch_values: dict[_Key, tuple[Series, Tensor]] = {}
        self._is_epoch_over = False
        self._set_aside: dict[_Key, Series] | None = None
        self._separate = SeparateStates()
        self._judged: dict[tuple[str, str], Tensor] = {}

    @property
    def _is_sanity_check(self) -> bool:
        return self._settings.state.stage == RunningStage.SANITY_CHECKING

    # Recording

    def log(self, name: str, value: Any, batch_size: Any, arguments: tuple[Any, ...]) -> None:
        """Record one call of `self.log`. This runs many times a step."""
        if self.buffer is not None:
            self.buffer.add(LogCall(self.hook, name, value, batch_size, arguments))
            return
        if type(name) is str:
            series = self._series.get((self.hook, name, self.dataloader_idx))
        else:
            series = None
        if series is None or series.arguments != arguments:
            series = self.find_series(name, value, arguments)
            if series is None:
                return
        series.is_new = True
        if type(value) is Tensor and value.is_cpu and not value.ndim and not series.keeps_graph:
            value = value.item()
        elif type(value) is not float:
            if is_metric(value):
                self._log_metric(series, value)
                return
            value = scalar(name, value, series.keeps_graph)
        series.latest = value
        if (series.on_epoch or series.syncs_steps) and not self.is_padding:
            weight = self._weight(series, batch_size) if series.reduction == "mean" else 1
            if self.means_of_step is not None and series.reduction == "mean":
                self.means_of_step.append(Absorbed(series, value, weight, series.total, series.weight))
            if series.on_epoch and (type(weight) is not float or weight):  # the mean of nothing may be NaN
                series.absorb(weighted(value, weight), weight)
            if series.syncs_steps:
                series.latest_weight = weight
                series.is_unsynced = self.has_unsynced_steps = True

    @contextmanager
    def buffered(self, buffer: LogBuffer | None) -> Iterator[None]:
        """The context in which the calls of `log` go to that buffer, or with `None` are recorded at once."""
        outer = self.buffer
        self.buffer = buffer
        try:
            yield
        finally:
            self.buffer = outer

    def commit(self, calls: Iterable[LogCall]) -> None:
        """Make calls that a buffer has held. Inside another buffer's context, they go on to that."""
        outer_hook = self.hook
        for call in calls:
            self.hook = call.hook
            self.log(call.name, call.value, call.batch_size, call.arguments)
        self.hook = outer_hook

    def find_series(self, name: str, value: Any, arguments: tuple[Any, ...]) -> Series | None:
        """Check a call of `self.log`. Returns the series that it adds to, or `None` if it records nothing."""
        if self.hook is None or self._settings.barebones:
            if self._settings.barebones:
                why = "of barebones=True"
            else:
                why = "the Trainer is not running this step"
            rank_zero_warn(f"self.log({name!r}) records nothing, because {why}.")
            return None
        series = new_series(name, value, self.hook, self.dataloader_idx, arguments)
        known = self._series.setdefault((self.hook, name, self.dataloader_idx), series)
        settings = ("on_step", "on_epoch", "reduction", "prog_bar", "logger", "syncs_steps", "stays_local", "suffix")
        if known.arguments is not None and any(getattr(known, each) != getattr(series, each) for each in settings):
            changed = [
                each for each, old, new in zip(ARGUMENT_NAMES, known.arguments, arguments, strict=True) if old != new
            ]
            raise MisconfigurationException(
                f"self.log({name!r}) was called twice in {self.hook} with different {' and '.join(changed)}. "
                "Use the same arguments each time, or two names."
            )
        if any(
            other is not known and key[:2] == (self.hook, name) and other.suffix == known.suffix
            for key, other in self._series.items()
        ):
            raise MisconfigurationException(
                f"self.log({name!r}, add_dataloader_idx=False) was called for two loaders, so one value would hide the "
                "other. Give each loader a name of its own, or leave add_dataloader_idx on."
            )
        known.arguments = arguments
        return known

    def _log_metric(self, series: Series, metric: Any) -> None:
        if series.metric is not metric:
            paths = (
                path for path, module in self._settings.strategy.lightning_module.named_modules() if module is metric
            )
            series.metric_path = series.metric_path or next(paths, None)
            series.metric = metric
        if series.on_step and step_value(metric) is not None:
            series.latest = scalar(series.name, step_value(metric))
        elif series.on_step:
            rank_zero_warn(
                f"self.log({series.name!r}) has no value for the step, as the metric was only updated. Call it as "
                "`metric(...)` rather than `metric.update(...)`, or log with on_step=False, on_epoch=True."
            )

    def _weight(self, series: Series, batch_size: Any) -> Any:
        if batch_size is not None:
            return scalar(f"{series.name}: batch_size", batch_size)
        if self.batch is None:
            return 1
        if self.samples is not None and confirms_count(self.batch, self.samples):
            return self.samples
        lengths = batch_lengths(self.batch)
        length = next(lengths, None)
        if length is None and isinstance(self.batch, np.ndarray | list | int | float):
            length = len(self.batch) if isinstance(self.batch, np.ndarray | list) else 1
        if length is None and series.on_epoch:
            raise MisconfigurationException(
                f"self.log({series.name!r}) weighs each batch by its size, but this {type(self.batch).__name__} holds "
                "no tensor to tell it from. Pass batch_size=... to self.log."
            )
        if series.total is None and series.on_epoch and any(other != length for other in lengths):
            rank_zero_warn(
                f"The tensors of a batch differ in length, so self.log takes the first one's, {length}, as the batch "
                "size. If that is wrong, pass batch_size=... to self.log."
            )
        return 1 if length is None else length

    # Publishing

    def publish(self) -> None:
        """Bring the three dicts up to date with this rank's values. It involves no other rank."""
        for key, series in self._series.items():
            if series.is_new and not self._is_epoch_over and series.on_step and series.latest is not None:
                self._show(series, "step", series.latest)
                series.is_new = False
            elif series.is_new and self._is_epoch_over and series.on_epoch:
                if self._metric_of(series) is None and series.total is not None:
                    self._epoch_values[key] = series, self._show(series, "epoch", series.epoch_value())
                elif series.metric is not None and not self._settings.strategy.ranks.is_distributed:
                    self._epoch_values[key] = series, self._show(series, "epoch", self._compute(series))
                    series.is_new = False

    def _show(self, series: Series, level: str, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            tensor = value.to(series.dtype)
        else:
            tensor = torch.scalar_tensor(value, dtype=_holding(value, series.dtype), device="cpu")
        label = series.label(level)
        if series.arguments is None and self._judged:  # a resumed run shows the saved epoch's values once more
            self._keep_judged((series.name + series.suffix, label), tensor)
        if self._set_aside is None or level == "epoch":
            self.for_callbacks[series.name + series.suffix] = self.for_callbacks[label] = tensor
        if series.logger:
            self.for_loggers[label] = tensor
        if series.prog_bar:
            self.for_progress_bar[label] = tensor
        return tensor

    def _keep_judged(self, names: tuple[str, ...], tensor: Tensor) -> None:
        for (reader, name), judged in self._judged.items():
            if name in names and judged.is_cpu and tensor.is_cpu and torch.equal(judged, tensor):
                self._judged[reader, name] = tensor

    def _compute(self, series: Series) -> Any:
        metric = self._metric_of(series)
        index = series.dataloader_idx
        with nullcontext() if index is None else self._separate.as_after_loader(metric, index):
            return self._compute_now(series, metric)

    def _compute_now(self, series: Series, metric: Any) -> Any:
        if series.stays_local:
            return scalar(series.name, compute_on_this_rank(metric))
        return scalar(series.name, metric.compute())

    def _metric_of(self, series: Series) -> Any:
        if series.metric is None and series.metric_path is not None:
            series.metric = self._settings.strategy.lightning_module.get_submodule(series.metric_path)
        return series.metric

    def _everyones(self, own: Mapping[_Key, dict[str, Any]]) -> dict[_Key, dict[int, Series]]:
        """For each name that any rank has, the series of the ranks that count for it, given this rank's states."""
        strategy = self._settings.strategy
        states = gather_without_waiting(strategy, own)
        gathered: dict[_Key, dict[int, Series]] = {}
        for rank in strategy.ranks.data_ranks if strategy.ranks.is_distributed else [0]:
            for key, state in states[rank].items():
                if state["ranks"] is None or strategy.global_rank in state["ranks"]:
                    gathered.setdefault(key, {})[rank] = Series(**state)
        return gathered

    def reduce_steps(self) -> bool:
        """Reduce the step values logged with `sync_dist` over ranks, by name. Returns whether there were any."""
        gathered = self._everyones({key: s.latest_state() for key, s in self._series.items() if s.is_unsynced})
        for key, of_ranks in gathered.items():
            parts = [(weighted(part.latest, part.latest_weight), part.latest_weight) for part in of_ranks.values()]
            merged = _merge(of_ranks, parts)
            own = self._series.setdefault(key, _merge(of_ranks, []))
            own.latest = merged.epoch_value()
            own.is_new = True
            own.is_unsynced = False
        self.has_unsynced_steps = False
        return bool(gathered)

    def reduce_epoch(self) -> None:
        """Publish the epoch's values, reduced over ranks by name. Call it again to take in what hooks then logged."""
        if not self._is_epoch_over:
            self.publish()
            self._is_epoch_over = True
            self.batch = None
            self.dataloader_idx = None
            for series in self._series.values():
                series.is_new = True
        if not self._settings.strategy.ranks.is_distributed:
            self.publish()
        else:
            own = {key: series.state_dict() for key, series in self._series.items() if series.on_epoch}
            for key, of_ranks in self._everyones(own).items():
                if any(part.is_new for part in of_ranks.values()):
                    self._reduce_over_ranks(key, of_ranks)
        for series in self._series.values():
            series.is_new = False

    def _reduce_over_ranks(self, key: _Key, of_ranks: dict[int, Series]) -> None:
        first = next(iter(of_ranks.values()))
        own = self._series.setdefault(key, _merge(of_ranks, []))
        if first.stays_local and first.metric_path is not None and self._settings.strategy.global_rank not in of_ranks:
            return
        if self._metric_of(own) is not None:
            value = self._compute(own)  # torchmetrics gathers its own state, so every rank has to come here
        else:
            if first.stays_local:
                parts = [of_ranks.get(self._settings.strategy.global_rank, first)]
            else:
                parts = list(of_ranks.values())
            merged = _merge(of_ranks, [(part.total, part.weight) for part in parts if part.total is not None])
            if merged.total is None:
                return
            value = merged.epoch_value()
        self._epoch_values[key] = own, self._show(own, "epoch", value)

    # Reading

    def step_row(self) -> dict[str, Tensor]:
        """The latest per-step values of this loader, for loggers."""
        self.publish()
        of_this_loader = (series for series in self._series.values() if series.dataloader_idx == self.dataloader_idx)
        labels = (series.label("step") for series in of_this_loader if series.on_step and series.logger)
        return {label: self.for_loggers[label] for label in labels if label in self.for_loggers}

    def epoch_row(self, *loaders: int | None) -> dict[str, Tensor]:
        """The epoch's values for loggers: all of them, or those of some loaders."""
        self.publish()
        chosen = [(series, value) for series, value in self._epoch_values.values() if series.logger]
        return {
            series.label("epoch"): value for series, value in chosen if not loaders or series.dataloader_idx in loaders
        }

    def has_on_any_rank(self, name: str) -> bool:
        """Whether a metric has been logged. All ranks have to call this."""
        self.publish()
        return self._settings.strategy.reduce_boolean_decision(name in self.for_callbacks, all=False)

    def monitored(self, name: str, user: str, strict: bool = True) -> Tensor | None:
        """A metric to decide on, the same on every rank. All ranks have to call this."""
        self.publish()
        own = self.for_callbacks.get(name)
        everyones = self._settings.strategy.ranks.all_gather_object(
            None if own is None else torch.as_tensor(own).detach().cpu()
        )
        values = [value for value in everyones if value is not None]
        if values:
            if all(torch.equal(value, values[0]) for value in values):
                return values[0]
            return torch.stack(values).mean()
        message = (
            f"{user} monitors {name!r}, which was not logged.{nearest(name, self.for_callbacks)} The metrics so far "
            f"are {sorted(self.for_callbacks)}. Call self.log({name!r}, ...), or monitor one of those."
        )
        if strict:
            raise MissingMetricError(message)
        rank_zero_warn(message, RuntimeWarning)
        return None

    def is_news(self, name: str, reader: str) -> bool:
        """Whether a metric has been logged since `reader` last asked. All ranks have to call this."""
        self.publish()
        value = self.for_callbacks.get(name)
        is_new = value is not None and self._judged.get((reader, name)) is not value  # each value is a new tensor
        if isinstance(value, Tensor):
            self._judged[reader, name] = value
        return self._settings.strategy.reduce_boolean_decision(is_new, all=False)

    def write(self, row: dict[str, Tensor], step: int, with_epoch: bool = True) -> None:
        """Send a row to the loggers. A value named `"step"` replaces the step."""
        if not row or not self._settings.loggers or self._is_sanity_check:
            return
        numbers: dict[str, float] = to_floats(row)
        if with_epoch and "step" in numbers:
            step = int(numbers.pop("step"))
        elif with_epoch:
            numbers.setdefault("epoch", self._progress.epoch)
        for logger in self._settings.loggers:
            logger.log_metrics(dict(numbers), step=step)
            logger.after_row()

    # Epochs and stages

    def start_over(self) -> None:
        """Forget the epoch's values, and reset the torchmetrics objects that were logged."""
        self.publish()
        for series in self._series.values():
            if self._metric_of(series) is not None:
                series.metric.reset()
        self._series = {}
        self._epoch_values = {}
        self._is_epoch_over = False

    def reset(self) -> None:
        """Begin a run with nothing logged."""
        self._series = {}
        self._epoch_values = {}
        self._is_epoch_over = False
        self._set_aside = None
        self.batch = self.dataloader_idx = None
        self.is_padding = False
        self.means_of_step = None
        self.clear()

    def move_to_host(self) -> None:
        """When a run is over: leave what was published on the CPU, and hold on to no batch."""
        self.batch = self.means_of_step = None
        self._judged.clear()
        for shown in (self.for_callbacks, self.for_loggers, self.for_progress_bar):
            shown.update({name: value.cpu() for name, value in shown.items() if isinstance(value, Tensor)})
        self._epoch_values = {key: (series, value.cpu()) for key, (series, value) in self._epoch_values.items()}
        for series in self._series.values():  # of an epoch that an exception broke off
            for name in ("latest", "latest_weight", "total", "weight"):
                if isinstance(value := getattr(series, name), Tensor):
                    setattr(series, name, value.item())

    def clear(self) -> None:
        """Forget what was published."""
        for shown in (self.for_callbacks, self.for_loggers, self.for_progress_bar):
            shown.clear()
        self._judged.clear()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Set the training epoch's values aside for the length of an evaluation pass."""
        self.publish()
        training = self._set_aside = self._series
        self._series = {}
        try:
            yield
            self.start_over()
        finally:
            self._series = training
            self._epoch_values = {}
            self._is_epoch_over = False
            self._set_aside = None
            self.batch = self.dataloader_idx = None
            self._separate.resume_training()
            self._separate = SeparateStates()

    def begin_loaders(self) -> None:
        """Before an evaluation pass's first batch."""
        self._separate.set_training_aside(self._metric_objects(self._set_aside or {}))

    def end_loader(self) -> None:
        """After each evaluation loader."""
        self._separate.end_loader(self._metric_objects(self._series))

    def end_loaders(self) -> None:
        """After an evaluation pass's last loader."""
        self._separate.end_loaders()

    def _metric_objects(self, logged: dict[_Key, Series]) -> list[Any]:
        return [metric for metric in map(self._metric_of, logged.values()) if metric is not None]

    def logged_in_evaluation(self) -> list[Any]:
        """The torchmetrics objects that are reset when the running evaluation pass ends."""
        if self._set_aside is None:
            return []
        return [series.metric for series in self._series.values()]

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the training epoch so far, and all that was published."""
        self.publish()
        training = self._series if self._set_aside is None else self._set_aside
        shown = (self.for_callbacks, self.for_loggers, self.for_progress_bar)
        return {
            "series": [(key, series.state_dict()) for key, series in training.items()],
            "published": [{} if self._is_sanity_check else _numbers_on_host(each) for each in shown],
            "judged": [key for key, value in self._judged.items() if value is self.for_callbacks.get(key[1])],
        }

    def load_state_dict(self, *states: dict[str, Any]) -> None:
        """Take up the state of one rank, or the sum of several."""
        self._series = {}
        self._epoch_values = {}
        self._is_epoch_over = False
        for state in states:
            for key, saved in state["series"]:
                series = Series(**saved)
                if self._series.setdefault(key, series) is not series and series.total is not None:
                    self._series[key].absorb(series.total, series.weight)
            for shown, saved in zip(
                (self.for_callbacks, self.for_loggers, self.for_progress_bar), state["published"], strict=True
            ):
                shown.update(saved)
        judged = [key for state in states for key in state.get("judged", ())]
        self._judged = {
            (reader, name): self.for_callbacks[name] for reader, name in judged if name in self.for_callbacks
        }


def _holding(value: float, dtype: torch.dtype) -> torch.dtype:
    """Float64 for a count whose last digits float32 would lose."""
    if 2**24 < abs(value) <= 2**53 and value % 1 == 0 and float(np.float32(value)) != value:
        return torch.float64
    return dtype


def _merge(of_ranks: dict[int, Series], parts: list[tuple[Any, Any]]) -> Series:
    """A series with the settings of the ranks' and the sum of `parts`."""
    merged = replace(next(iter(of_ranks.values())), latest=None, total=None, weight=0, is_new=False, is_unsynced=False)
    for total, weight in parts:
        merged.absorb(total, weight)
    return merged


def _numbers_on_host(shown: Mapping[str, Any]) -> dict[str, Tensor]:
    """User code also keeps other things in these dicts, which a checkpoint leaves out."""
    kinds = (Tensor, int, float, np.number)
    return {name: torch.as_tensor(value).detach().cpu() for name, value in shown.items() if isinstance(value, kinds)}


def to_floats(values: Mapping[str, Any]) -> dict[str, float]:
    """The values as Python numbers. Those on a device come to the host together."""
    away = {name: value.detach() for name, value in values.items() if isinstance(value, Tensor) and not value.is_cpu}
    if away:
        fetched = dict(zip(away, torch.stack(list(away.values())).tolist(), strict=True))
    else:
        fetched = {}
    return {
        name: fetched[name] if name in fetched else value.item() if isinstance(value, Tensor) else value
        for name, value in values.items()
    }
