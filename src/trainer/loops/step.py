"""One training step: forward, scale, backward, unscale, clip, step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ...errors import MisconfigurationException
from ...plugins.precision import Precision, ScaledPrecision
from ..metrics.series import scalar
from ..optimizers import LightningOptimizer
from ..run.agreement import Slot
from ..run.hooks import positional_range

if TYPE_CHECKING:
    from ..trainer import Trainer

NO_BATCH: Any = object()
"""Closes an accumulation window whose last batch never came."""

Closure = Callable[[], Any]


class Step:
    """What automatic and manual optimization share. All that can be looked up once a run is looked up here."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.module, self.strategy = trainer, trainer.lightning_module, trainer.strategy
        self.precision, self.hooks, self.metrics = trainer.precision_plugin, trainer._hooks, trainer._metrics
        self.progress, self.agreement = trainer.fit_loop.progress, trainer._agreement
        self._is_weighted: bool | None = None
        self._takes_index = positional_range(self.module.training_step)[1] > 1
        self._training_step = trainer._timed("forward", self.strategy.training_step)
        self._backward = trainer._timed("backward", self.precision.backward)
        self._optimizer_step = trainer._timed("optimizer_step", self.precision.optimizer_step)

    def __call__(self, batch: Any, batch_idx: int, planned: int, closes: bool) -> Any:
        """Run one batch of a window of `planned` batches. Returns the `outputs` of `on_train_batch_end`."""
        raise NotImplementedError

    def update(self, optimizer: Optimizer, closure: Closure | None = None, **kwargs: Any) -> Any:
        """Step an optimizer on behalf of user code."""
        if closure is not None and isinstance(optimizer, LBFGS) and self.agreement.is_shared:
            closure = self._with_mean_loss(closure)
        return self._optimizer_step(optimizer, model=self.module, closure=closure, **kwargs)

    def _with_mean_loss(self, closure: Closure) -> Closure:
        """LBFGS branches on the loss, so ranks that saw different ones would part ways."""

        def mean_loss() -> Any:
            loss = closure()
            return self.strategy.reduce(
                torch.zeros((), device=self.module.device) if loss is None else loss.detach().clone()
            )

        return mean_loss

    def forward(self, batch: Any, batch_idx: int) -> Any:
        outer, self.metrics.hook = self.metrics.hook, "training_step"
        output = self._training_step(batch, batch_idx) if self._takes_index else self._training_step(batch)
        self.metrics.hook = outer
        return output

    def backward(self, loss: Tensor, *args: Any, sends_bulletin: bool = False, **kwargs: Any) -> None:
        hooks = self.hooks
        loss = self.precision.pre_backward(loss, self.module)
        if hooks.on_before_backward:
            hooks.on_before_backward(loss)
        joined = self.strategy.join_backward(loss, sends_bulletin) if self.agreement.is_shared else loss
        assert joined is not None
        if hooks.backward:
            hooks.backward(joined, *args, **kwargs)
        else:
            self._backward(joined, self.module, None, *args, **kwargs)
        self.precision.post_backward(loss, self.module)
        if hooks.on_after_backward:
            hooks.on_after_backward()


