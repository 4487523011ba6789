"""Logits that have not been computed yet."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...integrations.autograd import may_run_again
from ...integrations.compiler import never_compiled
from ...integrations.dispatch import (
    WrapperTensor,
    decomposed,
    new_wrapper_tensor,
    plain_tensor_functions,
    without_dispatch,
    written_by,
)
from ...integrations.pytree import tree_map_only
from .chunks import Gradients
from .gradient import terms_in, values_of
from .matrix import LayerCall, Matrix
from .recipe import Factors, Groups, Recipe, Step


class LazyLogits(WrapperTensor):
    """A view of a `Matrix`.

    Attributes:
        fused_functions: By the name of a torch function: what runs in its place, or returns `NotImplemented`.
        is_of_layer: Whether it is what the output layer has returned.
    """

    fused_functions: ClassVar[dict[str, Callable[..., Any]]] = {}
    matrix: Matrix
    is_of_layer = False

    @staticmethod
    def __new__(cls, matrix: Matrix, like: Tensor, device: torch.device) -> "LazyLogits":
        self = new_wrapper_tensor(cls, like.shape, like.dtype, device, like.stride(), int(like.storage_offset()))
        self.matrix = matrix
        return self

    @staticmethod
    def of(recipe: Recipe, call: LayerCall, leading_shape: tuple[int, ...], dtype: torch.dtype) -> "LazyLogits":
        """A new matrix, with its rows in that shape."""
        like = torch.empty(*leading_shape, recipe.factors.words, dtype=dtype, device="meta")
        return LazyLogits(Matrix(recipe, call), like, recipe.rows.device)

    def rows_along(self, dimension: int) -> tuple[Recipe, tuple[int, ...]] | None:
        """If it is still lazy, and has all words along that dimension: its recipe, and its other dimensions."""
        recipe = self.matrix.recipe
        words = self.matrix.words
        sizes = list(self.shape)
        strides = list(self.stride())
        if recipe is None or not -len(sizes) <= dimension < len(sizes) or not self.numel():
            return None
        if sizes.pop(dimension) != words or strides.pop(dimension) != 1 or self.storage_offset() % words:
            return None
        if any(size > 1 and (stride == 0 or stride % words) for size, stride in zip(sizes, strides, strict=True)):
            return None
        rows = recipe.rows.as_strided(sizes, [each // words for each in strides], self.storage_offset() // words)
        return replace(recipe, rows=rows.flatten().clone()), tuple(sizes)

    def values_for(self, user: str) -> Tensor:
        """`user` is the operator that needs them."""
        if not self.numel():  # as FSDP's rank without a loss takes
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return self.matrix.values(user).as_strided(self.shape, self.stride(), self.storage_offset())

    def read(self) -> Tensor:
        values = self.values_for("code outside of torch")
        return values.read() if isinstance(values, WrapperTensor) else values

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        fused = cls.fused_functions.get(getattr(func, "__name__", ""))
        # What a checkpoint runs again has to take the same way, but the matrix may be computed meanwhile.
        if fused is not None and not may_run_again():
            with plain_tensor_functions():
                result = fused(*args, **kwargs)
            if result is not NotImplemented:
                return result
        with plain_tensor_functions():
            return func(*args, **kwargs)

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with plain_tensor_functions():
            result = decomposed(func, args, kwargs)
            if result is NotImplemented and args and isinstance(args[0], LazyLogits):
                result = args[0]._followed(func, args[1:], kwargs)
            if result is not NotImplemented:
                return result
            name = func.overloadpacket.__name__
            value_args, value_kwargs = tree_map_only(LazyLogits, lambda each: each.values_for(name), (args, kwargs))
            result = func(*value_args, **value_kwargs)
        written = written_by(func, args, kwargs)
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result

    def _followed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a view, a copy or a cast, which autograd records as for any tensor."""
        name = func.overloadpacket.__name__
        if torch.Tag.inplace_view in func.tags:
            with without_dispatch():
                return func(self, *args, **kwargs)
        if name.startswith("new_") or name.endswith("_like"):  # these need no values
            return func(torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape), *args, **kwargs)
        if (func.is_view or name == "_unsafe_view") and func is not torch.ops.aten.view.dtype:
            memory = torch.empty(self.matrix.size, dtype=self.dtype, device="meta")
            likes = func(memory.as_strided(self.shape, self.stride(), self.storage_offset()), *args, **kwargs)
            with torch.inference_mode(self.is_inference()):
                return tree_map_only(Tensor, lambda like: LazyLogits(self.matrix, like, self.device), likes)

        dtype = kwargs.get("dtype") or self.dtype
        stays = kwargs.get("device") in (None, self.device) and not kwargs.get("pin_memory")
        found = self.rows_along(-1) if name in ("clone", "_to_copy") else None
        if found is None or not stays or not dtype.is_floating_point:
            return NotImplemented
        recipe, shape = found
        if dtype != self.dtype:
            recipe = replace(recipe, steps=(*recipe.steps, Step("cast", dtype)))
        return LazyLogits.of(recipe, self.matrix.call, shape, dtype)


def lazy_logits(factors: Factors, groups: Groups, call: LayerCall) -> LazyLogits:
    """What an output layer returns."""
    first = factors.inputs[0]
    recipe = Recipe(factors, torch.arange(first.shape[:-1].numel(), device=first.device), (), groups)
    logits: LazyLogits = _OutputLayer.apply(recipe, call, *factors.tensors)  # type: ignore[no-untyped-call]
    logits.is_of_layer = True
    return logits


class _OutputLayer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recipe: Recipe, call: LayerCall, *_: Tensor) -> Tensor:
        recipe.save(context)
        context.set_materialize_grads(False)
        first = recipe.factors.inputs[0]
        return LazyLogits.of(recipe, call, first.shape[:-1], first.dtype)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        (gradient,) = gradients
        recipe, _ = Recipe.saved_in(context)
        factors = recipe.factors
        are_needed = list(context.needs_input_grad[2:])
        if gradient is None:
            return None, None, *[None] * len(are_needed)
        terms = terms_in(gradient)
        if terms is not None:
            sums = Gradients(factors, are_needed)
            for term in terms:
                term(sums)
            return None, None, *sums.results()

        own = values_of(gradient)[..., recipe.own_words]
        matrix = own.flatten(0, -2)
        results: list[Tensor | None] = [None] * len(are_needed)
        count = len(factors.inputs)
        for index, (input, weight) in enumerate(zip(factors.inputs, factors.weights, strict=True)):
            if are_needed[index]:
                results[index] = own @ weight
            if are_needed[count + index]:
                results[count + index] = matrix.T @ input.flatten(0, -2)
        if factors.bias is not None and are_needed[-1]:
            results[-1] = matrix.sum(0)
        return None, None, *results
