"""What the end of a step counts and collects happens on the last stage only. This brings it to the others."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from ...utils.elsewhere import is_on_this_rank
from ...utils.metric_objects import is_metric
from ...utils.nesting import map_nested
from ...utils.shards import is_partial

_OF_TORCH = set(vars(nn.Module())) - {"_buffers"}
_VALUES = (Tensor, np.ndarray, np.generic, int, float, str, type(None))
_NESTING = 3

Change = tuple[int, tuple[Any, ...], int | None, Any]
"""The index of a module, the keys that lead to a value, for a list the length that it had, and what is new."""


class Mirror:
    """Notes the attributes and buffers of modules, and the state of metrics, as they are when it is made."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        self._before = {(index, keys): (value, _mark(value)) for index, keys, value in self._values()}

    def _values(self) -> Iterator[tuple[int, tuple[Any, ...], Any]]:
        def visit(entries: dict[Any, Any], keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
            for key, value in entries.items():
                if not keys and key in _OF_TORCH:
                    continue
                if isinstance(value, dict) and len(keys) < _NESTING:
                    yield from visit(value, (*keys, key))
                elif isinstance(value, (*_VALUES, list)) and not is_partial(value):
                    yield (*keys, key), value

        for index, module in enumerate(self._modules):
            yield from ((index, keys, value) for keys, value in visit(vars(module), ()))

    def changes(self) -> list[Change]:
        """What has changed since."""
        found: list[Change] = []
        for index, keys, value in self._values():
            old, mark = self._before.get((index, keys), (self, None))
            # Batch norm changes its statistics without a trace.
            is_unmarked = keys[0] == "_buffers" and keys[-1] in ("running_mean", "running_var")
            if value is old and _mark(value) == mark and not is_unmarked:
                continue
            has_grown = isinstance(value, list) and isinstance(old, list) and _mark(value[: mark[0]]) == mark
            kept = mark[0] if has_grown else None
            new = value[kept:] if kept else value
            if is_metric(self._modules[index]) or _is_plain(new):
                found.append((index, keys, kept, map_nested(new, Tensor, Tensor.detach)))
        return found

    def apply(self, changes: list[Change]) -> None:
        """Make the changes of another stage here."""
        for index, (*path, key), kept, new in changes:
            holder = vars(self._modules[index])
            for part in path:
                holder = holder.setdefault(part, {})
            old = holder.get(key)
            if isinstance(old, list) and isinstance(new, list):
                old[kept or 0 :] = new
            elif path == ["_buffers"] and isinstance(old, Tensor) and getattr(new, "shape", None) == old.shape:
                old.data.copy_(new)
            else:
                holder[key] = new


def _mark(value: Any) -> Any:
    if isinstance(value, list):
        return len(value), id(value[-1]) if value else None
    return value._version if isinstance(value, Tensor) else None


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _VALUES) and is_on_this_rank(value) and not is_partial(value)
