"""Giving an `autograd.Function` other inputs than it was called with.

No mode sees such a call, and `apply` cannot be patched: in newer versions of torch it is written in C, and programs
keep it under a name of their own. But each call makes its context in Python, before it looks up `forward`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .replacing import replacing_on_class


@contextmanager
def converting_function_inputs(
    is_chosen: Callable[[Any], bool], convert: Callable[[Tensor], Tensor], convert_back: Callable[[Tensor, Any], Tensor]
) -> Iterator[None]:
    """The context in which the functions of other libraries than torch get `convert(input)` for each chosen input.

    The gradient that they return for it becomes `convert_back(gradient, input)`.
    """

    def converted(context: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        chosen = {place: each for place, each in enumerate(tensors) if is_chosen(each)}

        def convert_gradients(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
            return tuple(
                convert_back(gradient, chosen[place]) if place in chosen and gradient is not None else gradient
                for place, gradient in enumerate(gradients)
            )

        if chosen and context is not None:
            context.register_hook(convert_gradients)
        with torch.enable_grad():  # so that `requires_grad` stays, and a second derivative finds its way
            return tuple(convert(each) if is_chosen(each) else each for each in inputs)

    def wrap(kind: Any) -> None:
        own_forward = kind.forward
        own_setup = kind.setup_context

        @functools.wraps(own_forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[0], BackwardCFunction):
                return own_forward(args[0], *converted(args[0], args[1:]), **kwargs)
            return own_forward(*converted(None, args), **kwargs)

        def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> Any:
            return own_setup(context, converted(context, inputs), output)

        stack.enter_context(replacing_on_class(kind, "forward", staticmethod(forward)))
        if own_setup is not torch.autograd.Function.setup_context:
            stack.enter_context(replacing_on_class(kind, "setup_context", staticmethod(setup_context)))

    def init_context(context: Any) -> None:
        kind = context._forward_cls
        if kind not in seen and kind.__module__.partition(".")[0] not in ("torch", "fulmen"):
            seen.add(kind)
            wrap(kind)

    seen: set[type] = set()
    with ExitStack() as stack:
        stack.enter_context(replacing_on_class(BackwardCFunction, "__init__", init_context))
        yield
