"""Copying objects to spawned processes and back."""

import io
import pickle
import types
from typing import Any

import torch

_handed_over: list[Any] = []


def _take_handed_over(index: int) -> Any:
    return _handed_over[index]


def pack(value: Any, shared: list[Any] | None = None) -> bytes:
    """Serialise `value` with its tensors copied: ranks that shared memory would update each other's weights and sums.

    Args:
        value: What to copy.
        shared: Collects what must not be copied: queues, locks, and tensors that the user put in shared memory.
            These have to reach the process as arguments of its start.
    """

    class Pickler(pickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if shared is None or not _is_meant_to_be_shared(obj):
                return NotImplemented
            shared.append(obj)
            return _take_handed_over, (len(shared) - 1,)

    buffer = io.BytesIO()
    module = types.SimpleNamespace(Pickler=Pickler, __name__="pickle")
    torch.save(value, buffer, pickle_module=module, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def unpack(packed: bytes, shared: list[Any] | None = None, device: torch.device | None = None) -> Any:
    """The inverse of `pack`. With a `device`, the tensors that were not on the host go there."""

    def place(storage: Any, location: str) -> Any:
        is_moved = device is not None and location not in ("cpu", "meta")
        return torch.serialization.default_restore_location(storage, str(device) if is_moved else location)

    _handed_over[:] = shared or []
    return torch.load(io.BytesIO(packed), map_location=place, weights_only=False)


class ForOwnGPU:
    """Unpickles as `value`, with its CUDA tensors on the receiver's GPU. They would else open the sender's."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> Any:
        _ThroughHost(buffer := io.BytesIO()).dump(self.value)
        return pickle.loads, (buffer.getvalue(),)


class _ThroughHost(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and obj.is_cuda:
            return _on_own_gpu, (obj.detach().cpu(), obj.requires_grad)
        return NotImplemented


def _on_own_gpu(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return tensor.cuda().requires_grad_(requires_grad)


def _is_meant_to_be_shared(obj: Any) -> bool:
    if type(obj) is torch.Tensor:
        return obj.is_cpu and obj.layout == torch.strided and obj.is_shared()
    return str(type(obj).__module__).startswith("multiprocessing.")
