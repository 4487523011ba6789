"""What the steps of automatic and of manual optimization share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ...step.loss_group import LossGroup
from ...step.loss_weights import LossWeights
from ...step.unused_parameters import uses_other_parameters
from ...step.window import Window
from ...strategies.overrides import overrides, step_function
from ..optimizers import LightningOptimizer
from ..profilers.profiler import timed
from ..run.hooks import positional_range
from ..run.run import Run

Closure = Callable[[], Any]


class MicroStep(NamedTuple):
    """A batch's place in its accumulation window.

    Attributes:
        window: The window before this batch.
        accumulation_steps: The batches that the window is expected to have.
        is_last: Whether the update follows this batch.
        is_padding: Whether the batch is another rank's. It runs so that collectives meet, and has no weight.
    """

    batch_idx: int
    window: Window
    accumulation_steps: int
    is_last: bool
    is_padding: bool = False


class StepOutput(NamedTuple):
    """What a batch has given.

    Attributes:
        outputs: What `on_train_batch_end` gets.
        part: The batch's part of the window.
        loss: Its loss as it counts in the window, if it has one.
    """

    outputs: dict[str, Any]
    part: Window
    loss: Tensor | None


class Step:
    """All that can be looked up once a run is looked up here.

    Attributes:
        optimizer: The one that automatic optimization steps.
        training_step: The module's, through the strategy.
    """

    optimizer: Any = None

    def __init__(self, run: Run) -> None:
        self.run = run
        self.settings = run.settings
        self.module = run.module
        self.strategy = run.strategy
        self.precision = run.strategy.precision_plugin
        self.hooks = run.hooks
        self.metrics = run.metrics
        self.progress = run.progress
        self.agreement = run.agreement
        self.is_pipelined = self.strategy.placed.pipeline is not None
        profiler = run.settings.profiler
        group = LossGroup(self.strategy, self.is_pipelined)
        self.weights = LossWeights(group, may_overflow=str(self.precision.precision).startswith("16"))
        self.optimizers = [LightningOptimizer(optimizer, self) for optimizer in run.optimizers]
        self.takes_index = positional_range(self.module.training_step)[1] > 1
        self.training_step = timed(profiler, "forward", step_function(self.strategy, "training_step"))
        self._backward = timed(profiler, "backward", self.precision.backward)
        self._optimizer_step = timed(profiler, "optimizer_step", self.precision.optimizer_step)
        self._has_own_backward = overrides(self.strategy, "backward")
        if self._has_own_backward:
            self.strategy.placed.own_backward = self.hooks.backward or None
            self._backward = timed(profiler, "backward", self._backward_of_strategy)
        if overrides(self.strategy, "optimizer_step"):
            self._optimizer_step = timed(profiler, "optimizer_step", self._update_of_strategy)

    def _backward_of_strategy(self, loss: Tensor, module: Any, _: None, *args: Any, **kwargs: Any) -> None:
        self.strategy.backward(loss, self.optimizer, *args, **kwargs)

    def _update_of_strategy(self, optimizer: Optimizer, model: Any, closure: Closure | None, **kwargs: Any) -> Any:
        return self.strategy.optimizer_step(optimizer, closure or (lambda: None), **kwargs)

    def __call__(self, batch: Any, micro_step: MicroStep) -> Any:
        """Run one batch. Returns the `outputs` of `on_train_batch_end`."""
        raise NotImplementedError

    def backward(self, loss: Tensor, *args: Any, sends_flags: bool = False, **kwargs: Any) -> None:
        """Scale the loss and run its backward pass, with the hooks around that."""
        hooks = self.hooks
        loss = self.precision.pre_backward(loss, self.module)
        if hooks.on_before_backward:
            hooks.on_before_backward(loss)
        if self.agreement.is_shared:
            joined = self.strategy.placed.sync.join_backward(loss, sends_flags)
        else:
            joined = loss
        if hooks.backward and not self._has_own_backward:
            hooks.backward(joined, *args, **kwargs)
        else:
            self._backward(joined, self.module, None, *args, **kwargs)
        self.precision.post_backward(loss, self.module)
        if hooks.on_after_backward:
            hooks.on_after_backward()

    def send_zeros(self, zero: Tensor | None, sends_flags: bool) -> None:
        """The backward pass of a rank without a loss, for whose gradients the other ranks wait."""
        zero = self.strategy.placed.sync.join_backward(zero, sends_flags)
        if zero is not None:
            self._backward(self.precision.pre_backward(zero, self.module), self.module, None)

    def must_read_weight(self, loss: Tensor | None, is_first: bool) -> bool:
        """Whether a `loss_weight` on the device has to be read, rather than mask its loss. All ranks ask together."""
        return uses_other_parameters(loss, self.module, self.optimizer, self.weights.group, is_first)

    def zero_grad(self, batch_idx: int) -> None:
        """Clear the gradients at the start of a window."""
        raise NotImplementedError

    def update(self, optimizer: Optimizer, closure: Closure | None = None, **kwargs: Any) -> Any:
        """Step an optimizer on behalf of user code."""

        def mean_loss() -> Any:  # LBFGS needs a loss, and ranks that saw different ones would part ways
            loss = closure and closure()
            own = torch.zeros((), device=self.module.device) if loss is None else loss
            return self.strategy.reduce(own.detach().clone()) if self.agreement.is_shared else own

        if closure is not None and isinstance(optimizer, LBFGS):
            return self._optimizer_step(optimizer, model=self.module, closure=mean_loss, **kwargs)
        return self._optimizer_step(optimizer, model=self.module, closure=closure, **kwargs)
