"""Making the CPU keep the tensors that a GPU would, where torch treats the two differently."""

import functools
import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

# Of the operations that CUDA's autocast runs in float32, those that models apply to large tensors.
_IN_FLOAT32 = (
    *("layer_norm", "native_layer_norm", "group_norm", "softplus", "cosine_similarity", "logsumexp"),
    *("exp", "expm1", "log", "log1p", "log2", "log10", "pow", "reciprocal", "rsqrt"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_bilinear2d", "upsample_bicubic2d"),
)
_IN_FLOAT32_UNLESS_TOLD = ("softmax", "log_softmax", "sum", "cumsum", "prod", "cumprod")
_WIDEST_FLASH_HEAD = 256
_libraries: list[Any] = []  # a registration ends with its library


def behave_as_on_cuda() -> None:
    """Change this process for good."""
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are replaced
        _autocast_as_on_cuda(library)
        library.impl("dropout", _dropout, "AutogradCPU")
        # Not by replacing the function, by which context parallelism knows attention.
        library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
    # Optimizers then update all parameters at once, which takes temporary copies of them.
    vars(sys.modules["torch.optim.optimizer"])["_get_foreach_kernels_supported_devices"] = lambda: ["cpu"]


def _autocast_as_on_cuda(library: Any) -> None:
    on_cpu, on_cuda = (
        set(torch._C._dispatch_get_registrations_for_dispatch_key(key)) for key in ("AutocastCPU", "AutocastCUDA")
    )
    for full_name in on_cpu ^ on_cuda:
        library_name, _, name = full_name.partition("::")
        packet, _, overload = name.partition(".")
        if library_name != "aten":
            continue
        if full_name in on_cpu:
            library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
        elif packet in _IN_FLOAT32 + _IN_FLOAT32_UNLESS_TOLD:
            operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, functools.partial(_in_float32, operation), "AutocastCPU")


def _in_float32(operation: Any, *args: Any, **kwargs: Any) -> Any:
    def widened(tensor: Tensor) -> Tensor:
        if tensor.dtype in (torch.float16, torch.bfloat16):
            return tensor.float()
        return tensor

    is_told = any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        return operation(*(args if is_told else tree_map_only(Tensor, widened, args)), **kwargs)


def _dropout(tensor: Tensor, probability: float, train: bool) -> Tensor:
    """CUDA keeps a mask of one byte an element, where the CPU keeps floats."""
    if train and probability:
        return torch.native_dropout(tensor, probability, train)[0]
    return tensor


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, dropout: float = 0.0, *args: Any, **kwargs: Any
) -> Any:
    """CUDA's fused kernels keep no matrix of scores, with or without dropout. The CPU's keeps none only without."""
    attend = torch.ops.aten.scaled_dot_product_attention.default.decompose
    if _has_fused_kernel(query, key, mask):
        return attend(query, key, value, mask, 0.0, *args, **kwargs)
    with sdpa_kernel(SDPBackend.MATH):
        return attend(query, key, value, mask, dropout, *args, **kwargs)


def _has_fused_kernel(query: Tensor, key: Tensor, mask: Tensor | None) -> bool:
    """The memory-efficient kernel takes no grouped queries. Flash attention does, in a half type and with no mask."""
    if query.ndim != 4 or query.dtype == torch.float64:
        return False
    if query.size(1) == key.size(1):
        return True
    return query.element_size() == 2 and mask is None and query.size(-1) <= _WIDEST_FLASH_HEAD
