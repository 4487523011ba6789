"""Moving batches to a device."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..utils.nesting import map_nested
from .cuda_graphs import capturing_streams, take_over

_AHEAD_BYTES = 1 << 20  # a smaller copy takes about as long as switching streams


class _Movable(ABC):
    """Anything with a `to` method: tensors, graphs, tokenizer outputs."""

    @abstractmethod
    def to(self, device: torch.device, **options: Any) -> Any: ...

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
        return take_over(tensor) if capturing_streams else tensor
    if not (is_plain and tensor.is_cpu and tensor.nbytes >= _AHEAD_BYTES) or tensor.requires_grad:
        return _move_tensor(tensor, device)
    steps = torch.cuda.current_stream(device)
    copies = _copy_stream(device)
    with torch.cuda.stream(copies):
        moved = tensor.to(device, non_blocking=True)
    steps.wait_stream(copies)
    moved.record_stream(steps)  # or else the next copy could reuse its memory while a step still reads it
    return moved


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@functools.cache
def _takes_non_blocking(method: Callable[..., Any]) -> bool:
    """Whether a `to` method names that argument, as that of a tokenizer's output does."""
    try:
        return "non_blocking" in inspect.signature(method).parameters
    except (TypeError, ValueError):  # it is built in
        return False


def _move(data: Any, device: torch.device, move_tensor: Callable[[Tensor, torch.device], Tensor]) -> Any:
    kind = type(data)  # the usual kinds come first, as this runs at every step
    if kind is Tensor:
        if move_tensor is _move_tensor and data.device == device:
            return data
        return move_tensor(data, device)
    if kind is list or kind is tuple:
        return kind([_move(item, device, move_tensor) for item in data])
    if kind is dict:
        return {key: _move(item, device, move_tensor) for key, item in data.items()}

    def move_one(item: _Movable) -> Any:
        if isinstance(item, Tensor):
            return move_tensor(item, device)
        need_not_wait = device.type == "cuda" and _takes_non_blocking(type(item).to)
        moved = item.to(device, non_blocking=True) if need_not_wait else item.to(device)
        return item if moved is None else moved  # some move themselves in place

    return map_nested(data, _Movable, move_one)
