"""Splitting a batch over replicas, and merging what they return and log into one step's worth."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..errors import MisconfigurationException
from ..integrations.loss_graph import note_tokens, tokens_of_mean
from ..integrations.torchmetrics.metric import is_metric, set_step_value, step_value
from ..utils.nesting import items_of, rebuilt


def _mapped(value: Any, function: Callable[[Any], Any], size: int | None) -> Any:
    """Apply `function` to all that has a row for each sample: arrays, and lists of `size` strings or numbers."""
    if isinstance(value, PackedSequence):
        raise MisconfigurationException("'dp' cannot split a PackedSequence. Pack the sequences inside the step.")
    if isinstance(value, Tensor | np.ndarray):
        return function(value) if value.ndim else value
    items = items_of(value)
    if isinstance(value, list | tuple) and len(value) == size and all(np.isscalar(item) for item in value):
        return function(value)
    if items:
        return rebuilt(value, {key: _mapped(item, function, size) for key, item in items.items()})
    return value


def split_batch(batch: Any, replicas: int) -> tuple[list[Any], list[int]]:
    """Cut a batch along its first dimension. Returns the parts, none of them empty, and their sizes."""
    lengths: list[int] = []
    _mapped(batch, lambda rows: lengths.append(len(rows)), None)
    count = min([replicas, *lengths]) if lengths else 1
    if count <= 1:
        return [batch], [1]

    def cut(rows: Any, index: int) -> Any:
        return rows[-(-len(rows) * index // count) : -(-len(rows) * (index + 1) // count)]

    parts = [_mapped(batch, lambda rows, i=index: cut(rows, i), lengths[0]) for index in range(count)]  # type: ignore[misc]
    return parts, [len(cut(range(lengths[0]), index)) for index in range(count)]


def _mean(values: Sequence[Any], weights: Sequence[Any]) -> Any:
    total = sum(weights)
    # The mean over a part without weight may be NaN.
    if isinstance(total, Tensor) and not total.is_cpu:  # reading these weights would make the host wait
        shares = [weight / (total + (total == 0)) for weight in weights]
        mean = sum(torch.where(share != 0, value, 0.0) * share for value, share in zip(values, shares, strict=True))
        return torch.where(total == 0, values[0], mean)
    counted = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    if counted:
        return sum(value * (weight / total) for value, weight in counted)
    return values[0]


def _extreme(of_numbers: Any, of_tensors: Any, values: Sequence[Any]) -> Any:
    is_away = all(isinstance(value, Tensor) and not value.is_cpu for value in values)  # comparing would read them
    if is_away:
        return functools.reduce(of_tensors, values)
    return of_numbers(values)


_REDUCTIONS: dict[str, Callable[[Sequence[Any]], Any]] = {
    "sum": sum,
    "max": functools.partial(_extreme, max, torch.maximum),
    "min": functools.partial(_extreme, min, torch.minimum),
}


def merge_values(values: Sequence[Any], weights: Sequence[Any], reduction: str) -> Any:
    """The weighted mean of numbers or 0-dim tensors, or their `"sum"`, `"max"` or `"min"`."""
    if reduction in _REDUCTIONS:
        return _REDUCTIONS[reduction](values)
    return _mean(values, weights)


def merge_outputs(outputs: list[Any], sizes: list[int]) -> Any:
    """Join rows in order, average floats by `sizes`, and sum integer tensors. The rest is the first replica's."""
    present = [(output, size) for output, size in zip(outputs, sizes, strict=True) if output is not None]
    if not present:
        return None
    outputs = [output for output, _ in present]
    sizes = [size for _, size in present]
    first = outputs[0]
    if isinstance(first, Tensor | np.ndarray) and first.ndim:
        if isinstance(first, Tensor):
            return torch.cat(outputs)
        return np.concatenate(outputs)
    if isinstance(first, Tensor) and not (first.is_floating_point() or first.is_complex()):
        return torch.stack(outputs).sum()
    if isinstance(first, Tensor | float | np.floating):
        return _mean(outputs, sizes)
    if isinstance(first, list) and any(_lists_samples(*pair, present) for pair in present):
        return [item for output in outputs for item in output]
    if items_of(first) is None:
        return first
    everyones = [items_of(output) or {} for output in outputs]
    keys = dict.fromkeys(key for items in everyones for key in items)
    return rebuilt(first, {key: merge_outputs([items.get(key) for items in everyones], sizes) for key in keys})


