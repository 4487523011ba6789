"""`empty_init` on a real device: initialisers are put off, and run only for weights that nothing has loaded."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

_ATTRIBUTE = "_skipped_initialiser"
_INITIALISERS = ("torch.nn.init", "transformers.initialization")  # the second swaps its own in while a model is built


class SkipInitialisers(torch.overrides.TorchFunctionMode):
    """Leaves NaN in new weights, for a model that is about to be loaded anyway."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_initialiser = getattr(func, "__module__", None) in _INITIALISERS and hasattr(nn.init, func.__name__)
        tensor = kwargs.get("tensor") if is_initialiser and not args else None
        if type(tensor) is not nn.Parameter or not tensor.is_floating_point() or kwargs.get("generator") is not None:
            return func(*args, **kwargs)  # no file has to hold a buffer
        vars(tensor)[_ATTRIBUTE] = func.__name__, {name: value for name, value in kwargs.items() if name != "tensor"}
        tensor.detach().fill_(float("nan"))
        return tensor


@torch.no_grad()
def fill_skipped(module: nn.Module, already_filled: Container[Tensor] = ()) -> None:
    """Run the initialisers that were put off, where a weight still has no values."""
    for parameter in module.parameters():
        skipped = vars(parameter).pop(_ATTRIBUTE, None)
        if skipped and parameter not in already_filled and not parameter.is_meta and (gaps := parameter.isnan()).any():
            drawn = getattr(nn.init, skipped[0])(torch.empty_like(parameter), **skipped[1])
            parameter.copy_(torch.where(gaps, drawn, parameter))
