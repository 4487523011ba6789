"""Running a submodule again in the backward pass, without repeating what it did to itself."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...utils.replacing import replacing


def recomputed(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward`, and keep only its inputs for the backward pass."""
    call = functools.partial(forward, **kwargs)
    if torch.compiler.is_compiling():  # the compiler applies changes to buffers once
        return checkpoint(call, *args, use_reentrant=False)
    if not torch.is_grad_enabled():
        return call(*args)
    # All are copied, as batch norm and `.data` change them without a trace.
    buffers = {owner: _copied(owner._buffers) for owner in module.modules()}
    has_run = False

    def run(*inputs: Any) -> Any:
        nonlocal has_run
        with ExitStack() as stack:
            for owner, before in buffers.items() if has_run else ():
                stack.enter_context(replacing(owner._buffers, **_copied(before)))
                stack.enter_context(_keeping_results(vars(owner)))
            has_run = True
            return call(*inputs)

    return checkpoint(run, *args, use_reentrant=False)


def _copied(buffers: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
    return {name: None if buffer is None else buffer.detach().clone() for name, buffer in buffers.items()}


@contextmanager
def _keeping_results(attributes: dict[str, Any]) -> Iterator[None]:
    """Drop the tensors that the block assigns or appends, such as a side loss, which the next step would find."""
    before = dict(attributes)
    lengths = [(value, len(value)) for value in before.values() if isinstance(value, list)]
    try:
        yield
    finally:
        attributes.update({name: old for name, old in before.items() if isinstance(attributes.get(name), Tensor)})
        for items, length in lengths:
            items[length:] = [item for item in items[length:] if not isinstance(item, Tensor)]
