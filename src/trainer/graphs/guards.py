"""Noticing, in microseconds, that host state is no longer what it was."""

import operator
from collections.abc import Callable, Sized
from enum import Enum
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

PLAIN = (type(None), Number, str, bytes, Enum, np.generic, torch.dtype, torch.device, range, slice, type(...))
"""Values that cannot change, so that an equal one is as good as the same."""


def is_wrapper(kind: type[Tensor]) -> bool:
    """Whether a class of tensor carries out operations itself, as a rule on other tensors that it holds."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


class _Readings:
    """Many values that one function reads, so that a single `map` reads them all."""

    def __init__(self, read: Callable[..., Any], arity: int = 1, are_numbers: bool = False) -> None:
        self._read = read
        self._are_numbers = are_numbers
        self._arguments: list[list[Any]] = [[] for _ in range(arity)]
        self._values: list[Any] = []
        self._labels: list[str] = []

    def add(self, label: str, *arguments: Any) -> None:
        self._values.append(self._read(*arguments))
        self._labels.append(label)
        for column, argument in zip(self._arguments, arguments, strict=True):
            column.append(argument)

    def change(self) -> str | None:
        now: list[Any] = []
        try:
            now.extend(map(self._read, *self._arguments))
        except LookupError:
            return self._labels[len(now)]
        if now == self._values if self._are_numbers else all(map(operator.is_, now, self._values)):
            return None
        for label, old, new in zip(self._labels, self._values, now, strict=True):
            if old is not new and not _is_equal(old, new):
                return label
        self._values = now
        return None


def _is_equal(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(_is_equal, old, new)))
    return old is new or (isinstance(old, PLAIN) and bool(old == new))


def _bare(read: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return read(tensor)


def _address(tensor: Tensor) -> int:
    """A subclass that wraps other tensors has no memory, and is guarded by those. No graph holds a sparse tensor."""
    if tensor.layout == torch.strided:
        return tensor.data_ptr()
    return 0


class Guards:
    """Values that a graph was captured under. Each has a label that names it to the user."""

    def __init__(self) -> None:
        self._sizes = _Readings(len, are_numbers=True)
        self._items = _Readings(operator.getitem, arity=2)
        self._results = _Readings(operator.methodcaller("__call__"))
        self._addresses = _Readings(Tensor.data_ptr, are_numbers=True)
        self._trainable = _Readings(operator.attrgetter("requires_grad"), are_numbers=True)
        self._attributes = _Readings(getattr, arity=2)

    def size(self, label: str, container: Sized) -> None:
        """Guard a container's length."""
        self._sizes.add(label, container)

    def item(self, label: str, container: Any, key: Any) -> None:
        """Guard which object a container holds under a key."""
        self._items.add(label, container, key)

    def attribute(self, label: str, owner: object, name: str) -> None:
        """Guard an attribute that is kept in no `__dict__`."""
        self._attributes.add(label, owner, name)

    def result(self, label: str, getter: Callable[[], Any]) -> None:
        """Guard what a function returns."""
        self._results.add(label, getter)

    def tensor(self, label: str, tensor: Tensor) -> None:
        """Guard a tensor's memory and whether it gets a gradient. Its values are free: a replay reads them anew."""
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
            self._addresses.add(f"{label}.data", tensor)
            self._trainable.add(f"{label}.requires_grad", tensor)
        else:
            self.result(f"{label}.data", partial(_bare, _address, tensor))
            self.result(f"{label}.requires_grad", partial(_bare, operator.attrgetter("requires_grad"), tensor))

    def change(self) -> str | None:
        """The label of a value that has changed, if any has."""
        return (
            self._items.change()
            or self._sizes.change()
            or self._attributes.change()
            or self._results.change()
            or self._addresses.change()
            or self._trainable.change()
        )
