"""Turning what the micro-batches of a batch log into what the whole batch would have logged."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...integrations.modules import clear_forward_hooks
from ...integrations.torchmetrics.metric import is_metric, set_step_value, sync_as_in_a_step
from ...parallel.replica_results import merge_values
from ...utils.nesting import tensors_by_place
from .buffer import DROPPED, LogBuffer, LogCall
from .metrics import Metrics
from .series import Series, scalar


class _MicroBatch:
    """Its number of samples, and once it has run its loss and `loss_weight`."""

    def __init__(self, samples: int) -> None:
        self.samples = samples
        self.loss: Any = None
        self.loss_weight: Any = None
        self.repeats: Counter[tuple[str | None, str]] = Counter()


class _Logged(NamedTuple):
    value: Any
    batch_size: Any
    series: Series
    micro_batch: _MicroBatch


class MicroBatchLogs(LogBuffer):
    """Holds back the calls of `self.log` while micro-batches run. Without `commit` they are dropped."""

    def __init__(self, metrics: Metrics, metric_objects: list[nn.Module]) -> None:
        self._metrics = metrics
        self._metric_objects = metric_objects
        self._micro_batch = _MicroBatch(0)
        self._calls: dict[tuple[str | None, str, int], list[_Logged]] = defaultdict(list)
        self._of_this_batch: dict[int, Any] = {}  # by id, as a metric's hash follows its state

    @contextmanager
    def holding(self) -> Iterator[None]:
        """The context of all of them. The step value of each of the torchmetrics objects will be the whole batch's."""
        with ExitStack() as stack:
            stack.enter_context(self._metrics.buffered(self))
            for metric in self._metric_objects:
                hook = torch.compiler.disable(lambda *call: self._update_twin(*call))
                stack.enter_context(metric.register_forward_hook(hook, with_kwargs=True))
            yield

    def begin_micro_batch(self, samples: int) -> None:
        self._micro_batch = _MicroBatch(samples)

    def note_loss(self, loss: Tensor, weight: Any) -> None:
        """Note the loss that `training_step` has returned, and its `loss_weight` or its tokens."""
        if weight is not None:
            self._micro_batch.loss = scalar("loss", loss)
            self._micro_batch.loss_weight = scalar("loss_weight", weight)

    def add(self, call: LogCall) -> None:
        hook, name, value, batch_size, arguments = call
        metrics = self._metrics
        micro_batch = self._micro_batch
        series = metrics.find_series(name, value, arguments)
        if series is None:
            return
        metrics.has_unsynced_steps |= series.syncs_steps  # the step flags leave before `commit`
        value = value if is_metric(value) else scalar(name, value, series.keeps_graph)
        batch_size = None if batch_size is None else scalar(f"{name}: batch_size", batch_size)
        # A name that each micro-batch logs twice is logged twice for the batch.
        micro_batch.repeats[hook, name] += 1
        repeat = micro_batch.repeats[hook, name]
        self._calls[hook, name, repeat].append(_Logged(value, batch_size, series, micro_batch))

    def _update_twin(self, metric: Any, args: Any, kwargs: Any, _: Any) -> None:
        """A score such as F1 is no mean of the parts' scores, so a copy collects the state of this batch alone."""
        if self._metrics.buffer is DROPPED:
            return
        if id(metric) not in self._of_this_batch:
            shared = {id(tensor): tensor for part in metric.modules() for _, tensor in tensors_by_place(vars(part))}
            self._of_this_batch[id(metric)] = twin = copy.deepcopy(metric, shared)
            twin.reset()
            for part in filter(is_metric, twin.modules()):
                clear_forward_hooks(part)
                sync_as_in_a_step(part)
        with torch.no_grad():
            self._of_this_batch[id(metric)].update(*args, **kwargs)

    def commit(self) -> None:
        """Log each name once, with the value of the whole batch."""
        merged = []
        for (hook, name, _), calls in self._calls.items():
            value, _, series, _ = calls[-1]
            if not is_metric(value):
                value = _merged(calls)
            elif series.on_step and id(value) in self._of_this_batch:
                set_step_value(value, self._of_this_batch[id(value)].compute())
            sizes = [call.batch_size for call in calls if call.batch_size is not None]
            merged.append(LogCall(hook, name, value, sum(sizes) if sizes else None, series.arguments or ()))
        self._metrics.commit(merged)


def _merged(calls: list[_Logged]) -> Any:
    values = [call.value for call in calls]
    reduction = calls[0].series.reduction
    if len(calls) == 1:
        return values[0]
    sizes = [call.micro_batch.samples if call.batch_size is None else call.batch_size for call in calls]
    by_samples = merge_values(values, sizes, reduction)
    if reduction != "mean" or any(call.batch_size is not None or call.micro_batch.loss is None for call in calls):
        return by_samples
    # The step's own loss is a mean over what `loss_weight` counts. On a device, telling it must not make the host wait.
    is_loss: Any = True
    for call in calls:
        is_loss = is_loss & ((call.micro_batch.loss == call.value) | (call.micro_batch.loss_weight == 0))
    by_weight = merge_values(values, [call.micro_batch.loss_weight for call in calls], reduction)
    if not isinstance(is_loss, Tensor):
        return by_weight if is_loss else by_samples
    zero = is_loss.new_zeros((), dtype=torch.float32 if is_loss.is_mps else torch.float64)
    return torch.where(is_loss, zero + by_weight, zero + by_samples)
