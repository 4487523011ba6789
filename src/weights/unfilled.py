"""`empty_init` on a real device: initialisers are put off, and run only for weights that nothing has loaded."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations.pytree import tree_leaves

_ATTRIBUTE = "_skipped_initialiser"
_INITIALISERS = ("torch.nn.init", "transformers.initialization")  # the second swaps its own in while a model is built
# What needs none of a weight's values.
_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "is_meta", "is_cuda", "is_cpu", "is_sparse"),
    *("requires_grad", "is_leaf", "grad", "grad_fn", "is_quantized", "is_nested", "itemsize", "nbytes", "_version"),
)
_METHODS = (
    *("size", "dim", "numel", "nelement", "__len__", "__hash__", "is_floating_point", "is_complex", "requires_grad_"),
    *("element_size", "stride", "is_contiguous", "get_device", "empty_like", "zeros_like", "ones_like", "__repr__"),
)
_OVERWRITING = ("copy_", "fill_", "zero_")


class SkipInitialisers(torch.overrides.TorchFunctionMode):
    """Leaves NaN in new weights, for a model that is about to be loaded anyway.

    A weight that the constructor goes on to read or change is initialised then.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_initialiser = getattr(func, "__module__", None) in _INITIALISERS and hasattr(nn.init, name)
        tensor = kwargs.get("tensor") if is_initialiser and not args else None
        if type(tensor) is nn.Parameter and tensor.is_floating_point() and kwargs.get("generator") is None:
            vars(tensor)[_ATTRIBUTE] = name, {key: value for key, value in kwargs.items() if key != "tensor"}
            tensor.detach().fill_(float("nan"))
            return tensor
        if name in _OVERWRITING and args and type(args[0]) is nn.Parameter:
            vars(args[0]).pop(_ATTRIBUTE, None)
        if needs_values(func):
            for each in tree_leaves((args, kwargs)):
                if type(each) is nn.Parameter:
                    _fill(each)
        return func(*args, **kwargs)  # no file has to hold a buffer


def needs_values(func: Any) -> bool:
    """Whether a torch function may read or change the values of the tensors that it is given."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "") not in _PROPERTIES
    return name not in _METHODS


def forget_skipped(tensors: Iterable[Tensor]) -> None:
    """For weights that are about to be loaded."""
    for tensor in tensors:
        vars(tensor).pop(_ATTRIBUTE, None)


def fill_skipped(module: nn.Module) -> None:
    """Run the initialisers that were put off, where a weight still has no values."""
    for parameter in module.parameters():
        _fill(parameter)


@torch.no_grad()
def _fill(parameter: Tensor) -> None:
    skipped = vars(parameter).pop(_ATTRIBUTE, None)
    if skipped and not parameter.is_meta and (gaps := parameter.isnan()).any():
        drawn = getattr(nn.init, skipped[0])(torch.empty_like(parameter), **skipped[1])
        parameter.copy_(torch.where(gaps, drawn, parameter))
