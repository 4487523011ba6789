"""Taking a batch apart into the tensors that a graph is fed and the rest, which it is captured for."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from .guards import PLAIN
from .obstacle import Obstacle, Place

_MOST_VARIANTS = 8
_MOST_REMEMBERED = 256


class _NotAField:
    """Stands for an attribute of a dataclass that would not be moved to a device, nor copied for a graph."""


_DESCRIPTIONS: dict[type, str] = {Tensor: "sparse or nested tensor", _NotAField: "dataclass with an undeclared field"}


class Layout:
    """The parts of nested containers.

    Attributes:
        tensors: Those on the device, in order.
        shape: The containers, and each tensor's size, strides and dtype.
        constants: The other values.
        foreign: The classes of parts that are neither, and so cannot be compared.
        needs_gradient: Whether any of the tensors does.
        key: Equal for data that differs only in the values of its tensors.
    """

    __slots__ = ("_device", "constants", "foreign", "key", "needs_gradient", "shape", "tensors")

    def __init__(self, data: Any, device: torch.device) -> None:
        self.tensors: list[Tensor] = []
        self.shape: list[Any] = []
        self.constants: list[Any] = []
        self.foreign: list[str] = []
        self.needs_gradient = False
        self._device = device
        self._add(data)
        self.key = tuple(self.shape), tuple(self.constants)

    def _add(self, data: Any) -> None:
        kind = type(data)
        if kind is Tensor and data.layout == torch.strided and not data.is_nested:
            if data.device == self._device:
                self.tensors.append(data)
                self.shape.append((data.shape, data.stride(), data.dtype))
                self.needs_gradient |= data.requires_grad
            else:
                self.shape.append((data.shape, data.dtype))
                self.constants.append(tuple(data.flatten().tolist()))
            return
        if isinstance(data, list | tuple):
            self.shape.append((kind, len(data)))
            parts = data
        elif isinstance(data, Mapping):
            self.shape.append((kind, *data))
            parts = list(data.values())
        elif is_dataclass(kind):
            self.shape.append(kind)
            names = [field.name for field in fields(data)]
            extras = [each for name, each in getattr(data, "__dict__", {}).items() if name not in names]
            parts = [getattr(data, name, None) for name in names]
            parts += [each if isinstance(each, PLAIN) else _NotAField() for each in extras]
        else:
            if isinstance(data, PLAIN) and kind is not slice:
                self.shape.append(kind)
                self.constants.append(data)
            else:
                self.shape.append((kind,))
                self.foreign.append(_DESCRIPTIONS.get(kind, kind.__name__))
            return
        for part in parts:
            self._add(part)


class BatchLayouts:
    """Takes a run's batches apart, and refuses those that no graph could be fed. `place` is the line to blame."""

    def __init__(self, device: torch.device, place: Place | None) -> None:
        self._device = device
        self._place = place
        self._passed: set[tuple[Any, ...]] = set()
        self._variants: set[tuple[Any, ...]] = set()
        self._sizes: set[tuple[torch.Size, ...]] = set()

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """For each set of sizes that the batches have had, that of the largest tensor."""
        return sorted(tuple(max(sizes, key=torch.Size.numel)) for sizes in self._sizes if sizes)

    def checked(self, batch: Any) -> Layout:
        """The layout of a batch."""
        layout = Layout(batch, self._device)
        if layout.key not in self._passed or layout.needs_gradient:
            self._check(layout)
            if len(self._passed) < _MOST_REMEMBERED:
                self._passed.add(layout.key)
                self._sizes.add(tuple(tensor.shape for tensor in layout.tensors))
        return layout

    def _check(self, layout: Layout) -> None:
        advice = "Turn it into a tensor or leave it out, in the loader or in on_before_batch_transfer."
        if layout.foreign:
            raise Obstacle(f"the batch holds a {layout.foreign[0]}", advice, self._place)
        if layout.needs_gradient or any(map(_overlaps, layout.tensors)):
            advice = "Give each tensor of the batch memory of its own, as tensor.detach().contiguous() does."
            raise Obstacle("the batch holds a tensor that is expanded or needs a gradient", advice, self._place)
        self._variants.add(tuple(layout.constants))
        if len(self._variants) > _MOST_VARIANTS:
            one = self._variants.pop()
            other = self._variants.pop()
            example = next((mine for mine, theirs in zip(one, other, strict=False) if mine != theirs), one)
            cause = f"a part of the batch that is no tensor on the device keeps changing (such as {example!r:.40})"
            raise Obstacle(cause, advice, self._place)


def _overlaps(tensor: Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
