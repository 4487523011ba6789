"""Sending nested tensors whose shapes the receiver does not know."""

import io
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...utils.placeholder import Placeholder

_HEADER_BYTES = 2048
_LENGTH_BYTES = 8


class Channel:
    """The description of a message goes from host to host, and its tensors stay on the device.

    Args:
        host_group: The ranks, over gloo.
        group: The same ranks, over the devices' backend.
    """

    def __init__(self, host_group: Any, group: Any, device: torch.device) -> None:
        self._host_group = host_group
        self._group = group
        self._device = device
        self._under_way: list[list[Any]] = []

    def send(self, message: Any, to: int) -> None:
        """Start to send it to a rank of the group."""
        self._under_way.append(
            [(dist.isend(part, group=group, group_dst=to), part) for part, group in self._parts(message)]
        )

    def wait(self, but_for: int = 0) -> None:
        """Let go of what was sent, except for the latest messages."""
        while len(self._under_way) > but_for:
            for work, _ in self._under_way.pop(0):
                work.wait()

    def receive(self, source: int) -> Any:
        """The next message from a rank of the group. Its tensors are new leaves."""
        return self._assembled(lambda part, group: dist.recv(part, group=group, group_src=source))

    def broadcast(self, message: Any, source: int) -> Any:
        """On all ranks, the message of one."""
        if self._group.rank() != source:
            return self._assembled(lambda part, group: dist.broadcast(part, group=group, group_src=source))
        for part, group in self._parts(message):
            dist.broadcast(part, group=group, group_src=source)
        return message

    def add_up(self, tensors: list[Tensor | None], likes: list[Any]) -> list[Tensor | None]:
        """Each tensor's sum over the ranks, or `None` if none has it. `likes` are shapes, dtypes and devices."""
        counts = torch.tensor([each is not None for each in tensors], dtype=torch.int64, device="cpu")
        dist.all_reduce(counts, group=self._host_group)
        totals: list[Tensor | None] = []
        for tensor, (shape, dtype, device), count in zip(tensors, likes, counts.tolist(), strict=True):
            total = None
            if count:
                total = torch.zeros(shape, dtype=dtype, device=device)
                if tensor is not None:
                    total.copy_(tensor)
                dist.all_reduce(total, group=self._host_group if total.is_cpu else self._group)
            totals.append(total)
        return totals

    def _parts(self, message: Any) -> list[tuple[Tensor, Any]]:
        places: dict[int, int] = {}
        tensors: list[Tensor] = []

        def describe(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return None
            if isinstance(value, Placeholder):
                raise value.refusal()
            if id(value) not in places:
                places[id(value)] = len(tensors)
                tensors.append(value)
            return places[id(value)], tuple(value.shape), value.dtype, value.is_cpu, value.requires_grad

        text = io.BytesIO()
        pickler = _Pickler(text)
        pickler.persistent_id = describe  # type: ignore[method-assign]
        pickler.dump(message)
        header = text.tell().to_bytes(_LENGTH_BYTES, "little") + text.getvalue()
        whole = torch.frombuffer(bytearray(header.ljust(_HEADER_BYTES, b"\0")), dtype=torch.uint8)
        parts = [(each, self._host_group) for each in (whole[:_HEADER_BYTES], whole[_HEADER_BYTES:]) if len(each)]
        return parts + [self._as_bytes(each.detach().contiguous()) for each in tensors if each.numel()]

    def _as_bytes(self, tensor: Tensor) -> tuple[Tensor, Any]:
        flat = tensor.as_strided((tensor.numel(),), (1,))  # a single number counts as contiguous with any stride
        return flat.view(torch.uint8), self._host_group if tensor.is_cpu else self._group

    def _assembled(self, fill: Any) -> Any:
        def header_part(length: int) -> bytes:
            fill(part := torch.empty(length, dtype=torch.uint8, device="cpu"), self._host_group)
            return part.numpy().tobytes()

        header = header_part(_HEADER_BYTES)
        rest = _LENGTH_BYTES + int.from_bytes(header[:_LENGTH_BYTES], "little") - _HEADER_BYTES
        tensors: list[Tensor] = []

        def build(description: Any) -> Tensor:
            place, shape, dtype, is_cpu, requires_grad = description
            if place == len(tensors):
                tensors.append(torch.empty(shape, dtype=dtype, device="cpu" if is_cpu else self._device))
                if tensors[-1].numel():
                    fill(*self._as_bytes(tensors[-1]))
                tensors[-1].requires_grad_(requires_grad)
            built: Tensor = tensors[place]
            return built

        unpickler = _Unpickler(io.BytesIO(header[_LENGTH_BYTES:] + (header_part(rest) if rest > 0 else b"")))
        unpickler.persistent_load = build  # type: ignore[method-assign]
        return unpickler.load()


class _Pickler(pickle.Pickler):
    """Unlike its base class, it takes attributes."""


class _Unpickler(pickle.Unpickler):
    """As `_Pickler`."""
