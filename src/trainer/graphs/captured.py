"""One captured step: the memory that its graph reads and writes, and its effects on the host."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...utils.nesting import map_nested
from ..state.progress import Progress
from .cases import Case
from .host_calls import Call, HostCalls, copied
from .layout import Layout

if TYPE_CHECKING:
    from ..trainer import Trainer

_STEP_FIELDS = ("global_step", "window_batches", "window_absent", "window_weight", "window_divisor")


class CaptureFailed(Exception):
    """The step raised during a capture, which then ended in good order. Its error is the cause of this one."""


def window_inputs(progress: Progress, closes: bool) -> tuple[Any, Any]:
    """What a step computes with of its accumulation window. Only the last one needs the sum of the weights."""
    return progress.window_weight if closes else 0.0, progress.window_divisor


class CapturedStep:
    """Captures a step without taking it.

    Args:
        trainer: The Trainer.
        step: Takes a batch, and does what `AutomaticStep` does.
        batch: A batch of the layout to capture for.
        closes: Whether the step ends an accumulation window.
        parameters: All that can have a gradient.
        incoming: Those whose present gradient the step reads or adds to.
        calls: Holds back the step's calls to the host.
        case: What watching such steps has shown.
    """

    def __init__(
        self,
        trainer: Trainer,
        step: Callable[[Any], Any],
        batch: Any,
        closes: bool,
        parameters: list[Tensor],
        incoming: list[Tensor],
        calls: HostCalls,
        case: Case,
    ) -> None:
        assert trainer._graphing is not None and case.returns is not None
        returns, self._written = case.returns, sorted(case.written)
        progress = self._progress = trainer.fit_loop.progress
        self._strategy, self._calls, self._closes = trainer.strategy, calls, closes
        self._held: list[Call] = []
        self._outputs: dict[str, Any] = {}
        batch, window = map_nested((batch, window_inputs(progress, closes)), Tensor, _same_layout)
        # Aliases, as the step may reshape its batch in place, or ask for its gradient.
        self._inputs = [tensor.detach() for tensor in Layout((batch, window), trainer.strategy.root_device).tensors]
        # The graph adds to the gradients where they lie now.
        self._gradients_in = [(parameter, parameter.grad) for parameter in incoming if parameter.grad is not None]
        failures: list[Exception] = []

        def run() -> None:
            try:
                with calls.holding(returns) as self._held:
                    self._outputs = map_nested(step(batch), Tensor, Tensor.detach)
            except Exception as error:
                failures.append(error)

        before, host_state = replace(progress), self._strategy.host_state
        progress.window_weight, progress.window_divisor = window
        progress.window_absent *= closes
        try:
            self._replay = trainer._timed("cuda_graph", trainer._graphing.graphs.capture(run))
        except Exception as error:
            raise error from next(iter(failures), None)
        finally:
            self._after, self._host_state = replace(progress), self._strategy.host_state
            self._gradients_out = [(parameter, parameter.grad) for parameter in parameters]
            self._restore(before, host_state, parameters)
        if failures:
            raise CaptureFailed from failures[0]

    def _restore(self, progress: Progress, host_state: Any, parameters: list[Tensor]) -> None:
        for name in _STEP_FIELDS:
            setattr(self._progress, name, getattr(progress, name))
        self._strategy.host_state = host_state
        gradients = dict(self._gradients_in)
        for parameter in parameters:
            parameter.grad = gradients.get(parameter)

    def __call__(self, inputs: list[Tensor]) -> dict[str, Any]:
        """Take the step on the tensors of a batch and of `window_inputs`. Returns its outputs."""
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
        self._advance()
        self._calls.repeat(self._held)
        # The next replay overwrites these, and hooks may keep them.
        return {name: each.clone() if type(each) is Tensor else copied(each) for name, each in self._outputs.items()}

    def _advance(self) -> None:
        progress, after = self._progress, self._after
        self._strategy.host_state = self._host_state
        if self._closes:
            progress.global_step += 1
            progress.empty_window()
            return
        progress.window_batches += 1
        progress.window_absent += after.window_absent
        progress.window_weight = progress.window_weight + after.window_weight
        if progress.window_divisor is None and after.window_divisor is not None:
            progress.window_divisor = copied(after.window_divisor)


def _same_layout(tensor: Tensor) -> Tensor:
    """A copy with the same strides, as kernels are chosen by them."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor)
