"""Seeing each call of a torch function that is not compiled, without changing it."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .compiler import never_a_frame


class Observer(TorchFunctionMode):
    """The compiler traces through it as if it were not there."""

    def __enter__(self) -> Any:
        never_a_frame(Observer.__torch_function__)
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self.observe(getattr(func, "__name__", ""), args, kwargs, result)
        return result

    def observe(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        """After each call."""
        raise NotImplementedError