class AutomaticStep(Step):
    """The Trainer calls backward and steps the one optimizer.

    The update is the weighted mean of the gradients of a window's micro-batches on all ranks. Each loss is divided
    by the weight that the window is expected to have; if it turns out otherwise, the gradients are corrected once.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        (self.optimizer,) = trainer.optimizers
        is_stock = getattr(self.optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad
        self._zero_grad: Closure = self._drop_gradients if is_stock else self.optimizer.zero_grad
        # torch's own optimizers, LBFGS aside, call a closure once before all else, so they can do without.
        is_plain_optimizer = type(self.optimizer).step.__module__.startswith("torch.optim.") and not isinstance(
            self.optimizer, LBFGS
        )
        self._has_plain_precision = type(self.precision).optimizer_step in (
            Precision.optimizer_step,
            ScaledPrecision.optimizer_step,
        )
        self._needs_closure = bool(self.hooks.optimizer_step) or not (is_plain_optimizer and self._has_plain_precision)

    def __call__(self, batch: Any, batch_idx: int, planned: int, closes: bool) -> Any:
        progress = self.progress
        if not closes:
            with self.strategy.block_backward_sync():
                outputs, _ = self._add_gradients(batch, batch_idx, planned, closes)
            return outputs
        if self._needs_closure:
            outputs = self._step_with_closure(batch, batch_idx, planned)
        else:
            outputs, _ = self._add_gradients(batch, batch_idx, planned, closes)
            self._finish_gradients(planned)
            self._optimizer_step(self.optimizer, model=self.module, closure=None)
        progress.global_step += 1
        progress.empty_window()
        return outputs

    def _add_gradients(self, batch: Any, batch_idx: int, planned: int, closes: bool) -> tuple[Any, Tensor | None]:
        """Forward and backward for one micro-batch. Returns its outputs, and its share of the window's loss."""
        progress, hooks, is_shared = self.progress, self.hooks, self.agreement.is_shared
        if batch is NO_BATCH:
            self.strategy.skip_training_step()
        loss, weight, outputs = self._read(None if batch is NO_BATCH else self.forward(batch, batch_idx))

        if not progress.window_batches:
            if hooks.on_before_zero_grad:
                hooks.on_before_zero_grad(self.optimizer)
            if hooks.optimizer_zero_grad:
                hooks.optimizer_zero_grad(progress.epoch, batch_idx, self.optimizer)
            else:
                self._zero_grad()

        if self._is_weighted is not False or weight is not None:
            loss = self._weigh(loss, weight, planned)
        if loss is not None and not self._is_weighted and planned > 1:
            loss = loss / planned
        progress.window_batches += 1
        progress.window_absent += loss is None

        if is_shared and closes:
            self.strategy.step_flags.add(Slot.ABSENT, progress.window_absent)
            self.agreement.announce()
        if loss is not None:
            self.backward(loss, sends_bulletin=closes)
        elif is_shared and (zero := self.strategy.join_backward(None, closes)) is not None:
            self._backward(self.precision.pre_backward(zero, self.module), self.module, None)
        return outputs, loss

    def _drop_gradients(self) -> None:
        """What `Optimizer.zero_grad` does, without the wrappers around it, which cost a tenth of a small step."""
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _read(self, output: Any) -> tuple[Tensor | None, Any, dict[str, Any]]:
        """The loss, its weight, and the outputs for hooks, from what `training_step` returned."""
        if output is None:
            return None, None, {}
        outputs = (
            {"loss": output} if isinstance(output, Tensor) else dict(output) if isinstance(output, Mapping) else None
        )
        if outputs is None or "loss" not in outputs:
            got = f"a {type(output).__name__}." if outputs is None else f"a dict with the keys {list(outputs)}."
            raise MisconfigurationException(
                f"training_step returned {got} Return the loss tensor, a dict with the key 'loss', or None to skip the "
                "batch."
            )
        loss = outputs["loss"]
        if loss is None:
            return None, None, outputs
        if not isinstance(loss, Tensor) or ((loss.numel() != 1 or not loss.requires_grad) and not self.hooks.backward):
            raise _bad_loss(loss)
        accumulated = self.trainer.accumulate_grad_batches
        outputs["loss"] = loss.detach() if accumulated == 1 else loss.detach() / accumulated
        return loss, outputs.get("loss_weight"), outputs

    def _weigh(self, loss: Tensor | None, weight: Any, planned: int) -> Tensor | None:
        """Apply `loss_weight`. Until a first loss shows that none is used, this costs a small collective."""
        progress = self.progress
        has_weight, lacks_weight = weight is not None, weight is None and loss is not None
        weight = mean_weight = scalar("loss_weight", weight) if has_weight else 0.0
        if isinstance(weight, float) and not 0 <= weight < float("inf"):
            raise MisconfigurationException(
                f"training_step returned loss_weight={weight}. It must be finite and at least 0."
            )
        if self.agreement.is_shared and self._is_weighted is not False:
            mean_weight, has_weight, lacks_weight = self._share_weight(weight, has_weight, lacks_weight)
        if self._is_weighted is None and has_weight != lacks_weight:
            self._is_weighted = has_weight
        if (has_weight and not self._is_weighted) or (lacks_weight and self._is_weighted):
            raise MisconfigurationException(
                "training_step returned a loss_weight for some batches and none for others. Return it for all or for "
                "none."
            )
        if not self._is_weighted:
            return loss
        progress.window_weight = progress.window_weight + mean_weight
        if progress.window_divisor is None:
            progress.window_divisor = _or_one(mean_weight) * planned
        if loss is None or (isinstance(weight, float) and not weight):  # the mean over nothing may be NaN
            return None
        weighted: Tensor = loss * (weight / progress.window_divisor)
        return weighted

    def _share_weight(self, weight: Any, has_weight: bool, lacks_weight: bool) -> tuple[Any, bool, bool]:
        """The mean weight of the ranks, whether any has one, and whether any lacks one."""
        strategy, is_on_device = self.strategy, isinstance(weight, Tensor)
        total: Any
        total, *counts = strategy.sum_on_host(0.0 if is_on_device else weight, has_weight, lacks_weight, is_on_device)
        if counts[2]:  # reading those weights would make the host wait
            own = weight.clone() if is_on_device else torch.zeros((), dtype=torch.float64, device=strategy.root_device)
            total = total + strategy.reduce(own, reduce_op="sum")
        return total / strategy.world_size, bool(counts[0]), bool(counts[1])

    def _finish_gradients(self, planned: int) -> None:
        """Turn the summed gradients into their mean, unscale them, and clip them."""
        progress, hooks, optimizer, trainer = self.progress, self.hooks, self.optimizer, self.trainer
        absent: float = progress.window_absent
        if self.agreement.is_shared:
            self.strategy.placed.finish_backward()
            counts = self.strategy.step_flags.collect()
            self.agreement.hear(counts)
            absent = counts[Slot.ABSENT] / self.strategy.world_size
        assumed, actual = planned, progress.window_batches - absent
        if self._is_weighted:
            assumed, actual = progress.window_divisor, progress.window_weight
        if not isinstance(actual, Tensor) and not actual:
            optimizer.zero_grad()  # with no loss at all, not even momentum or weight decay may act
        elif isinstance(actual, Tensor) or actual != assumed:
            correction = assumed / _or_one(actual)
            for parameter in self.precision.main_params(optimizer):
                if (gradient := parameter.grad) is not None:  # an offloaded one is on the host
                    gradient.mul_(correction.to(gradient.device) if isinstance(correction, Tensor) else correction)

        self.precision.unscale_gradients(optimizer)
        if hooks.on_before_optimizer_step:
            hooks.on_before_optimizer_step(optimizer)
        if hooks.configure_gradient_clipping:
            hooks.configure_gradient_clipping(
                optimizer,
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            )
        elif trainer.gradient_clip_val:
            self.module.clip_gradients(optimizer)

    def _step_with_closure(self, batch: Any, batch_idx: int, planned: int) -> Any:
        """For LBFGS, optimizers from elsewhere, and an overridden `optimizer_step`."""
        results: list[Any] = []

        def closure() -> Tensor | None:
            if results and self.progress.window_batches > 1:
                raise MisconfigurationException(
                    f"{type(self.optimizer).__name__} evaluates the loss several times a step, but the earlier batches "
                    "of an accumulation window are gone by then. Use accumulate_grad_batches=1."
                )
            if results:
                self.progress.empty_window()
            with torch.enable_grad():
                outputs, loss = self._add_gradients(batch, batch_idx, planned, closes=True)
            self._finish_gradients(planned)
            results.append(outputs)
            return loss

        if self.hooks.optimizer_step:
            self.hooks.optimizer_step(
                self.progress.epoch, batch_idx, self.trainer.fit_loop.wrapped_optimizers[0], closure
            )
        else:
            self.update(self.optimizer, closure)
        if not results:
            raise MisconfigurationException(
                "The closure that runs training_step and backward was never called. In optimizer_step, call "
                "optimizer.step(closure=optimizer_closure); an optimizer of your own has to call its closure."
            )
        return results[-1]


