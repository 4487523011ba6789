"""Taking nested containers apart, and applying a function to their leaves."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor


class _MatchesFrozen(type):
    def __instancecheck__(cls, value: object) -> bool:
        return bool(getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False))


class _Frozen(metaclass=_MatchesFrozen):
    """Any frozen dataclass."""


def map_nested(data: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """As `apply_to_collection`, which on its own would leave the fields of a frozen dataclass as they are."""

    def convert(item: Any) -> Any:
        if isinstance(item, kind):
            return function(item)
        changed = copy.copy(item)
        for field in dataclasses.fields(item):
            if hasattr(item, field.name):
                object.__setattr__(changed, field.name, map_nested(getattr(item, field.name), kind, function))
        return changed

    return apply_to_collection(data, (kind, _Frozen), convert)


def items_of(value: Any) -> dict[Any, Any] | None:
    """What a mapping, list, tuple or dataclass holds, by key. Anything else gives `None`."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return None


def rebuilt(like: Any, items: dict[Any, Any]) -> Any:
    """The inverse of `items_of`: a container of the same class with these items."""
    if isinstance(like, list | tuple):
        if hasattr(like, "_fields"):
            return type(like)(*items.values())
        return type(like)(items.values())
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return items
    new = copy.copy(like)
    for key, item in items.items():
        (operator.setitem if isinstance(like, Mapping) else object.__setattr__)(new, key, item)
    return new


def tensors_by_place(data: Any, place: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """Each tensor in nested containers, after the keys that lead to it."""
    if isinstance(data, Tensor):
        yield place, data
    for key, item in (items_of(data) or {}).items():
        yield from tensors_by_place(item, (*place, key))
