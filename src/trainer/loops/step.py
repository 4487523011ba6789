"""One optimizer step, top to bottom: forward, scale, backward, sync, unscale, clip, update."""

import inspect
import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ...errors import MisconfigurationException
from ...integrations.compiled_losses import count_compiled_tokens
from ...integrations.direct_update import direct_update
from ...plugins.precision import Precision, ScaledPrecision
from ...step.gradients import scale_gradients
from ...step.loss_group import mean_of_all_ranks
from ...step.loss_weights import invalid_weight
from ...step.schedule import NO_BATCH
from ...step.window import EMPTY, Number, Window
from ...step.zero_weight import UpdateSkipper
from ...strategies.overrides import overrides
from ..metrics.empty_means import drop_empty_means
from ..optimizers import JointOptimizer, LightningOptimizer
from ..run.run import Run
from .base_step import Closure, MicroStep, Step, StepOutput
from .batch_passes import BatchPasses


class AutomaticStep(Step):
    """The Trainer calls backward and steps the optimizer, or several as one."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        has_several = len(run.optimizers) > 1
        if has_several and "optimizer_idx" in inspect.signature(self.module.training_step).parameters:
            raise MisconfigurationException(
                "training_step takes optimizer_idx, but automatic optimization steps all optimizers on one loss. For "
                "a loss each, set `self.automatic_optimization = False` in __init__, and step them in training_step."
            )
        self.optimizer = JointOptimizer(run.optimizers) if has_several else run.optimizers[0]
        self._wrapped = LightningOptimizer(self.optimizer, self) if has_several else self.optimizers[0]
        self.has_stock_zero_grad = getattr(self.optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad
        stock_updates = (Precision.optimizer_step, ScaledPrecision.optimizer_step)
        self.has_stock_update = type(self.precision).optimizer_step in stock_updates
        self.has_stock_update &= not overrides(self.strategy, "optimizer_step")
        # torch's own optimizers, LBFGS aside, call a closure once before all else, so they can do without.
        is_torchs = has_several or type(self.optimizer).step.__module__.startswith("torch.optim.")
        can_do_without = is_torchs and not isinstance(self.optimizer, LBFGS) and self.has_stock_update
        self._needs_closure = bool(self.hooks.optimizer_step) or not can_do_without
        if not self._needs_closure and getattr(self._optimizer_step, "__func__", None) is Precision.optimizer_step:
            self._optimizer_step = direct_update(self.optimizer, self._optimizer_step)
        self._has_own_forward_backward = overrides(self.strategy, "forward_backward")
        is_sharded = self.strategy.placed.plan.is_sharded
        has_scaler = getattr(self.precision, "scaler", None) is not None
        self._skippers = [UpdateSkipper(each, is_sharded, self._needs_closure, has_scaler) for each in run.optimizers]
        self._skipping: ExitStack | None = None
        count_compiled_tokens()

    def __call__(self, batch: Any, micro_step: MicroStep) -> Any:
        progress = self.progress
        self.metrics.means_of_step = []
        outputs, part = self.compute(batch, micro_step)
        logged, self.metrics.means_of_step = self.metrics.means_of_step, None
        if part.own_count is not None:
            drop_empty_means(logged, part.own_count)
            part = part._replace(own_count=None)
        if micro_step.is_last:
            progress.window = EMPTY
            progress.global_step += 1
        else:
            progress.window = progress.window.plus(part)
        progress.in_backward = False
        if self.weights.are_given and isinstance(part.weight, Tensor):
            self.weights.note(part)
        return outputs

    def compute(self, batch: Any, micro_step: MicroStep) -> tuple[dict[str, Any], Window]:
        """All that a batch does on the device. It counts nothing, so that a CUDA graph can stand in for it.

        Returns the outputs for hooks, and the batch's part of the window.
        """
        if not micro_step.is_last:  # DDP syncs only once the window is full. FSDP reduces in each pass.
            with self.strategy.block_backward_sync():
                outputs, part, _ = self._add_gradients(batch, micro_step)
            return outputs, part
        try:
            if self._needs_closure:
                return self._update_with_closure(batch, micro_step)
            outputs, part, _ = self._add_gradients(batch, micro_step)
            window = micro_step.window.plus(part) if micro_step.window.batches else part
            self._finish_gradients(window, micro_step.accumulation_steps)
            self._optimizer_step(self.optimizer, model=self.module, closure=None)
            return outputs, part
        finally:
            if self._skipping is not None:
                self._skipping.close()
                self._skipping = None

    def _add_gradients(self, batch: Any, micro_step: MicroStep) -> StepOutput:
        """Forward and backward. The steps that cut a batch run a schedule here."""
        passes = BatchPasses(self, batch, micro_step)
        if self._has_own_forward_backward and batch is not NO_BATCH:
            self.strategy.forward_backward(batch, passes.forward, passes.backward)
        else:
            loss = passes.forward(batch)
            passes.backward(loss)
        return StepOutput(passes.outputs, passes.part, passes.loss)

    def update(self, optimizer: Optimizer, closure: Closure | None = None, **kwargs: Any) -> Any:
        if optimizer is not self.optimizer and isinstance(self.optimizer, JointOptimizer):
            raise MisconfigurationException(
                "Under automatic optimization, several optimizers are stepped together. In optimizer_step, step the "
                "one that it is given. To step them one by one, set `self.automatic_optimization = False` in __init__."
            )
        return super().update(optimizer, closure, **kwargs)

    def zero_grad(self, batch_idx: int) -> None:
        hooks = self.hooks
        optimizer = self.optimizer
        if hooks.on_before_zero_grad:
            hooks.on_before_zero_grad(optimizer)
        if hooks.optimizer_zero_grad:
            hooks.optimizer_zero_grad(self.progress.epoch, batch_idx, optimizer)
        elif not self.has_stock_zero_grad:
            optimizer.zero_grad()
        else:  # the wrappers around torch's own cost a tenth of a small step
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

    def _finish_gradients(self, window: Window, accumulation_steps: int) -> Number | None:
        """Turn a full window's gradients into their mean over batches and ranks, unscale them, and clip them.

        Returns what they were multiplied by for the mean.
        """
        hooks = self.hooks
        optimizer = self.optimizer
        settings = self.settings
        if self.agreement.is_shared:
            without_loss, surplus = self._join_ranks(window)
        else:
            without_loss = window.without_loss
            surplus = window.surplus
        if window.divisor is not None and isinstance(window.weight, Tensor) and not self._can_skip_on_device():
            window = window._replace(weight=float(window.weight))
            if math.isnan(window.weight):
                raise invalid_weight("a loss_weight that is negative or not finite")
        factor = window.correction(accumulation_steps, without_loss, surplus)
        if factor is None:
            optimizer.zero_grad()  # with no loss at all, not even momentum or weight decay may act
        elif isinstance(factor, Tensor) or factor != 1:
            scale_gradients(self.precision.main_params(optimizer), factor)

        # Hooks and clipping need the true gradients, so this comes before both.
        self.precision.unscale_gradients(optimizer)
        if hooks.on_before_optimizer_step:
            hooks.on_before_optimizer_step(optimizer)
        if hooks.configure_gradient_clipping:
            hooks.configure_gradient_clipping(
                optimizer,
                gradient_clip_val=settings.gradient_clip_val,
                gradient_clip_algorithm=settings.gradient_clip_algorithm,
            )
        elif settings.gradient_clip_val:
            self.module.clip_gradients(optimizer)

        if window.divisor is not None and isinstance(window.weight, Tensor):  # the host does not know if it is zero
            self._skipping = ExitStack()
            for skipper in self._skippers:
                self._skipping.enter_context(skipper.unless_positive(window.weight))
        return factor

    def _can_skip_on_device(self) -> bool:
        if self.strategy.placed.plan.offloads_optimizer:
            return False
        return all(each.is_possible(self.strategy.root_device) for each in self._skippers)

    def _join_ranks(self, window: Window) -> tuple[float, Any]:
        """Wait for the other ranks' gradients and step flags. Returns their means of `without_loss` and `surplus`."""
        self.strategy.placed.sync.finish_backward()  # first, as the step flags may come in with the gradients
        self.weights.tokens.finish()
        without_loss, has_surplus = self._count_over_ranks(window)
        if not has_surplus:
            return without_loss, None
        return without_loss, mean_of_all_ranks(self.strategy, 0.0 if window.surplus is None else window.surplus)

    def _count_over_ranks(self, window: Window) -> tuple[float, bool]:
        """The ranks' mean of `without_loss`, and whether any has a `surplus`."""
        return self.agreement.read_flags()

    def _update_with_closure(self, batch: Any, micro_step: MicroStep) -> tuple[dict[str, Any], Window]:
        """The same steps for LBFGS, optimizers from elsewhere, and an overridden `optimizer_step`."""
        window = micro_step.window
        results: list[tuple[Any, Window]] = []

        def closure() -> Tensor | None:
            if results and window.batches:
                raise MisconfigurationException(
                    f"{type(self.optimizer).__name__} evaluates the loss several times a step, but the earlier batches "
                    "of an accumulation window are gone by then. Use accumulate_grad_batches=1."
                )
            with torch.enable_grad():
                outputs, part, loss = self._add_gradients(batch, micro_step)
            factor = self._finish_gradients(window.plus(part), micro_step.accumulation_steps)
            results.append((outputs, part))
            return loss if loss is None or factor is None else loss * factor  # a line search compares it with gradients

        if self.hooks.optimizer_step:
            self.hooks.optimizer_step(self.progress.epoch, micro_step.batch_idx, self._wrapped, closure)
        else:
            self.update(self.optimizer, closure)
        if not results:
            raise MisconfigurationException(
                "The closure that runs training_step and backward was never called. In optimizer_step, call "
                "optimizer.step(closure=optimizer_closure); an optimizer of your own has to call its closure."
            )
        return results[-1]
