"""Intercepting torch's operators, by a mode or by a subclass of `Tensor` that has no memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .pytree import tree_leaves

__all__ = [
    "TorchDispatchMode",
    "ValuelessTensor",
    "WrapperTensor",
    "decomposed",
    "is_foreach",
    "mutates_arguments",
    "new_wrapper_tensor",
    "returns_values",
    "without_dispatch",
    "written_by",
]

_Wrapper = TypeVar("_Wrapper", bound=Tensor)


def new_wrapper_tensor(
    kind: type[_Wrapper],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    strides: Sequence[int] | None = None,
    offset: int | None = None,
) -> _Wrapper:
    """A tensor without memory. Its class has to answer every operator in `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, strides, offset, dtype=dtype, device=device)


class ValuelessTensor(Tensor):
    """The base of a wrapper tensor of which this rank has no values."""

    # Otherwise torch would turn the plain tensors that `__torch_dispatch__` returns into this class.
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @property
    def _local_tensor(self) -> Tensor:
        """An empty shard, under the name by which `local_part` asks a `DTensor`."""
        return torch.empty(0, dtype=self.dtype, device=self.device)


class WrapperTensor(Tensor):
    """The base of a wrapper tensor that can give its values. What needs them outside of torch's operators gets them."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __init__(self, *args: Any) -> None:
        pass

    def read(self) -> Tensor:
        """Its values as a plain tensor, without a gradient."""
        raise NotImplementedError

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def data_ptr(self) -> int:
        return self.read().data_ptr()

    def __dlpack__(self, **options: Any) -> Any:
        return self.read().__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.read().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())


def mutates_arguments(operator: Any) -> bool:
    """Whether an operator that `__torch_dispatch__` was given writes into one of its arguments."""
    return bool(operator._schema.is_mutable)


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that such an operator writes into."""
    written = []
    for position, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written.append(args[position] if position < len(args) else kwargs.get(argument.name))
    return [each for each in tree_leaves(written) if isinstance(each, Tensor)]


def decomposed(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run it as the operators that it is made of, or return `NotImplemented`. Outside of inference, autograd has."""
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
        return operator.decompose(*args, **kwargs)
    return NotImplemented


def without_dispatch() -> AbstractContextManager[Any]:
    """The context in which an operator acts on a wrapper tensor itself, as one that changes its shape has to."""
    context: AbstractContextManager[Any] = torch._C._DisableTorchDispatch()
    return context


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
