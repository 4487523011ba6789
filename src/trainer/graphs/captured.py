"""One captured step: the memory that its graph reads and writes, and its effects on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...step.window import EMPTY, Window
from ...strategies import Strategy
from ...utils.nesting import map_nested
from .cases import Case
from .host_calls import HeldCall, HostCalls, copied
from .layout import Layout

Compute = Callable[[Any, Window], tuple[Any, Window]]
"""`AutomaticStep.compute` for one kind of step, given a batch and its window."""


class CaptureFailed(Exception):
    """The step raised during a capture, which then ended in good order. Its error is the cause of this one."""


class CapturedStep:
    """Captures a step without taking it.

    Args:
        strategy: The run's strategy.
        capture: Records a function as a graph, and returns what replays that.
        compute: What to capture.
        arguments: A batch and a window of the layout to capture for.
        parameters: All that can have a gradient.
        incoming: Those whose present gradient the step reads or adds to.
        calls: Holds back the step's calls to the host.
        case: What watching such steps has shown.
    """

    def __init__(
        self,
        strategy: Strategy,
        capture: Callable[[Callable[[], None]], Callable[[], None]],
        compute: Compute,
        arguments: tuple[Any, Window],
        parameters: list[Tensor],
        incoming: list[Tensor],
        calls: HostCalls,
        case: Case,
    ) -> None:
        assert case.returns is not None
        returns = case.returns
        self._written = sorted(case.written)
        self._placed = strategy.placed
        self._calls = calls
        self._held: list[HeldCall] = []
        self._outputs: dict[str, Any] = {}
        self._part = EMPTY
        arguments = map_nested(arguments, Tensor, _same_layout)
        # Aliases, as the step may reshape its batch in place, or ask for its gradient.
        self._inputs = [tensor.detach() for tensor in Layout(arguments, strategy.root_device).tensors]
        # The graph adds to the gradients where they lie now.
        self._gradients_in = [(parameter, parameter.grad) for parameter in incoming if parameter.grad is not None]
        failures: list[Exception] = []

        def run() -> None:
            try:
                with calls.holding(returns) as self._held:
                    self._outputs, self._part = map_nested(compute(*arguments), Tensor, Tensor.detach)
            except Exception as error:
                failures.append(error)

        host_state = self._placed.sync.host_state
        gradients = dict(self._gradients_in)
        try:
            self._replay = capture(run)
        except Exception as error:
            raise error from next(iter(failures), None)
        finally:
            self._host_state = self._placed.sync.host_state
            self._placed.sync.host_state = host_state
            self._gradients_out = [(parameter, parameter.grad) for parameter in parameters]
            for parameter in parameters:
                parameter.grad = gradients.get(parameter)
        if failures:
            raise CaptureFailed from failures[0]

    def __call__(self, inputs: list[Tensor], is_last_micro_step: bool) -> tuple[dict[str, Any], Window]:
        """Take the step on the tensors of a batch and its window. Returns what `compute` would."""
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        for parameter, gradient in self._gradients_in:
            if parameter.grad is not gradient:
                gradient.copy_(parameter.grad)  # type: ignore[arg-type]
        self._replay()
        for index in self._written:
            inputs[index].copy_(self._inputs[index])
        for parameter, result in self._gradients_out:
            if parameter.grad is not result:
                parameter.grad = result
        self._placed.sync.host_state = self._host_state
        self._calls.repeat(self._held)
        # The next replay overwrites these, and hooks and an open window keep them.
        outputs = {name: each.clone() if type(each) is Tensor else copied(each) for name, each in self._outputs.items()}
        return outputs, self._part if is_last_micro_step else copied(self._part)


def _same_layout(tensor: Tensor) -> Tensor:
    """A copy with the same strides, as kernels are chosen by them."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor)
