"""Intercepting torch's operators, by a mode or by a subclass of `Tensor` that has no memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "TorchDispatchMode",
    "ValuelessTensor",
    "is_foreach",
    "mutates_arguments",
    "new_wrapper_tensor",
    "returns_values",
]

_Wrapper = TypeVar("_Wrapper", bound=Tensor)


def new_wrapper_tensor(
    kind: type[_Wrapper],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    strides: Sequence[int] | None = None,
) -> _Wrapper:
    """A tensor without memory. Its class has to answer every operator in `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)


class ValuelessTensor(Tensor):
    """The base of a wrapper tensor of which this rank has no values."""

    # Otherwise torch would turn the plain tensors that `__torch_dispatch__` returns into this class.
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @property
    def _local_tensor(self) -> Tensor:
        """An empty shard, under the name by which `local_part` asks a `DTensor`."""
        return torch.empty(0, dtype=self.dtype, device=self.device)


def mutates_arguments(operator: Any) -> bool:
    """Whether an operator that `__torch_dispatch__` was given writes into one of its arguments."""
    return bool(operator._schema.is_mutable)


def returns_values(operator: Any) -> bool:
    """Whether such an operator returns anything. Those that change a list of tensors in place do not."""
    return bool(operator._schema.returns)


def is_foreach(operator: Any) -> bool:
    """Whether such an operator does the same to each tensor of a list."""
    return bool(operator.overloadpacket.__name__.startswith("_foreach_"))


def plain_tensor_functions() -> AbstractContextManager[Any]:
    """The context in which subclasses of `Tensor` act as plain ones, and give plain results."""
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return context
