"""Padding batches: a rank whose data has run out keeps the others company, and forgets that it did."""

import operator
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...utils.metric_objects import is_metric
from ..run.run import Run

_NESTING = 3
_LARGEST_COPY = 1 << 20
_TORCH_ATTRIBUTES = set(vars(nn.Module())) - {"_buffers"}


@contextmanager
def padding_batch(run: Run, mutes: bool = True, undoes_counters: bool = True) -> Iterator[None]:
    """Undo what the block adds to the attributes of the module and the callbacks, and with `mutes` drop what it logs.

    Without `undoes_counters`, only the updates of torchmetrics objects are undone.
    """
    shared = _Gathered()
    undo = attribute_undo(run, shared) if undoes_counters else metric_undo(run)
    was_muted, was_filling = run.metrics.is_muted, run.strategy.filling
    with ExitStack() as stack:

        def note(gathered: Any) -> None:
            if not shared.values:
                stack.enter_context(shared)
            shared.add(gathered)

        run.metrics.is_muted, run.strategy.filling = mutes or was_muted, note
        try:
            yield
        finally:
            run.metrics.is_muted, run.strategy.filling = was_muted, was_filling
    undo()


def attribute_undo(run: Run, shared: "_Gathered | None" = None) -> Callable[[], None]:
    """A function that puts back what the module and the callbacks have counted or collected from now on."""
    return _undo_of([*run.module.modules(), *run.settings.callbacks], shared or _Gathered())


def module_undo(module: nn.Module) -> Callable[[], None]:
    """As `attribute_undo`, for the module alone."""
    return _undo_of(list(module.modules()), _Gathered())


def metric_undo(run: Run) -> Callable[[], None]:
    """As `attribute_undo`, for their torchmetrics objects alone."""
    held = [value for callback in run.settings.callbacks for value in vars(callback).values()]
    roots = [root for root in (run.module, *held) if isinstance(root, nn.Module)]
    return _undo_of([part for root in roots for part in root.modules() if is_metric(part)], _Gathered())


def _undo_of(owners: list[Any], shared: "_Gathered") -> Callable[[], None]:
    steps = [step for owner in owners for step in _undoing(owner, shared)]

    def undo() -> None:
        for step in steps:
            step()

    return undo


class _Gathered(torch.overrides.TorchFunctionMode):
    """Follows what is computed from the results of `all_gather`. That is the other ranks' real data, and stays."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[int, Any] = {}

    def add(self, result: Any) -> None:
        self.values.update(
            {id(leaf): leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor | float | np.ndarray)}
        )

    def holds(self, value: Any) -> bool:
        return bool(self.values) and any(id(leaf) in self.values for leaf in tree_leaves(value))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.holds((args, kwargs)):
            self.add(result)
        return result


def _undoing(owner: Any, shared: _Gathered) -> Iterator[Callable[[], Any]]:
    attributes = getattr(owner, "__dict__", {})
    own = {name: value for name, value in attributes.items() if name not in _TORCH_ATTRIBUTES}
    # Other attributes may be caches that the step fills once, so only those that count or collect are put back.
    counters = {
        name: value for name, value in own.items() if isinstance(value, int | float | Tensor | np.ndarray | list)
    }
    yield lambda: attributes.update(
        {name: old for name, old in counters.items() if not shared.holds(attributes.get(name))}
    )
    for value in own.values():
        yield from _undoing_changes_in(value, shared, _NESTING, is_metric(owner))


def _undoing_changes_in(value: Any, shared: _Gathered, depth: int, any_size: bool) -> Iterator[Callable[[], Any]]:
    if type(value) is Tensor and value.layout == torch.strided and (any_size or value.numel() <= _LARGEST_COPY):
        tensor = value.detach().clone()
        yield lambda: shared.holds(value) or torch.equal(value, tensor) or value.data.copy_(tensor)
    elif isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _LARGEST_COPY:
        array = value.copy()
        yield lambda: np.copyto(value, array)
    elif isinstance(value, list | deque | set | dict):
        before = dict(value) if isinstance(value, dict) else list(value)
        yield lambda: _put_back(value, before, shared)
        for item in value.values() if depth and isinstance(value, dict) else ():
            yield from _undoing_changes_in(item, shared, depth - 1, any_size)
    elif is_metric(value):  # held by a callback or in a plain dict, so not among the submodules
        yield from _undoing(value, shared)


def _put_back(value: Any, before: Any, shared: _Gathered) -> None:
    if _is_unchanged(value, before):  # it may be frozen, as the config of a diffusers model is
        return
    if isinstance(value, dict):
        kept: Any = {key: item for key, item in value.items() if shared.holds(item)}
    else:
        kept = [item for item in list(value)[len(before) :] if shared.holds(item)]
    value.clear()
    for part in (before, kept):
        (value.update if isinstance(value, dict | set) else value.extend)(part)


def _is_unchanged(value: Any, before: Any) -> bool:
    if len(value) != len(before) or not all(map(operator.is_, value, before)):
        return False
    return not isinstance(value, dict) or all(map(operator.is_, value.values(), before.values()))
