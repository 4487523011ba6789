"""What the end of a step counts and collects happens on the last stage only. This brings it to the others."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ...integrations.tensors import write_count
from ...integrations.torchmetrics.metric import is_metric
from ...utils.nesting import map_nested
from ...utils.placeholder import is_on_this_rank
from ...utils.shards import is_partial
from ...utils.undo import holds_records, is_users_record

_OF_TORCH = set(vars(nn.Module())) - {"_buffers"}
_VALUES = (Tensor, np.ndarray, np.generic, int, float, str, type(None))
_COLLECTIONS = (list, tuple, deque, set)
_NESTING = 3
_LARGEST_COMPARED_ARRAY = 1 << 20

Keys = tuple[Any, ...]
"""The attributes and dict keys that lead from a module to a value."""


class Change(NamedTuple):
    """A value of a module that is not as it was.

    Attributes:
        kept: For a list that has only grown, the length that it had. `new` is then what was added.
    """

    module_index: int
    keys: Keys
    kept: int | None
    new: Any


def attribute_name(keys: Keys) -> str:
    """That of the attribute or buffer which the keys lead into. A dict in it may get a new key in each step."""
    if keys[0] == "_buffers":
        return str(keys[1])
    return str(keys[0])


class Mirror:
    """Notes the attributes and buffers of modules, and the state of metrics, as they are when it is made."""

    def __init__(self, modules: list[Any]) -> None:
        self._modules = modules
        self._before = {(index, keys): (value, _mark(value)) for index, keys, value in self._values()}

    def _values(self) -> Iterator[tuple[int, Keys, Any]]:
        for index, module in enumerate(self._modules):
            own = {name: value for name, value in vars(module).items() if name not in _OF_TORCH}
            for keys, value in _values_in(own, ()):
                yield index, keys, value

    def changed(self) -> Iterator[Change]:
        """All that has changed since."""
        for index, keys, value in self._values():
            old, mark = self._before.get((index, keys), (self, None))
            # Batch norm changes its statistics without a trace.
            is_unmarked = keys[0] == "_buffers" and keys[-1] in ("running_mean", "running_var")
            if value is old and _mark(value) == mark and not is_unmarked:
                continue
            if isinstance(value, list) and isinstance(old, list):
                old_length, _ = mark
                if _mark(value[:old_length]) == mark:
                    yield Change(index, keys, old_length, value[old_length:])
                    continue
            yield Change(index, keys, None, value)

    def changes(self) -> list[Change]:
        """Those of them that can be sent to another stage."""
        found = []
        for index, keys, kept, new in self.changed():
            if not (is_metric(self._modules[index]) or is_plain(new)):
                continue
            if isinstance(new, deque):
                new = list(new)
            found.append(Change(index, keys, kept, map_nested(new, Tensor, Tensor.detach)))
        return found

    def changed_values(self, names: Mapping[nn.Module, str]) -> dict[str, Any]:
        """Copies of the `changes`, by names such as `self.counts.train`."""
        values = {}
        for index, keys, _, new in self.changes():
            name = ".".join([names[self._modules[index]], *(str(key) for key in keys if key != "_buffers")])
            copy = map_nested(map_nested(new, Tensor, Tensor.clone), np.ndarray, np.copy)
            if isinstance(copy, list | set):
                copy = copy.copy()
            values[name] = copy
        return values

    def apply(self, changes: list[Change]) -> None:
        """Make the changes of another stage here."""
        apply_changes(self._modules, changes)


def apply_changes(modules: list[Any], changes: list[Change]) -> None:
    """Make changes that a mirror of the same modules has found."""
    for index, (*path, key), kept, new in changes:
        holder = vars(modules[index])
        for part in path:
            if not isinstance(holder, defaultdict):  # which makes a missing entry in its own way
                holder.setdefault(part, {})
            holder = _entries_of(holder[part])
        old = holder.get(key)
        if isinstance(old, list) and isinstance(new, list):
            old[kept or 0 :] = new
        elif isinstance(old, deque) and isinstance(new, list):
            old.clear()
            old.extend(new)
        elif path == ["_buffers"] and isinstance(old, Tensor) and getattr(new, "shape", None) == old.shape:
            old.data.copy_(new)
        else:
            holder[key] = new


def _values_in(entries: dict[Any, Any], keys: Keys) -> Iterator[tuple[Keys, Any]]:
    for key, value in entries.items():
        if isinstance(value, (*_VALUES, *_COLLECTIONS)) and not holds_records(value):
            if not is_partial(value):
                yield (*keys, key), value
        elif len(keys) < _NESTING and (isinstance(value, dict | list) or is_users_record(value)):
            yield from _values_in(_entries_of(value), (*keys, key))


def _entries_of(value: Any) -> dict[Any, Any]:
    """Those of a dict, of a list of records, or of a record."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list):
        return dict(enumerate(value))
    attributes: dict[str, Any] = vars(value)
    return attributes


def _mark(value: Any) -> Any:
    """What tells that a value has been changed in place."""
    if isinstance(value, list):
        return len(value), [id(last) for last in value[-1:]]
    if isinstance(value, deque):  # a full one keeps its length
        return list(map(id, value))
    if isinstance(value, set):
        return len(value)
    if isinstance(value, np.ndarray) and value.size <= _LARGEST_COMPARED_ARRAY:
        return value.tobytes()
    if isinstance(value, Tensor):
        return write_count(value)
    return None


def is_plain(value: Any) -> bool:
    """Whether it can be sent to another stage."""
    if isinstance(value, dict):
        return all(map(is_plain, value.values()))
    if isinstance(value, _COLLECTIONS):
        return all(map(is_plain, value))
    return isinstance(value, _VALUES) and is_on_this_rank(value) and not is_partial(value)