def _lists_samples(output: list[Any], size: int, everyones: list[tuple[Any, int]]) -> bool:
    """Whether a list has an item for each sample, rather than a few tensors that each have a row for each."""
    if len({len(other) for other, _ in everyones}) > 1:
        return True
    return len(output) == size and not all(isinstance(item, Tensor) and item.shape[:1] == (size,) for item in output)


def merge_training_outputs(outputs: list[Any], sizes: list[int], tokens: list[Any]) -> Any:
    """As `merge_outputs`, but losses are weighted by their `loss_weight`, or else by `tokens` if all have them."""
    losses = list(map(loss_in, outputs))
    counted = [index for index, loss in enumerate(losses) if loss is not None]
    merged = merge_outputs(outputs, sizes)
    if not counted:
        return merged
    is_weighted = isinstance(merged, Mapping) and "loss_weight" in merged
    has_tokens = not is_weighted and all(tokens[index] is not None for index in counted)
    if is_weighted:
        weights = [outputs[index]["loss_weight"] for index in counted]
    else:
        weights = [(tokens if has_tokens else sizes)[index] for index in counted]
    loss = _mean([losses[index] for index in counted], weights)
    if has_tokens:
        note_tokens(loss, torch.as_tensor(sum(weights), dtype=torch.float64))
    if not isinstance(merged, Mapping):
        return loss
    return {**merged, "loss": loss, **({"loss_weight": sum(weights)} if is_weighted else {})}


def loss_in(output: Any) -> Tensor | None:
    """The loss in what a training step has returned."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss
    return None


def tokens_of(value: Any, device: torch.device) -> Any:
    """Those of a mean cross-entropy, as a float or on the device. It is `None` for any other value."""
    tokens = tokens_of_mean(value) if isinstance(value, Tensor) and value.numel() == 1 else None
    if tokens is None:
        return None
    if tokens.is_cpu:
        return float(tokens)
    return tokens.to(device, torch.float64)


class LogRecorder:
    """Keeps one replica's calls of `log`."""

    def __init__(self) -> None:
        self.calls: dict[tuple[str, int], tuple[Any, dict[str, Any]]] = {}

    @contextmanager
    def standing_in(self, module: Any) -> Iterator[None]:
        """Take the place of the module's `log`, if it has one."""
        own = {name: value for name, value in vars(module).items() if name == "log"}

        def log(*args: Any, **kwargs: Any) -> None:
            bound = inspect.signature(type(module).log).bind(module, *args, **kwargs)
            _, name, value = bound.args[:3]
            arguments: dict[str, Any] = {"batch_size": None, **dict(list(bound.arguments.items())[3:])}
            for parameter in bound.signature.parameters.values():
                if parameter.kind is parameter.VAR_KEYWORD:
                    arguments.update(arguments.pop(parameter.name, {}))
            repeat = sum(known == name for known, _ in self.calls)
            arguments[""] = value
            if is_metric(value):
                value = step_value(value)
            self.calls[name, repeat] = (value, arguments)

        if callable(getattr(type(module), "log", None)):
            vars(module)["log"] = log
        try:
            yield
        finally:
            vars(module).pop("log", None)
            vars(module).update(own)


def replay_logs(module: Any, recorders: list[LogRecorder], sizes: list[int], device: torch.device) -> None:
    """Log each name once, with the value that the whole batch has."""
    by_name = defaultdict(list)
    tokens = defaultdict(list)
    for recorder, size in zip(recorders, sizes, strict=True):
        for key, (value, arguments) in recorder.calls.items():
            weight = size if arguments["batch_size"] is None else arguments["batch_size"]
            tokens[key].append(tokens_of(value, device) if arguments["batch_size"] is None else None)
            value, weight = (each.to(device) if isinstance(each, Tensor) else each for each in (value, weight))
            by_name[key].append((value, weight, arguments))
    for key, calls in by_name.items():
        values, weights, (arguments, *_) = zip(*calls, strict=True)
        logged = arguments.pop("")
        reduce_fx = arguments.get("reduce_fx", "mean")
        if all(isinstance(value, Tensor | int | float | np.number) for value in values):
            counts = weights if any(each is None for each in tokens[key]) else tokens[key]
            merged = merge_values(values, counts, str(getattr(reduce_fx, "__name__", reduce_fx)).lower())
            if is_metric(logged):
                set_step_value(logged, merged)
            else:
                logged = merged
        module.log(key[0], logged, **{**arguments, "batch_size": sum(weights)})
