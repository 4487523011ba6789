"""Moving batches to a device."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from ..plugins.nesting import map_nested


class _Movable(ABC):
    """Anything with a `to` method: tensors, graphs, tokenizer outputs."""

    @abstractmethod
    def to(self, device: torch.device) -> Any: ...

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return callable(getattr(other, "to", None))


def move_data_to_device(batch: Any, device: torch.device | str) -> Any:
    """Move the tensors, and other objects with a `to` method, in any nesting of containers and dataclasses."""
    device = torch.device(device) if isinstance(device, str) else device
    return _move(batch, device)


def _move_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy to the CPU or to MPS that does not block may be read before it has arrived.
    return tensor.to(device, non_blocking=device.type == "cuda")


def _move(data: Any, device: torch.device) -> Any:
    kind = type(data)  # the usual kinds come first, as this runs at every step
    if kind is Tensor:
        return data if data.device == device else _move_tensor(data, device)
    if kind is list or kind is tuple:
        return kind([_move(item, device) for item in data])
    if kind is dict:
        return {key: _move(item, device) for key, item in data.items()}

    def move_one(item: _Movable) -> Any:
        moved = _move_tensor(item, device) if isinstance(item, Tensor) else item.to(device)
        return item if moved is None else moved  # some move themselves in place

    return map_nested(data, _Movable, move_one)
