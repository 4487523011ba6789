"""The forward and backward pass of one batch or micro-batch, under automatic optimization."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

from torch import Tensor

from ...integrations.checkpointed_losses import counting_checkpointed_tokens
from ...integrations.gradient_masks import dropping_without_weight
from ...parallel.pipeline.stage import StageEnd
from ...step.schedule import NO_BATCH
from ...step.window import EMPTY, Window
from ...utils.nesting import map_nested
from .base_step import MicroStep, Step
from .losses import read_loss
from .padding import padding_batch

_NO_LOSS = Window(batches=1, without_loss=1)
_WITH_LOSS = Window(batches=1)


class BatchPasses:
    """The Trainer's `Passes`: it calls `training_step` and the hooks, and weighs the loss for its window.

    Attributes:
        share: For a micro-batch, how much of its batch it covers.
        count: For a micro-batch, how many its batch has.
        drops_logs: For padding, whether what it logs is dropped too, and not only its loss.
        on_output: Is told what `training_step` has returned, while the graph of the loss is still whole.
        outputs: What `on_train_batch_end` gets.
        part: This batch's part of the window.
        loss: The loss as it counts in the window.
    """

    share = 1.0
    count = 1
    drops_logs = False
    on_output: Callable[[Any], None] | None = None
    part = _NO_LOSS
    loss: Tensor | None = None

    def __init__(self, step: Step, batch: Any, micro_step: MicroStep) -> None:
        self.batch = batch
        self.outputs: dict[str, Any] = {}
        self._step = step
        self._micro_step = micro_step
        self._starts_window = not micro_step.window.batches

    def forward(self, batch: Any, fraction: float = 1.0) -> Tensor | None:
        """Returns the loss as it counts in the window. A strategy may run a `fraction` of the batch at a time."""
        step = self._step
        batch_idx, window, accumulation_steps, _, is_padding = self._micro_step
        expected_losses = accumulation_steps * self.count / fraction
        is_only_loss = expected_losses == 1 and not window.batches and not step.agreement.is_shared
        arguments = (batch, batch_idx) if step.takes_index else (batch,)

        outer_hook = step.metrics.hook
        step.metrics.hook = "training_step"
        output = None
        if batch is NO_BATCH:
            step.strategy.placed.sync.skip_forward()
        elif is_only_loss and not step.is_pipelined:  # the usual case pays for none of what the next one needs
            output = step.training_step(*arguments)
        else:
            padding = padding_batch(step.run, self.drops_logs) if is_padding else nullcontext()
            with counting_checkpointed_tokens(), padding, suppress(StageEnd):  # the rest runs on later stages
                output = step.training_step(*arguments)
        step.metrics.hook = outer_hook
        if self.on_output is not None:
            self.on_output(output)

        if is_padding:
            loss = None
            self.outputs = _outputs_of_padding(output)
        else:
            loss, self.outputs = read_loss(output, bool(step.hooks.backward))
        if loss is not None:
            accumulated = step.settings.accumulate_grad_batches
            self.outputs["loss"] = loss.detach() if accumulated == 1 else loss.detach() / accumulated

        if self._starts_window:  # only after forward, so that the step can still read the last update's gradients
            self._starts_window = False
            step.zero_grad(batch_idx)

        weight = None if loss is None else self.outputs.get("loss_weight")
        if not is_only_loss or weight is not None or step.weights.are_given is not False:
            loss = self._weigh(loss, weight, fraction * self.share, expected_losses)
        if loss is not None:
            self.part = _WITH_LOSS if self.part is _NO_LOSS else self.part._replace(without_loss=0)
            self.loss = loss
        return loss

    def _weigh(self, loss: Tensor | None, weight: Any, share: float, expected_losses: float) -> Tensor | None:
        """A rank without a loss does so too, as it can be a collective."""
        step = self._step
        if isinstance(weight, Tensor) and step.strategy.ranks.synced_gathers.waiting:
            weight = weight.cpu()  # other ranks' gradients pass through this one, so they cannot all be masked
        window = self._micro_step.window.plus(self.part)
        accumulation_steps = self._micro_step.accumulation_steps
        loss, weighed = step.weights.weigh(loss, weight, window, accumulation_steps, share, expected_losses)
        if weighed is not EMPTY:
            self.part = self.part.plus(weighed)
        if isinstance(weighed.weight, Tensor):
            needs_reading = step.must_read_weight(loss, is_first=window.divisor is None)
        else:  # `dp` has read this weight for the same reason
            needs_reading = isinstance(window.weight, Tensor) and step.strategy.placed.plan.replica_devices is not None
        return self._unless_only_zeros(loss, window) if needs_reading else loss

    def _unless_only_zeros(self, loss: Tensor | None, window: Window) -> Tensor | None:
        """Read the weights on the device, and drop the loss, or the gradients so far, if they have none."""
        step = self._step
        is_first = window.divisor is None
        if not (is_first or window.weight > 0 or step.progress.window.weight > 0):  # a CUDA graph's window has none
            step.optimizer.zero_grad()
            step.strategy.placed.sync.forget_gradients()
        own = step.weights.weight_on_device
        return loss if own is None or own > 0 else None

    def backward(self, loss: Tensor | None, is_last: bool = True) -> None:
        """Add the loss's gradients. The step flags leave with the window's last ones."""
        step = self._step
        step.progress.in_backward = True
        sends_flags = step.agreement.is_shared and self._micro_step.is_last and is_last
        if sends_flags:
            window = self._micro_step.window
            has_surplus = window.surplus is not None or self.part.surplus is not None
            step.agreement.set_flags(int(window.without_loss + self.part.without_loss), has_surplus)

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


def _outputs_of_padding(output: Any) -> dict[str, Any]:
    if output is None:
        return {}
    named = dict(output) if isinstance(output, Mapping) else {"loss": output}
    return map_nested(named, Tensor, Tensor.detach)  # type: ignore[no-any-return]
