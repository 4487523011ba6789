"""Applying a function to the leaves of nested containers."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection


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
