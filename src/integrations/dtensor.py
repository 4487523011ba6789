"""The inside of torch's `DTensor`, which is slow to import and so imported on demand."""

import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .replacing import replacing

Region = tuple[slice, ...]

_READ_NUMBER = torch.ops.aten._local_scalar_dense.default


def is_sharded(value: object) -> bool:
    """Whether `value` is a `DTensor`."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(tensor: Any) -> Tensor:
    """This rank's shard of a tensor, sharing its memory. A plain tensor is its own shard."""
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def local_region(tensor: Any) -> Region:
    """Where this rank's shard lies in the full tensor."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def with_local_shard(like: Any, shard: Tensor) -> Tensor:
    """A `DTensor` laid out as `like`. The public `from_local` would move an offloaded shard to the mesh's device."""
    from torch.distributed.tensor import DTensor

    tensor_meta = like._spec.tensor_meta._replace(dtype=shard.dtype)
    spec = dataclasses.replace(like._spec, tensor_meta=tensor_meta)
    return DTensor(shard, spec, requires_grad=False)


def quiet_full_tensor(tensor: Any) -> Tensor:
    """`full_tensor`, without the advice on speed that torch logs over two dimensions, and that no user can follow."""
    logger = logging.getLogger("torch.distributed.tensor._redistribute")
    with replacing(vars(logger), disabled=True):
        full: Tensor = tensor.full_tensor()
    return full


@contextmanager
def reading_numbers_with(handler: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Iterator[None]:
    """Let `handler(operator, args, kwargs)` answer `item`, `float` and `bool` of any `DTensor`.

    All of those end in one operator, and `DTensor` looks each operator up in a table of custom handlers.
    """
    from torch.distributed.tensor import DTensor

    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    before = handlers.get(_READ_NUMBER)
    handlers[_READ_NUMBER] = handler
    try:
        yield
    finally:
        if before is None:
            handlers.pop(_READ_NUMBER, None)
        else:
            handlers[_READ_NUMBER] = before
