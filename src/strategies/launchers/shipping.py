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


def unpack(packed: bytes, shared: list[Any] | None = None, map_location: str | None = None) -> Any:
    """The inverse of `pack`."""
    _handed_over[:] = shared or []
    return torch.load(io.BytesIO(packed), map_location=map_location, weights_only=False)


def _is_meant_to_be_shared(obj: Any) -> bool:
    if type(obj) is torch.Tensor:
        return obj.is_cpu and obj.layout == torch.strided and obj.is_shared()
    return str(type(obj).__module__).startswith("multiprocessing.")
