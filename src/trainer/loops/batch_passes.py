"""The forward and backward pass of one batch or micro-batch, under automatic optimization."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ...integrations.compiled_losses import counting_compiled_tokens
from ...integrations.gradient_masks import dropping_without_weight
from ...parallel.pipeline.stage import StageEnd
from ...step.window import EMPTY, Window
from ...utils.nesting import map_nested
from .base_step import NO_BATCH, Step
from .losses import read_loss

_NO_LOSS = Window(batches=1, absent=1)
_WITH_LOSS = Window(batches=1)


class BatchPasses:
    """`forward` and `backward` are what `Strategy.forward_backward` is given.

    Args:
        window: The accumulation window before this batch.
        planned: The batches that the window is expected to have.
        closes: Whether this is the last of its passes, after which the gradients are synced.

    Attributes:
        share: For a micro-batch, how much of its batch it covers.
        count: For a micro-batch, how many its batch has.
        padding: For a padding batch, the context that undoes its effects. Its loss is dropped.
        on_output: Is told what `training_step` has returned, while the graph of the loss is still whole.
        outputs: What `on_train_batch_end` gets.
        part: This batch's part of the window.
        loss: The loss as it counts in the window.
    """

    share = 1.0
    count = 1
    padding: Callable[[], AbstractContextManager[Any]] | None = None
    on_output: Callable[[Any], None] | None = None
    part = _NO_LOSS
    loss: Tensor | None = None

    def __init__(self, step: Step, batch_idx: int, window: Window, planned: int, closes: bool) -> None:
        self._step = step
        self._batch_idx = batch_idx
        self._window = window
        self._planned = planned
        self._closes = closes
        self._starts_window = not window.batches
        self.outputs: dict[str, Any] = {}

    def forward(self, batch: Any, fraction: float = 1.0) -> Tensor | None:
        """Returns the loss as it counts in the window. A strategy may run a `fraction` of the batch at a time."""
        step, window = self._step, self._window
        expected_losses = self._planned * self.count / fraction
        has_company = step.agreement.is_shared or expected_losses != 1 or window.batches  # in this update
        arguments = (batch, self._batch_idx) if step.takes_index else (batch,)
        outer_hook = step.metrics.hook
        step.metrics.hook = "training_step"
        output = None
        if batch is NO_BATCH:
            step.strategy.placed.sync.skip_forward()
        elif not has_company and not step.is_pipelined:
            output = step.training_step(*arguments)
        else:
            with counting_compiled_tokens(), nullcontext() if self.padding is None else self.padding():
                try:
                    output = step.training_step(*arguments)
                except StageEnd:  # the rest of it runs on later stages of a pipeline
                    output = None
        step.metrics.hook = outer_hook
        if self.on_output is not None:
            self.on_output(output)

        loss = None
        if self.padding is None:
            loss, self.outputs = read_loss(output, bool(step.hooks.backward))
        elif output is not None:
            named = output if isinstance(output, Mapping) else {"loss": output}
            self.outputs = map_nested(dict(named), Tensor, Tensor.detach)
        if loss is not None:
            accumulated = step.settings.accumulate_grad_batches
            self.outputs["loss"] = loss.detach() if accumulated == 1 else loss.detach() / accumulated

        if self._starts_window:  # only after forward, so that the step can still read the last update's gradients
            self._starts_window = False
            step.zero_grad(self._batch_idx)

        weight = None if loss is None else self.outputs.get("loss_weight")
        if has_company or weight is not None or step.weights.are_given is not False:
            loss = self._weigh(loss, weight, fraction * self.share, expected_losses)
        if loss is not None:
            self.part = _WITH_LOSS if self.part is _NO_LOSS else self.part._replace(absent=0)
            self.loss = loss
        return loss

    def _weigh(self, loss: Tensor | None, weight: Any, share: float, expected_losses: float) -> Tensor | None:
        """A rank without a loss does so too, as it can be a collective."""
        step = self._step
        if isinstance(weight, Tensor) and step.strategy.ranks.synced_gathers.waiting:
            weight = weight.cpu()  # other ranks' gradients pass through this one, so they cannot all be masked
        window = self._window.plus(self.part)
        loss, weighed = step.weights.weigh(loss, weight, window, self._planned, share, expected_losses)
        if weighed is not EMPTY:
            self.part = self.part.plus(weighed)
        return loss

    def backward(self, loss: Tensor | None, is_last: bool = True) -> None:
        """Add the loss's gradients. The step flags leave with the window's last ones."""
        step, window, part = self._step, self._window, self.part
        step.progress.in_backward = True
        sends_flags = step.agreement.is_shared and self._closes and is_last
        if sends_flags:
            has_surplus = window.surplus is not None or part.surplus is not None
            step.agreement.set_flags(int(window.absent + part.absent), has_surplus)
        weight = step.weights.weight_on_device
        if loss is None:
            if step.agreement.is_shared:
                step.send_zeros(None, sends_flags)
        elif weight is None:
            step.backward(loss, sends_flags=sends_flags)
        else:
            step.weights.weight_on_device = None
            with dropping_without_weight(loss, weight, step.module.parameters()):
                step.backward(loss, sends_flags=sends_flags)
