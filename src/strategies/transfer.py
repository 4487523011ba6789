"""Moving batches to a device."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..utils.nesting import map_nested

_AHEAD_BYTES = 1 << 20  # a smaller copy takes about as long as switching streams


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
    return _move(batch, device, _move_tensor)


def move_batch(batch: Any, device: torch.device) -> Any:
    """As `move_data_to_device`, but large tensors reach a GPU while it is still busy with the step before."""
    return _move(batch, device, _copy_ahead if device.type == "cuda" else _move_tensor)


def _move_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy to the CPU or to MPS that does not block may be read before it has arrived.
    return tensor.to(device, non_blocking=device.type == "cuda")


def _copy_ahead(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy on a stream of its own. The host is ahead of the device anyway, so it need not fetch any batch early."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if is_plain and tensor.device == device:
        return _take_over(tensor)
    if not (is_plain and tensor.is_cpu and tensor.nbytes >= _AHEAD_BYTES) or tensor.requires_grad:
        return _move_tensor(tensor, device)
    steps, copies = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copies):
        moved = tensor.to(device, non_blocking=True)
    steps.wait_stream(copies)
    moved.record_stream(steps)  # or else the next copy could reuse its memory while a step still reads it
    return moved


def _take_over(tensor: Tensor) -> Tensor:
    """A loader's thread works on the default stream, and under `cuda_graph` the steps do not."""
    steps, default = torch.cuda.current_stream(tensor.device), torch.cuda.default_stream(tensor.device)
    if steps != default:
        steps.wait_stream(default)
        tensor.record_stream(steps)
    return tensor


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _move(data: Any, device: torch.device, move_tensor: Callable[[Tensor, torch.device], Tensor]) -> Any:
    kind = type(data)  # the usual kinds come first, as this runs at every step
    if kind is Tensor:
        return data if move_tensor is _move_tensor and data.device == device else move_tensor(data, device)
    if kind is list or kind is tuple:
        return kind([_move(item, device, move_tensor) for item in data])
    if kind is dict:
        return {key: _move(item, device, move_tensor) for key, item in data.items()}

    def move_one(item: _Movable) -> Any:
        moved = move_tensor(item, device) if isinstance(item, Tensor) else item.to(device)
        return item if moved is None else moved  # some move themselves in place

    return map_nested(data, _Movable, move_one)