class ManualStep(Step):
    """`training_step` calls `manual_backward` and steps the optimizers itself."""

    def __call__(self, batch: Any, batch_idx: int, planned: int, closes: bool) -> Any:
        if self.agreement.is_shared:
            self.agreement.send()
        with self.precision.shared_scale():
            output = self.forward(batch, batch_idx)
        if self.agreement.is_shared:
            self.agreement.receive()
        if isinstance(output, Mapping) and "loss_weight" in output:
            raise MisconfigurationException(
                "loss_weight has no effect under manual optimization. Weight the loss before manual_backward."
            )
        if output is not None and not isinstance(output, Tensor | Mapping):
            raise MisconfigurationException(
                f"training_step returned a {type(output).__name__}. Return a tensor, a dict or None."
            )
        return {"loss": output.detach()} if isinstance(output, Tensor) else dict(output or {})

    def update(self, optimizer: Optimizer, closure: Closure | None = None, **kwargs: Any) -> Any:
        def with_hooks() -> Any:
            loss = closure() if closure else None
            self.precision.unscale_gradients(optimizer)
            self.hooks.on_before_optimizer_step(optimizer)
            return loss

        if closure is None:
            with_hooks()
        return super().update(optimizer, closure and with_hooks, **kwargs)

    def count_step(self) -> None:
        """Count one optimizer's step."""
        self.progress.global_step += 1


def wrap_optimizers(optimizers: list[Optimizer], step: Step) -> list[LightningOptimizer]:
    """The optimizers as `self.optimizers()` gives them."""
    wrapped = [LightningOptimizer(optimizer, step) for optimizer in optimizers]
    if isinstance(step, ManualStep):
        for optimizer in wrapped:
            optimizer._on_after_step = step.count_step
    return wrapped


def _or_one(weight: Any) -> Any:
    """One in place of zero, without reading a tensor on a device."""
    return weight + (weight == 0)


def _bad_loss(loss: Any) -> MisconfigurationException:
    if not isinstance(loss, Tensor):
        return MisconfigurationException(
            f"The loss from training_step is a {type(loss).__name__}. Return the tensor itself."
        )
    if loss.numel() != 1:
        return MisconfigurationException(
            f"The loss from training_step has the shape {tuple(loss.shape)}. Reduce it to a scalar, for example with "
            ".mean()."
        )
    return MisconfigurationException(
        "The loss from training_step has no gradient. Check that it is computed from parameters with "
        "requires_grad=True, and not under no_grad or after .detach() or .item(). To skip a batch, return None."
    )
