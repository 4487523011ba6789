"""Modules that the user passed through `torch.compile`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def without_compile_wrapper(model: Any) -> Any:
    """The module inside what `torch.compile` returned, or else `model` itself."""
    wrapper = getattr(sys.modules.get("torch._dynamo"), "OptimizedModule", ())  # importing it takes a second
    return model._orig_mod if isinstance(model, wrapper) else model


@contextmanager
def compiled_like(model: Any) -> Iterator[None]:
    """Inside the block, the wrapped module's calls of itself are compiled as the wrapper's would be."""
    module = without_compile_wrapper(model)
    if module is model:
        yield
        return
    before, module._compiled_call_impl = module._compiled_call_impl, model.dynamo_ctx(module._call_impl)
    try:
        yield
    finally:
        module._compiled_call_impl = before
