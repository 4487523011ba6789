"""Putting back what objects have counted or collected in their attributes."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..integrations.modules import BUFFERS_ATTRIBUTE
from ..integrations.pytree import tree_leaves
from ..integrations.torchmetrics.metric import is_metric

_NESTING = 3
_LARGEST_COPY = 1 << 20
_TORCH_ATTRIBUTES = set(vars(nn.Module())) - {BUFFERS_ATTRIBUTE}
_LIBRARIES = ("builtins", "fulmen", "lightning", "pytorch_lightning", "torch", "transformers", "peft", "logging")


def is_users_record(value: Any) -> bool:
    """Whether it is an object of the user's own that may count or collect, such as an `AverageMeter`."""
    if type(value).__module__.partition(".")[0] in _LIBRARIES or not hasattr(value, "__dict__"):
        return False
    return not isinstance(value, nn.Module | Tensor | type | torch.utils.data.Dataset) and not hasattr(value, "trainer")


def holds_records(value: Any) -> bool:
    """Whether it is a list of such objects."""
    return isinstance(value, list) and bool(value) and is_users_record(value[0])


@contextmanager
def undoing_attributes(module: nn.Module) -> Iterator[None]:
    """Afterwards, the module and its submodules have counted and collected nothing."""
    undo = undo_of(module.modules())
    try:
        yield
    finally:
        undo()


def undo_of(owners: Iterable[Any], shared: "Gathered | None" = None) -> Callable[[], None]:
    """A function that puts back what they count or collect from now on, but for what `shared` holds."""
    shared = shared or Gathered()
    steps = [step for owner in owners for step in _undoing(owner, shared)]

    def undo() -> None:
        for step in steps:
            step()

    return undo


class Gathered(torch.overrides.TorchFunctionMode):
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


def _undoing(owner: Any, shared: Gathered, depth: int = _NESTING) -> Iterator[Callable[[], Any]]:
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
        yield from _undoing_changes_in(value, shared, depth, is_metric(owner))


def _undoing_changes_in(value: Any, shared: Gathered, depth: int, any_size: bool) -> Iterator[Callable[[], Any]]:
    if type(value) is Tensor and value.layout == torch.strided and (any_size or value.numel() <= _LARGEST_COPY):
        tensor = value.detach().clone()
        yield lambda: shared.holds(value) or torch.equal(value, tensor) or value.data.copy_(tensor)
    elif isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _LARGEST_COPY:
        array = value.copy()
        yield lambda: np.copyto(value, array)
    elif isinstance(value, list | deque | set | dict):
        before = dict(value) if isinstance(value, dict) else list(value)
        yield lambda: _put_back(value, before, shared)
        if depth and isinstance(value, dict):
            for item in value.values():
                yield from _undoing_changes_in(item, shared, depth - 1, any_size)
        elif depth and holds_records(value):
            for item in value:
                yield from _undoing_changes_in(item, shared, depth - 1, any_size)
    elif is_metric(value):  # held by a callback or in a plain dict, so not among the submodules
        yield from _undoing(value, shared)
    elif depth and is_users_record(value):
        yield from _undoing(value, shared, depth=0)


def _put_back(value: Any, before: Any, shared: Gathered) -> None:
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
