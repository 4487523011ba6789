"""`torch.compile` and TorchScript: their wrappers, and how a module is made to run compiled."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import nn

from .replacing import replacing

_Function = TypeVar("_Function", bound=Callable[..., Any])

DYNAMO = "torch._dynamo"
"""The compiler's package. Importing it takes a second, and the first optimizer that is built does so."""

COMPILED_CHILD = "_orig_mod"
"""The name under which the wrapper that `torch.compile` returns holds the module."""

COMPILED_CALL = "_compiled_call_impl"
"""The attribute that `nn.Module.compile` sets, and that a call of the module then runs."""


def is_compiler_supported() -> bool:
    """Whether `torch.compile` works with this Python on this system."""
    return bool(importlib.import_module(DYNAMO).is_dynamo_supported())


def without_compile_wrapper(model: Any) -> Any:
    """The module inside what `torch.compile` returned, or else `model` itself."""
    wrapper_class = getattr(sys.modules.get(DYNAMO), "OptimizedModule", ())
    if isinstance(model, wrapper_class):
        return model._orig_mod
    return model


def compiled_like(module: nn.Module, wrapper: Any) -> AbstractContextManager[None]:
    """The context in which a call of the module itself runs compiled, with the options of the wrapper around it."""
    return replacing(vars(module), _compiled_call_impl=wrapper.dynamo_ctx(module._call_impl))


def compiled_in_place(module: nn.Module, options: dict[str, Any]) -> AbstractContextManager[None]:
    """The context in which a call of the module, with its hooks, runs compiled with these options."""
    return replacing(vars(module), _compiled_call_impl=torch.compile(_traceable(module._call_impl), **options))


def _traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler skips a call that starts in torch's own code, such as that of a `Sequential`, without a word."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def never_compiled(function: _Function) -> _Function:
    """As `torch.compiler.disable`, but the compiler is imported only at the first call."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


def never_a_frame(function: Callable[..., Any]) -> None:
    """The compiler may trace through it, but does not compile it, or what it calls, after a graph break."""
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def compilations() -> int:
    """How many frames the compiler has begun on in this process, each version counted."""
    converter = sys.modules.get(f"{DYNAMO}.convert_frame")
    return 0 if converter is None else int(converter.FRAME_COMPILE_COUNTER.total())


def is_jit_trace_under_way() -> bool:
    """Whether `torch.jit.trace` was called on a module. Unlike `is_tracing`, it holds while that is inspected too."""
    return torch.jit._trace._trace_module_map is not None


def is_scripted(module: nn.Module) -> bool:
    """Whether `torch.jit.script` has made the module. Such a one takes no hooks."""
    return type(module).__module__ == "torch.jit._script"
