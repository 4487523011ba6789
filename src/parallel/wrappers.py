"""What the modules that wrap a user's module have in common."""

from typing import Any

from torch import nn


def runs_own_backward(module: object) -> bool:
    """Whether the module's step calls backward and updates the weights before it returns."""
    return not getattr(module, "automatic_optimization", True)


def unwrapped(module: Any) -> Any:
    """The user's module inside the wrappers of torch and of Fulmen."""
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    while isinstance(module, wrappers) or hasattr(type(module), "stands_for_module"):
        module = module.module
    return module


def call_or_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The `forward` of a wrapper through which any method is entered: the first argument may be that method."""
    if args and callable(args[0]):
        return args[0](*args[1:], **kwargs)
    return module(*args, **kwargs)
