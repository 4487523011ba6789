"""The functions after which logits stay lazy: scales, soft caps, a constant bias, `log_softmax`, and masks of rows."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .gradient import LazyGradient, terms_in, values_of
from .logits import LazyLogits
from .recipe import Recipe, Step, apply_step


def scaled(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`mul` or `div`, by a number."""
    if kwargs or len(args) != 2 or type(args[1]) not in (int, float) or not args[1]:
        return NotImplemented
    return _with_step(args[0], Step(kind, args[1]))


def biased(*args: Any, **kwargs: Any) -> Any:
    """`add` of a constant for each word, as in BART."""
    if kwargs or len(args) != 2 or type(args[1]) is not Tensor:
        return NotImplemented
    logits, bias = args
    is_alike = (bias.dtype, bias.device) == (logits.dtype, logits.device) and 0 < bias.ndim <= logits.ndim
    if not is_alike or bias.requires_grad or not bias.numel() == bias.size(-1) == logits.size(-1):
        return NotImplemented
    return _with_step(logits, Step("add", bias.flatten().clone()))


def tanh(*args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1:
        return NotImplemented
    return _with_step(args[0], Step("tanh"))


def log_softmax(input: Any, dim: int | None = None, *others: Any, dtype: Any = None, **options: Any) -> Any:
    if others or options.keys() - {"_stacklevel"} or dim not in (-1, input.ndim - 1):
        return NotImplemented
    dtype = input.new_empty(0, 1).log_softmax(-1, dtype=dtype).dtype  # autocast has a say
    return _with_step(input.to(dtype), Step("log_softmax"))


def masked_rows(logits: Any, mask: Any) -> Any:
    """`logits[mask]`, which makes the host wait as it always does."""
    if not isinstance(logits, LazyLogits) or type(mask) is not Tensor or mask.dtype != torch.bool:
        return NotImplemented
    found = logits.rows_along(-1)
    if found is None or mask.shape != found[1]:
        return NotImplemented
    before, shape = found
    rows = before.rows.view(shape)[mask]
    after = replace(before, rows=rows)
    return _Follow.apply(logits, Step("rows", mask), after, rows.shape)  # type: ignore[no-untyped-call]


def _with_step(logits: Any, step: Step) -> Any:
    found = logits.rows_along(-1) if isinstance(logits, LazyLogits) else None
    if found is None or found[0].is_log_softmax:
        return NotImplemented
    before, shape = found
    after = replace(before, steps=(*before.steps, step))
    return _Follow.apply(logits, step, after, shape)  # type: ignore[no-untyped-call]


class _Follow(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: LazyLogits, step: Step, after: Recipe, shape: tuple[int, ...]) -> Tensor:
        context.step = step
        context.shape = logits.shape
        after.save(context)
        return LazyLogits.of(after, logits.matrix.call, shape, logits.dtype)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        (gradient,) = gradients
        after, _ = Recipe.saved_in(context)
        compute = partial(_gradient_before, context.step, after, context.shape, gradient)
        terms = terms_in(gradient)
        if terms is None:
            return compute(), None, None, None
        return LazyGradient(context.shape, gradient.dtype, gradient.device, terms, compute), None, None, None


def _gradient_before(step: Step, after: Recipe, shape: torch.Size, gradient: Tensor) -> Tensor:
    """Autograd cannot do this, as it is off where a lazy gradient is asked for its values."""
    gradient = values_of(gradient)
    if step.kind == "rows":
        return gradient.new_zeros(shape).index_put_((step.value,), gradient)
    if step.kind == "tanh":
        return gradient * (1 - after.values().view(shape).square())
    if step.kind == "log_softmax":
        return gradient - after.values().view(shape).exp() * gradient.sum(-1, keepdim=True)
    if step.kind == "add":
        return gradient
    return apply_step(step, gradient)
