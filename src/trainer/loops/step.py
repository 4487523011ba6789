"""One optimizer step, top to bottom: forward, scale, backward, sync, unscale, clip, update."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ...errors import MisconfigurationException
from ...integrations.compiled_losses import counting_compiled_tokens
from ...integrations.gradient_masks import dropping_without_weight
from ...plugins.precision import Precision, ScaledPrecision
from ...plugins.precision.updating import direct_update
from ...step.gradients import scale_gradients
from ...step.loss_group import LossGroup, mean_of_all_ranks
from ...step.loss_weights import LossWeights, invalid_weight
from ...step.window import EMPTY, Window
from ...step.zero_weight import UpdateSkipper
from ...strategies.overrides import overrides, step_function
from ..optimizers import JointOptimizer, LightningOptimizer
from ..profilers.profiler import timed
from ..run.hooks import positional_range
from ..run.run import Run
from .losses import read_loss, read_manual_output

NO_BATCH: Any = object()
"""Closes an accumulation window whose last batch never came."""

Closure = Callable[[], Any]


class Step:
    """What automatic and manual optimization share. All that can be looked up once a run is looked up here."""

    optimizer: Any = None
    """The one that automatic optimization steps."""

    def __init__(self, run: Run) -> None:
        self.settings, self.module, self.strategy, self.hooks = run.settings, run.module, run.strategy, run.hooks
        self.precision, self.metrics = run.strategy.precision_plugin, run.metrics
        self.progress, self.agreement, profiler = run.progress, run.agreement, run.settings.profiler
        group = LossGroup(self.strategy, is_pipelined=self.strategy.placed.pipeline is not None)
        self.weights = LossWeights(group, may_overflow=str(self.precision.precision).startswith("16"))
        self.optimizers = [LightningOptimizer(optimizer, self) for optimizer in run.optimizers]
        self.takes_index = positional_range(self.module.training_step)[1] > 1
        self._training_step = timed(profiler, "forward", step_function(self.strategy, "training_step"))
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

    def __call__(self, batch: Any, batch_idx: int, planned: int, closes: bool) -> Any:
        """Run one batch of a window of `planned` batches. Returns the `outputs` of `on_train_batch_end`."""
        raise NotImplementedError

    def backward(self, loss: Tensor, *args: Any, sends_flags: bool = False, **kwargs: Any) -> None:
        """Scale the loss and run its backward pass, with the hooks around that."""
        hooks = self.hooks
        loss = self.precision.pre_backward(loss, self.module)
        if hooks.on_before_backward:
            hooks.on_before_backward(loss)
        joined = self.strategy.placed.sync.join_backward(loss, sends_flags) if self.agreement.is_shared else loss
        if hooks.backward and not self._has_own_backward:
            hooks.backward(joined, *args, **kwargs)
        else:
            self._backward(joined, self.module, None, *args, **kwargs)
        self.precision.post_backward(loss, self.module)
        if hooks.on_after_backward:
            hooks.on_after_backward()

    def update(self, optimizer: Optimizer, closure: Closure | None = None, **kwargs: Any) -> Any:
        """Step an optimizer on behalf of user code."""

        def mean_loss() -> Any:  # LBFGS branches on the loss, so ranks that saw different ones would part ways
            loss = closure and closure()
            own = torch.zeros((), device=self.module.device) if loss is None else loss.detach().clone()
            return self.strategy.reduce(own)

        is_shared = closure is not None and isinstance(optimizer, LBFGS) and self.agreement.is_shared
        return self._optimizer_step(optimizer, model=self.module, closure=mean_loss if is_shared else closure, **kwargs)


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
        is_sharded, has_scaler = (
            self.strategy.placed.plan.is_sharded,
            getattr(self.precision, "scaler", None) is not None,
        )
        self._skippers = [UpdateSkipper(each, is_sharded, self._needs_closure, has_scaler) for each in run.optimizers]
        self._skipping: ExitStack | None = None

    def __call__(self, batch: Any, batch_idx: int, planned: int, closes: bool) -> Any:
        progress = self.progress
        outputs, part = self.compute(batch, batch_idx, progress.window, planned, closes)
        progress.window, progress.in_backward = EMPTY if closes else progress.window.plus(part), False
        progress.global_step += closes
        if self.weights.are_given and isinstance(part.weight, Tensor):
            self.weights.note(part)
        return outputs

    def compute(self, batch: Any, batch_idx: int, window: Window, planned: int, closes: bool) -> tuple[Any, Window]:
        """All that a batch does on the device. It counts nothing, so that a CUDA graph can stand in for it.

        Returns the outputs for hooks, and the batch's part of the window.
        """
        if not closes:
            with self.strategy.block_backward_sync():
                return self._add_gradients(batch, batch_idx, window, planned, closes)[:2]
        try:
            if self._needs_closure:
                return self._update_with_closure(batch, batch_idx, window, planned)
            outputs, part, _ = self._add_gradients(batch, batch_idx, window, planned, closes)
            self._finish_gradients(window.plus(part) if window.batches else part, planned)
            self._optimizer_step(self.optimizer, model=self.module, closure=None)
            return outputs, part
        finally:
            if self._skipping is not None:
                self._skipping.close()
                self._skipping = None

    def _add_gradients(
        self,
        batch: Any,
        batch_idx: int,
        window: Window,
        planned: int,
        closes: bool,
        share: float = 1.0,
        micro_batches: int = 1,
    ) -> tuple[Any, Window, Tensor | None]:
        """Forward and backward. Returns what `compute` does, and the loss as it counts in the window.

        `batch` may be one of that many `micro_batches`, which covers that `share` of its batch.
        """
        strategy, metrics, weights, is_shared = self.strategy, self.metrics, self.weights, self.agreement.is_shared
        outputs: dict[str, Any] = {}
        part, counted, is_first = _NO_LOSS, None, not window.batches

        def forward(piece: Any, fraction: float = 1.0) -> Tensor | None:
            nonlocal outputs, part, counted, is_first
            expected = planned * micro_batches / fraction
            has_company = is_shared or expected != 1 or window.batches  # other losses go into the update too
            if piece is NO_BATCH:
                output = strategy.placed.sync.skip_forward()  # type: ignore[func-returns-value]
            else:
                outer, metrics.hook = metrics.hook, "training_step"
                arguments = (piece, batch_idx) if self.takes_index else (piece,)
                output = self._step_in_company(*arguments) if has_company else self._training_step(*arguments)
                metrics.hook = outer
            loss, outputs = read_loss(output, bool(self.hooks.backward))
            if loss is not None:
                accumulated = self.settings.accumulate_grad_batches
                outputs["loss"] = loss.detach() if accumulated == 1 else loss.detach() / accumulated

            if is_first:  # only after forward, so that the step can still read the gradients of the update before
                is_first = False
                self._zero_grad(batch_idx)

            # A rank without a loss weighs too, as that can be a collective.
            given = None if loss is None else outputs.get("loss_weight")
            if has_company or given is not None or weights.are_given is not False:
                if isinstance(given, Tensor) and strategy.ranks.synced_gathers.waiting:
                    given = given.cpu()  # other ranks' gradients pass through this one, so they cannot all be dropped
                loss, weighed = weights.weigh(loss, given, window.plus(part), planned, fraction * share, expected)
                if weighed is not EMPTY:
                    part = part.plus(weighed)
            if loss is not None:
                part, counted = _WITH_LOSS if part is _NO_LOSS else part._replace(absent=0), loss
            return loss

        def backward(loss: Tensor | None, is_last: bool = True) -> None:
            self.progress.in_backward, sends_flags = True, is_shared and closes and is_last
            if sends_flags:
                has_surplus = window.surplus is not None or part.surplus is not None
                self.agreement.set_flags(int(window.absent + part.absent), has_surplus)
            if loss is not None and weights.weight_on_device is not None:
                weight, weights.weight_on_device = weights.weight_on_device, None
                with dropping_without_weight(loss, weight, self.module.parameters()):
                    self.backward(loss, sends_flags=sends_flags)
            elif loss is not None:
                self.backward(loss, sends_flags=sends_flags)
            elif is_shared and (zero := strategy.placed.sync.join_backward(None, sends_flags)) is not None:
                # The other ranks wait for this one's gradients, so it sends zeros.
                self._backward(self.precision.pre_backward(zero, self.module), self.module, None)

        if batch is NO_BATCH:
            backward(forward(batch))
        else:
            strategy.forward_backward(batch, forward, backward)
        return outputs, part, counted

    def _step_in_company(self, *arguments: Any) -> Any:
        """`training_step`, where its loss will be weighed against others."""
        with counting_compiled_tokens():
            return self._training_step(*arguments)

    def update(self, optimizer: Optimizer, closure: Closure | None = None, **kwargs: Any) -> Any:
        if optimizer is not self.optimizer and isinstance(self.optimizer, JointOptimizer):
            raise MisconfigurationException(
                "Under automatic optimization, several optimizers are stepped together. In optimizer_step, step the "
                "one that it is given. To step them one by one, set `self.automatic_optimization = False` in __init__."
            )
        return super().update(optimizer, closure, **kwargs)

    def _zero_grad(self, batch_idx: int) -> None:
        hooks, optimizer = self.hooks, self.optimizer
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

    def _finish_gradients(self, window: Window, planned: int) -> Any:
        """Turn a full window's gradients into their mean over batches and ranks, unscale them, and clip them."""
        hooks, optimizer, settings = self.hooks, self.optimizer, self.settings
        absent, surplus = self._join_ranks(window) if self.agreement.is_shared else (window.absent, window.surplus)
        if window.divisor is not None and isinstance(window.weight, Tensor) and not self._can_skip_on_device():
            window = window._replace(weight=float(window.weight))
            if math.isnan(window.weight):
                raise invalid_weight("a loss_weight that is negative or not finite")
        factor = window.correction(planned, absent, surplus)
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
        return all(each.is_possible(self.strategy.root_device) for each in self._skippers)

    def _join_ranks(self, window: Window) -> tuple[float, Any]:
        """Wait for the other ranks' gradients and step flags. Returns the ranks' means of `absent` and `surplus`."""
        self.strategy.placed.sync.finish_backward()  # first, as the step flags may come in with the gradients
        self.weights.tokens.finish()
        absent, has_surplus = self._count_over_ranks(window)
        if not has_surplus:
            return absent, None
        return absent, mean_of_all_ranks(self.strategy, 0.0 if window.surplus is None else window.surplus)

    def _count_over_ranks(self, window: Window) -> tuple[float, bool]:
        """The ranks' mean of `absent`, and whether any has a `surplus`."""
        return self.agreement.read_flags()

    def _update_with_closure(self, batch: Any, batch_idx: int, window: Window, planned: int) -> tuple[Any, Window]:
        """The same steps for LBFGS, optimizers from elsewhere, and an overridden `optimizer_step`."""
        results: list[tuple[Any, Window]] = []

        def closure() -> Tensor | None:
            if results and window.batches:
                raise MisconfigurationException(
                    f"{type(self.optimizer).__name__} evaluates the loss several times a step, but the earlier batches "
                    "of an accumulation window are gone by then. Use accumulate_grad_batches=1."
                )
            with torch.enable_grad():
                outputs, part, loss = self._add_gradients(batch, batch_idx, window, planned, closes=True)
            factor = self._finish_gradients(window.plus(part), planned)
            results.append((outputs, part))
            return loss if loss is None or factor is None else loss * factor  # a line search compares it with gradients

        if self.hooks.optimizer_step:
            self.hooks.optimizer_step(self.progress.epoch, batch_idx, self._wrapped, closure)
        else:
            self.update(self.optimizer, closure)
        if not results:
            raise MisconfigurationException(
                "The closure that runs training_step and backward was never called. In optimizer_step, call "
                "optimizer.step(closure=optimizer_closure); an optimizer of your own has to call its closure."
            )
        return results[-1]


_NO_LOSS, _WITH_LOSS = Window(batches=1, absent=1), Window(batches=1)


class ManualStep(Step):
    """`training_step` calls `manual_backward` and steps the optimizers itself."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.precision.caches_casts = False
        for optimizer in self.optimizers:
            optimizer._on_after_step = self._count_step

    def __call__(self, batch: Any, batch_idx: int, planned: int, closes: bool) -> Any:
        if self.agreement.is_shared:  # the step may have any number of backward passes, so the flags go apart
            self.agreement.send_flags()
        with self.precision.shared_scale():
            outer, self.metrics.hook = self.metrics.hook, "training_step"
            output = self._training_step(batch, batch_idx) if self.takes_index else self._training_step(batch)
            self.metrics.hook = outer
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
