"""A step may call a layer of a unit from outside that unit, as DiT does. FSDP would leave its weights sharded."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..autograd import in_backward
from .units import own_modules


class OutsideCalls:
    """Treats such a call as one of the whole unit, until the stack is closed.

    Args:
        after_gather: Is told the unit.
    """

    def __init__(self, units: Iterable[nn.Module], after_gather: Callable[[nn.Module], None], stack: ExitStack) -> None:
        self._after_gather = after_gather
        self._is_in_step = False
        self._entered: dict[nn.Module, nn.Module] = {}
        for unit in units:
            for layer in own_modules(unit):
                if layer is not unit and any(True for _ in layer.parameters()):
                    before = partial(self._before, unit)
                    stack.enter_context(layer.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                    stack.enter_context(layer.register_forward_hook(self._after, always_call=True))

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Elsewhere, as in a hook, only some ranks may be making the call."""
        self._is_in_step = True
        try:
            yield
        finally:
            self._is_in_step = False

    def _before(self, unit: Any, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._is_in_step:
            return None
        state = unit._get_fsdp_state()
        if state._training_state.name != "IDLE" or in_backward():
            return None
        arguments = state._pre_forward(unit, args, kwargs)
        self._entered[layer] = unit
        self._after_gather(unit)
        return arguments

    def _after(self, layer: nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling() or layer not in self._entered:
            return None
        unit: Any = self._entered.pop(layer)
        return unit._get_fsdp_state()._post_forward(unit, args, output)
