"""Copying a checkpoint to the host, into memory that is kept: new pages cost far more than the copying."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ...integrations.dtensor import local_part
from ...utils.nesting import map_nested
from ...utils.shards import as_part_of

Layout = tuple[torch.Size, torch.dtype]


def layout_of(tensor: Tensor) -> Layout:
    """What a buffer must share with a tensor to take its copy."""
    return tensor.shape, tensor.dtype


class HostBuffers:
    """The memory of one snapshot. Each overwrites the one before."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._buffers)

    def reserve(self, layouts: list[Layout]) -> None:
        """Have the system provide the pages now, which it does when they are first written to."""
        self._buffers = [torch.zeros(shape, dtype=dtype, device="cpu") for shape, dtype in layouts]

    def snapshot(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """A deep copy on the host."""
        found: list[Tensor] = []
        map_nested(checkpoint, Tensor, found.append)
        parts = [(tensor, local_part(tensor)) for tensor in found]
        parts = [(tensor, part) for tensor, part in parts if _is_dense(part)]
        originals = {_view_of(part): part for _, part in parts}  # tied weights are copied once
        self._fit_to(list(originals.values()))
        by_view = {
            view: buffer.copy_(part.detach()).detach()  # a new object, as `as_part_of` may put a note on it
            for (view, part), buffer in zip(originals.items(), self._buffers, strict=True)
        }
        copies = {id(tensor): as_part_of(tensor, by_view[_view_of(part)]) for tensor, part in parts}
        snapshot = copy.deepcopy(checkpoint, copies)
        if torch.cuda.is_initialized():  # tensors inside other objects were copied on a stream that is not the writer's
            torch.cuda.current_stream().synchronize()
        return snapshot

    def _fit_to(self, tensors: list[Tensor]) -> None:
        spare = defaultdict[Layout, list[Tensor]](list)
        while self._buffers:
            spare[layout_of(self._buffers[-1])].append(self._buffers.pop())
        reused = [fitting.pop() if (fitting := spare[layout_of(tensor)]) else None for tensor in tensors]
        spare.clear()  # before more is asked for
        self._buffers = [_strided_as(tensor, buffer) for tensor, buffer in zip(tensors, reused, strict=True)]


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized


def _view_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _strided_as(tensor: Tensor, buffer: Tensor | None) -> Tensor:
    """Optimizer state is loaded with the strides that it was saved with, such as channels-last."""
    if buffer is None:
        return torch.empty_like(tensor, device="cpu")
    if buffer.stride() == tensor.stride():
        return buffer
    return buffer.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
