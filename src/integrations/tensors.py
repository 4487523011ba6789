"""What a tensor knows of its memory, and kernels that have no public name."""

import torch
from torch import Tensor


def write_count(tensor: Tensor) -> int:
    """Autograd's count of the tensor's changes in place. Those made through `.data` are not counted."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    """Whether autograd takes it for a view of another tensor."""
    return tensor._is_view()


def storage_id(tensor: Tensor) -> int:
    """A number that tensors with the same storage share. Unlike `data_ptr`, it also works on the meta device."""
    address: int = tensor.untyped_storage()._cdata
    return address


def sparse_indices(tensor: Tensor) -> Tensor:
    """Those of a sparse tensor as they are stored. The public `indices` takes only a coalesced one."""
    return tensor._indices()


def sparse_values(tensor: Tensor) -> Tensor:
    """The values that go with `sparse_indices`. They share the tensor's memory."""
    return tensor._values()


def foreach_mul_(tensors: list[Tensor], factor: Tensor) -> None:
    """`mul_` for tensors on one device, in few kernels."""
    torch._foreach_mul_(tensors, factor)


def foreach_lerp_(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """`lerp_` for tensors on one device, in few kernels."""
    torch._foreach_lerp_(tensors, ends, weight)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Without a wait. If it is false, the device prints the message and runs nothing more."""
    torch._assert_async(condition, message)


def clear_cublas_workspaces() -> None:
    """Free cuBLAS's scratch memory. Its next call on each stream allocates that anew."""
    torch._C._cuda_clearCublasWorkspaces()
