"""The base class of precision plugins, those for whole models, and their names."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import LBFGS, Optimizer

from ...errors import MisconfigurationException
from ...integrations.grad_scaler import release_device_state
from ...integrations.torch_internals import require
from ...utils.messages import unknown_choice
from ...utils.nesting import map_nested
from ...utils.shards import gradient_entries

Closure = Callable[[], Any]


class Precision:
    """Plain 32-bit training, and the base class of every precision plugin.

    An optimizer step calls, in this order: `convert_batch`, `forward_context`, `convert_output`, `pre_backward`,
    `backward`, `post_backward`, `unscale_gradients`, `clip_gradients` and `optimizer_step`.
    """

    precision: str = "32-true"

    caches_casts = False
    """Whether autocast may cast a weight once for a whole step. Not where a step updates or gathers weights."""

    converts_at_module = True
    """Whether a module's inputs get the working dtype and its outputs the default one, as a user's own loop needs.

    The Trainer turns it off: there the input is a whole batch, with its targets, and the output a loss.
    """

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Give the module's parameters and buffers their dtype, in place."""
        return module

    def convert_input(self, data: Any) -> Any:
        """Convert the inputs of a module."""
        return data

    def convert_batch(self, batch: Any) -> Any:
        """Convert a batch, with its targets, before it is moved to the device. By default as `convert_input`."""
        return self.convert_input(batch)

    def convert_output(self, data: Any) -> Any:
        """Convert what a step method returned."""
        return data

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        """The context in which new tensors get this plugin's dtype."""
        return nullcontext()

    def module_init_context(self) -> AbstractContextManager[Any]:
        """The context in which `configure_model` builds layers."""
        return self.tensor_init_context()

    def forward_context(self) -> AbstractContextManager[Any]:
        """The context in which a step method runs."""
        return nullcontext()

    def pre_backward(self, tensor: Tensor, module: nn.Module | None = None) -> Tensor:
        """Return the tensor to call backward on, such as the scaled loss."""
        return tensor

    def backward(
        self,
        tensor: Tensor,
        model: nn.Module | None = None,
        optimizer: Optimizer | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Run the backward pass. Further arguments go to `Tensor.backward`."""
        tensor.backward(*args, **kwargs)

    def post_backward(self, tensor: Tensor, module: nn.Module | None = None) -> Any:
        """Called after each backward pass."""

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        """Undo loss scaling on the optimizer's gradients. Calling it again before the step changes nothing."""

    def main_params(self, optimizer: Optimizer) -> Iterator[Tensor]:
        """The parameters that the optimizer updates."""
        return (parameter for group in optimizer.param_groups for parameter in group["params"])

    def clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm"
    ) -> Tensor | None:
        """Clip unscaled gradients by `"norm"` or by `"value"`. For the former, it returns the norm that they had."""
        if clip_val <= 0:
            return None
        if gradient_clip_algorithm == "value":
            self.clip_grad_by_value(optimizer, clip_val)
            return None
        return self.clip_grad_by_norm(optimizer, clip_val)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> Tensor | None:
        """Scale the gradients down so that their joint 2-norm is at most `clip_val`. Returns what it was."""
        return nn.utils.clip_grad_norm_(self._to_clip(optimizer), clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        """Clamp every gradient element to `[-clip_val, clip_val]`."""
        if with_gradients := self._to_clip(optimizer):
            nn.utils.clip_grad_value_(with_gradients, clip_val)

    def _to_clip(self, optimizer: Optimizer) -> list[Tensor]:
        """The parameters with gradients. torch clips no sparse one, so a holder of its values stands in for that."""
        holders = []
        for parameter in self.main_params(optimizer):
            if (gradient := parameter.grad) is not None and gradient.is_sparse:
                (values,) = gradient_entries([parameter])
                holders.append(values.detach())
                holders[-1].grad = values
            elif gradient is not None:
                holders.append(parameter)
        return holders

    def optimizer_step(
        self, optimizer: Optimizer, model: nn.Module | None = None, closure: Closure | None = None, **kwargs: Any
    ) -> Any:
        """Update the weights. `closure`, if given, still has to compute the gradients."""
        if closure is not None:
            kwargs["closure"] = closure
        return optimizer.step(**kwargs)

    def skipped_last_step(self) -> bool:
        """Whether the latest `optimizer_step` left the weights alone because gradients overflowed."""
        return False

    def shared_scale(self) -> AbstractContextManager[Any]:
        """The context in which several optimizers may step on the gradients of one backward pass."""
        return nullcontext()

    def share_scale_between_steps(self) -> None:
        """From now on act as in `shared_scale`, up to each next backward pass."""

    def check_loss_was_scaled(self, optimizer: Optimizer) -> None:
        """Raise if the optimizer's gradients come from a backward pass that went past this plugin."""

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """Raise if this plugin cannot work with the optimizer."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint has to keep of this plugin."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up what `state_dict` returned."""

    def teardown(self) -> None:
        """Called when a run ends."""


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make new floating-point tensors `dtype` inside the block."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def cast_floats(data: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors in any nesting, and leave the rest."""
    kind = type(data)  # the usual kinds come first, as this runs at every step
    if kind is Tensor:
        if data.dtype != dtype and data.is_floating_point():
            return data.to(dtype)
        return data
    if kind is tuple or kind is list:
        return kind([cast_floats(item, dtype) for item in data])
    if kind is dict:
        return {key: cast_floats(item, dtype) for key, item in data.items()}
    return map_nested(data, Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t)


class _TruePrecision(Precision):
    """Weights, inputs and arithmetic all have one dtype."""

    dtype: torch.dtype

    def convert_module(self, module: nn.Module) -> nn.Module:
        # `module.to(dtype)` would also cast complex parameters, dropping their imaginary part.
        casts = {torch.float64: module.double, torch.float16: module.half, torch.bfloat16: module.bfloat16}
        return casts[self.dtype]()

    def convert_input(self, data: Any) -> Any:
        return cast_floats(data, self.dtype)

    def convert_output(self, data: Any) -> Any:
        if self.converts_at_module:
            return cast_floats(data, torch.get_default_dtype())
        return data

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        return default_dtype(self.dtype)

    def forward_context(self) -> AbstractContextManager[Any]:
        return default_dtype(self.dtype)


class DoublePrecision(_TruePrecision):
    """Everything in float64."""

    precision = "64-true"
    dtype = torch.float64


class HalfPrecision(_TruePrecision):
    """Everything in float16 (`"16-true"`) or bfloat16 (`"bf16-true"`)."""

    def __init__(self, precision: str = "16-true") -> None:
        if precision not in ("16-true", "bf16-true"):
            raise unknown_choice("HalfPrecision: precision", precision, ("16-true", "bf16-true"))
        self.precision = precision
        self.dtype = torch.float16 if precision == "16-true" else torch.bfloat16


class ScaledPrecision(Precision):
    """Base class of the plugins that may scale the loss with a gradient scaler."""

    def __init__(self, precision: str, scaler: GradScaler | None) -> None:
        if scaler is not None:
            require("A gradient scaler")
        if scaler is not None and precision != "16-mixed":
            raise MisconfigurationException(
                f"A gradient scaler was given with precision={precision!r}, but only '16-mixed' scales the loss. "
                "Pass scaler=None, or use '16-mixed'."
            )
        self.precision = precision
        self.scaler = scaler
        self._unscaled: set[int] = set()
        self._scale_before_step: Tensor | None = None
        self._loss_device: torch.device | None = None
        self._update_is_due = False
        self._scale_is_shared = self._waits_for_backward = self._has_scaled = self._is_scaling = False

    def pre_backward(self, tensor: Tensor, module: nn.Module | None = None) -> Tensor:
        if self.scaler is None:
            return tensor
        self._update_scale()
        self._loss_device = tensor.device
        self._has_scaled = True
        self._is_scaling = True
        return self.scaler.scale(tensor)

    def backward(
        self,
        tensor: Tensor,
        model: nn.Module | None = None,
        optimizer: Optimizer | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if self.converts_at_module and not self._is_scaling:  # a user's loop need not call `pre_backward`
            tensor = ScaledPrecision.pre_backward(self, tensor, model)
        self._is_scaling = False
        super().backward(tensor, model, optimizer, *args, **kwargs)

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        if (
            self.scaler is not None
            and id(optimizer) not in self._unscaled
            and self._first_gradient(optimizer) is not None
        ):
            self._unscaled.add(id(optimizer))
            self.scaler.unscale_(optimizer)

    def optimizer_step(
        self, optimizer: Optimizer, model: nn.Module | None = None, closure: Closure | None = None, **kwargs: Any
    ) -> Any:
        if self.scaler is None:
            return super().optimizer_step(optimizer, model, closure, **kwargs)
        self.check_optimizer(optimizer)
        loss = closure() if closure else None
        gradient = self._first_gradient(optimizer)
        if gradient is not None:  # the scaler raises on an optimizer without gradients
            device = self._loss_device or gradient.device  # the scale lives there, even if gradients are offloaded
            scale = self.scaler.scale(torch.ones((), device=device, dtype=torch.float32))
            # It stays one tensor, so that a replayed CUDA graph updates it too.
            self._scale_before_step = scale if self._scale_before_step is None else self._scale_before_step.copy_(scale)
            self.scaler.step(optimizer, **kwargs)
            self._update_is_due = True
        elif self._scale_before_step is not None:
            self._scale_before_step.zero_()
        if not (self._scale_is_shared or self._waits_for_backward):
            self._update_scale()
        return loss

    def skipped_last_step(self) -> bool:
        if self.scaler is None or self._scale_before_step is None:
            return False
        return bool(self.scaler.scale(torch.ones_like(self._scale_before_step)) < self._scale_before_step)

    @contextmanager
    def shared_scale(self) -> Iterator[None]:
        # The scale may only change once every optimizer has used the gradients that were scaled with it.
        self._scale_is_shared = True
        try:
            yield
        finally:
            self._scale_is_shared = False
            self._update_scale()

    def share_scale_between_steps(self) -> None:
        self._waits_for_backward = True

    def check_loss_was_scaled(self, optimizer: Optimizer) -> None:
        is_on = self.scaler is not None and self.scaler.is_enabled()
        if is_on and not self._has_scaled and self._first_gradient(optimizer) is not None:
            raise MisconfigurationException(
                "These gradients were not scaled, but precision='16-mixed' is about to unscale them. Call "
                "fabric.backward(loss) in place of loss.backward()."
            )

    def check_optimizer(self, optimizer: Optimizer) -> None:
        if self.scaler is not None and isinstance(optimizer, LBFGS):
            raise MisconfigurationException(
                "LBFGS evaluates the loss several times a step, which the gradient scaler of '16-mixed' cannot "
                "follow. Use precision='bf16-mixed' or '32-true', or another optimizer."
            )

    def state_dict(self) -> dict[str, Any]:
        if self._waits_for_backward:
            self._update_scale()
        return {} if self.scaler is None else self.scaler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler is not None and state_dict:
            self._update_scale()
            self.scaler.load_state_dict(state_dict)

    def teardown(self) -> None:
        self._scale_before_step = self._loss_device = None
        if self.scaler is not None:
            release_device_state(self.scaler)  # the next run may be on another device
        self._unscaled = set()
        self._update_is_due = False

    def _first_gradient(self, optimizer: Optimizer) -> Tensor | None:
        return next((parameter.grad for parameter in self.main_params(optimizer) if parameter.grad is not None), None)

    def _update_scale(self) -> None:
        if self._update_is_due and self.scaler is not None:
            self.scaler.update()
            self._unscaled.clear()
            self._update_is_due = self._has_scaled = False


class MixedPrecision(ScaledPrecision):
    """Float32 weights with autocast to float16 (`"16-mixed"`) or bfloat16 (`"bf16-mixed"`).

    Args:
        precision: `"16-mixed"` or `"bf16-mixed"`.
        device: The kind of device to autocast on, such as `"cuda"` or `"cpu"`.
        scaler: The gradient scaler for `"16-mixed"`; by default a new one, on CPU too.
    """

    def __init__(self, precision: str, device: str, scaler: GradScaler | None = None) -> None:
        if precision not in ("16-mixed", "bf16-mixed"):
            raise unknown_choice("MixedPrecision: precision", precision, ("16-mixed", "bf16-mixed"))
        self.device = torch.device(device).type
        self.caches_casts = _cache_heeds_grad_mode()
        self.dtype = torch.float16 if precision == "16-mixed" else torch.bfloat16
        super().__init__(precision, GradScaler(self.device) if scaler is None and precision == "16-mixed" else scaler)

    def convert_input(self, data: Any) -> Any:
        if self.converts_at_module:
            return cast_floats(data, self.dtype)
        return data

    def convert_batch(self, batch: Any) -> Any:
        is_stock = type(self).convert_input is MixedPrecision.convert_input
        return batch if is_stock else self.convert_input(batch)  # targets must not be rounded

    def convert_output(self, data: Any) -> Any:
        if self.converts_at_module:
            return cast_floats(data, torch.get_default_dtype())
        return data

    def autocast_context_manager(self) -> torch.autocast:
        """A new autocast context."""
        # Without gradients no copies are kept anyway, and steps swap weights there, as for an average.
        caches = self.caches_casts and torch.is_grad_enabled()
        return torch.autocast(self.device, self.dtype, cache_enabled=caches)

    def forward_context(self) -> AbstractContextManager[Any]:
        return self.autocast_context_manager()


@functools.cache
def _cache_heeds_grad_mode() -> bool:
    """In some releases of torch, a weight that was first cast under `no_grad` gets no gradient afterwards."""
    weight = torch.ones(1, 1, device="cpu", dtype=torch.float32, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=True):
        with torch.no_grad():
            torch.mm(weight, weight)
        return torch.mm(weight, weight).requires_grad


PrecisionFactory = Callable[[str], Precision]

PRECISIONS: dict[str, PrecisionFactory] = {
    "32-true": lambda device: Precision(),
    "64-true": lambda device: DoublePrecision(),
    "16-true": lambda device: HalfPrecision("16-true"),
    "bf16-true": lambda device: HalfPrecision("bf16-true"),
    "16-mixed": lambda device: MixedPrecision("16-mixed", device),
    "bf16-mixed": lambda device: MixedPrecision("bf16-mixed", device),
}
_SHORT_SPELLINGS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def register_precision(name: str, factory: PrecisionFactory) -> None:
    """Make `Trainer(precision=name)` call `factory` with the kind of device, such as `"cuda"`."""
    if name in PRECISIONS or name in _SHORT_SPELLINGS:
        raise MisconfigurationException(f"A precision named {name!r} exists already. Choose another name.")
    PRECISIONS[name] = factory


def full_precision_name(given: str | int) -> str:
    """The registered name that a value of `precision=` stands for."""
    name = _SHORT_SPELLINGS.get(str(given), str(given))
    if name not in PRECISIONS:
        raise unknown_choice("precision", given, [*PRECISIONS, *_SHORT_SPELLINGS])
    return name
