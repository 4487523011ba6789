"""The step under manual optimization."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..run.run import Run
from .base_step import Closure, MicroStep, Step
from .losses import read_manual_output
from .padding import padding_batch


class ManualStep(Step):
    """`training_step` calls `manual_backward` and steps the optimizers itself."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.precision.caches_casts = False
        for optimizer in self.optimizers:
            optimizer._on_after_step = self._count_step

    def __call__(self, batch: Any, micro_step: MicroStep) -> Any:
        if self.agreement.is_shared:  # the step may have any number of backward passes, so the flags go apart
            self.agreement.send_flags()
        arguments = (batch, micro_step.batch_idx) if self.takes_index else (batch,)
        padding: AbstractContextManager[None] = nullcontext()
        if micro_step.is_padding:  # `manual_backward` gives it no weight
            padding = padding_batch(self.run, drops_logs=False, undoes_counters=False)
        with padding, self.precision.shared_scale():
            outer_hook = self.metrics.hook
            self.metrics.hook = "training_step"
            output = self.training_step(*arguments)
            self.metrics.hook = outer_hook
        if self.agreement.is_shared:
            self.agreement.read_flags()
        return read_manual_output(output)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        super().backward(loss, *args, **kwargs)
        if self.agreement.is_shared and self.strategy.placed.syncs:
            self.strategy.placed.sync.finish_backward()

    def update(self, optimizer: Optimizer, closure: Closure | None = None, **kwargs: Any) -> Any:
        def with_hooks() -> Any:
            loss = closure() if closure else None
            self.precision.unscale_gradients(optimizer)
            self.hooks.on_before_optimizer_step(optimizer)
            return loss

        if closure is None:
            with_hooks()
        return super().update(optimizer, closure and with_hooks, **kwargs)

    def _count_step(self) -> None:
        self.progress.global_step += 1
