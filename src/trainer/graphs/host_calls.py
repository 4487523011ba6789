"""Calls of `self.log` and of torchmetrics objects. A graph cannot hold them, so they are made after each replay."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...integrations.replacing import replacing
from ...integrations.torchmetrics.metric import is_metric
from ...plugins.precision import default_dtype
from ...utils.nesting import map_nested
from ..metrics import Metrics
from ..metrics.buffer import LogBuffer, LogCall
from .obstacle import Authors, Obstacle, Place
from .trace import Trace, tensors_in

# The last one keeps the members of a `MetricCollection` that share their state up to date.
_METRIC_METHODS = ("forward", "update", "compute", "reset", "_compute_groups_create_state_ref")
_UNCHANGED = nullcontext()


class MetricResult:
    """Stands, during a capture, for the nth tensor that metrics return. It is good for `self.log` alone."""

    def __init__(self, number: int) -> None:
        self.number = number


class HeldCall(NamedTuple):
    """One call to repeat. `metric` is `None` for `self.log`."""

    metric: Any
    method: str
    hook: str | None
    dtypes: tuple[torch.dtype, torch.dtype | None]
    """The default dtype where it was made, and the one that autocast casts to."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _HandedOn(LogBuffer):
    """Puts the calls of `self.log` in one order with those of metrics."""

    def __init__(self, log: Callable[..., Any]) -> None:
        self._log = log

    def add(self, call: LogCall) -> None:
        self._log(call.name, call.value, call.batch_size, call.arguments)


class HostCalls:
    """Stands between a step and these calls: it passes them on, notes them in a trace, or holds them back."""

    def __init__(self, metrics: Metrics, authors: Authors, device: torch.device) -> None:
        self._metrics = metrics
        self._authors = authors
        self._device_type = device.type
        self._metric_objects: list[Any] = []
        self._interceptors: dict[tuple[int, str], Callable[..., Any]] = {}
        self._originals: dict[tuple[int, str], Callable[..., Any]] = {}
        self._handle: Callable[[HeldCall], Any] | None = None

    def follow(self, metric_objects: list[Any]) -> None:
        """Name the torchmetrics objects that a step can reach."""
        self._metric_objects = list({id(metric): metric for metric in metric_objects}.values())

    @contextmanager
    def passing(self, handle: Callable[[HeldCall], Any] | None = None) -> Iterator[None]:
        """Make the calls, or give them to `handle`. Compiled code finds the same interceptors either way."""
        with ExitStack() as stack:
            stack.enter_context(self._handled_by(handle))
            for metric in self._metric_objects:
                for method in filter(partial(hasattr, metric), _METRIC_METHODS):
                    key = id(metric), method
                    self._originals[key] = getattr(metric, method)
                    if key not in self._interceptors:
                        self._interceptors[key] = self._interceptor(metric, method)
                    stack.enter_context(replacing(vars(metric), **{method: self._interceptors[key]}))
            if handle is not None:
                stack.enter_context(self._metrics.buffered(_HandedOn(self._interceptor(None, "log"))))
            yield

    def _interceptor(self, metric: Any, method: str) -> Callable[..., Any]:
        def interceptor(*args: Any, **kwargs: Any) -> Any:
            kind = self._device_type
            cast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            call = HeldCall(metric, method, self._metrics.hook, (torch.get_default_dtype(), cast), args, kwargs)
            if self._handle is None:
                return self._make(call)
            return self._handle(call)

        return torch.compiler.disable(interceptor)  # type: ignore[no-any-return]

    def _make(self, call: HeldCall) -> Any:
        if call.metric is None:
            with self._metrics.buffered(None):
                return self._metrics.log(*call.args)
        with self._handled_by(None):  # a metric's methods call each other
            return self._originals[id(call.metric), call.method](*call.args, **call.kwargs)

    @contextmanager
    def _handled_by(self, handle: Callable[[HeldCall], Any] | None) -> Iterator[None]:
        outer = self._handle
        self._handle = handle
        try:
            yield
        finally:
            self._handle = outer

    @contextmanager
    def noting(self, trace: Trace) -> Iterator[Returns]:
        """Make the calls, and add them to `trace`."""
        returns = Returns(self._metric_objects)

        def note(call: HeldCall) -> Any:
            with trace.aside():
                args = call.args
                if call.metric is None:
                    args = (args[0], returns.numbers.get(id(args[1]), args[1]), *args[2:])
                trace.note(f"{'self' if call.metric is None else 'a metric'}.{call.method}", (args, call.kwargs))
                returns.given += tensors_in((args, call.kwargs))
                result = self._make(call)
                if call.metric is not None:
                    returns.add(result, self._authors.here())
                return result

        with self.passing(note):
            yield returns

    @contextmanager
    def holding(self, returns: Returns) -> Iterator[list[HeldCall]]:
        """Collect the calls without making them. `returns` is from a step that made the same ones."""
        held: list[HeldCall] = []
        placeholders = iter(returns.placeholders)

        def hold(call: HeldCall) -> Any:
            args, kwargs = copied((call.args, call.kwargs))  # the step may go on to change them in place
            held.append(call._replace(args=args, kwargs=kwargs))
            return None if call.metric is None else next(placeholders)

        with self.passing(hold):
            yield held

    def repeat(self, calls: list[HeldCall]) -> None:
        """Make calls that were held, with the values that the latest replay has left in their tensors."""
        metrics = self._metrics
        results: list[Tensor] = []
        outer = metrics.hook
        usual = torch.get_default_dtype()
        for metric, method, hook, (dtype, cast), args, kwargs in calls:
            metrics.hook = hook
            with _UNCHANGED if dtype is usual else default_dtype(dtype):
                if metric is None:
                    name, value, *rest = args
                    metrics.log(name, results[value.number] if type(value) is MetricResult else value, *rest)
                    continue
                args, kwargs = copied((args, kwargs))  # some metrics keep what they are given
                with _UNCHANGED if cast is None else torch.autocast(self._device_type, cast):
                    results += tensors_in(getattr(metric, method)(*args, **kwargs))
        metrics.hook = outer


class Returns:
    """What metrics returned during a watched step."""

    def __init__(self, metric_objects: list[Any]) -> None:
        self.numbers: dict[int, int] = {}
        self.placeholders: list[Any] = []
        self.given: list[Tensor] = []
        self._metric_objects = metric_objects
        self._tensors: list[tuple[Tensor, Place | None]] = []

    def add(self, result: Any, place: Place | None) -> None:
        """Take in the result of one call."""
        for tensor in tensors_in(result):
            self.numbers[id(tensor)] = len(self._tensors)
            self._tensors.append((tensor, place))
        self.placeholders.append(map_nested(result, Tensor, lambda tensor: MetricResult(self.numbers[id(tensor)])))

    def without_tensors(self) -> Returns:
        """What a capture needs of this."""
        self.given = []
        self._tensors = []
        return self

    def misuse(self, trace: Trace) -> Obstacle | None:
        """An obstacle if the step has computed with what only the host will have."""
        states = [state for metric in filter(is_metric, self._metric_objects) for state in metric.metric_state.values()]
        for tensor, place in [*self._tensors, *((state, None) for state in states if isinstance(state, Tensor))]:
            if trace.has_used([tensor]):
                advice = "Only give it to self.log, or use the function from torchmetrics.functional."
                return Obstacle("it computes with the result or state of a torchmetrics object", advice, place)
        return None


def copied(data: Any) -> Any:
    """Nested data with copies of its tensors, apart from autograd."""
    return map_nested(data, Tensor, lambda tensor: tensor.detach().clone())
