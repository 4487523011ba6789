"""The gradient of lazy logits. On its way to the output layer it carries what that needs, in place of its values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...integrations.compiler import never_compiled
from ...integrations.dispatch import WrapperTensor, new_wrapper_tensor, written_by
from ...integrations.pytree import tree_leaves, tree_map_only
from .chunks import Gradients

Term = Callable[[Gradients], None]
"""Adds one loss's part to the gradients of the output layer's inputs and weights."""

# What autograd does to a gradient on the way back through views and casts, and to add up several.
_KEEPING_TERMS = {
    *("view", "_unsafe_view", "alias", "transpose", "permute", "t", "squeeze", "unsqueeze", "_to_copy"),
    *("slice_backward", "select_backward", "cat", "stack", "add"),
}


class LazyGradient(WrapperTensor):
    """Any other operator, as in a hook, computes its values. The output layer then takes those.

    Attributes:
        terms: What it stands for, until it has been computed.
    """

    terms: list[Term] | None
    _compute: Callable[[], Tensor]
    _computed: Tensor | None

    @staticmethod
    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        terms: list[Term],
        compute: Callable[[], Tensor],
    ) -> "LazyGradient":
        self = new_wrapper_tensor(cls, shape, dtype, device)
        self.terms = terms
        self._compute = compute
        self._computed = None
        return self

    def read(self) -> Tensor:
        if self._computed is None:
            with torch.no_grad():
                self._computed = self._compute().to(self.dtype).contiguous()
            self.terms = None
        return self._computed

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        of_each = [terms_in(each) for each in tensors]
        is_plain_sum = func.overloadpacket.__name__ != "add" or (len(tensors) == 2 and kwargs.get("alpha", 1) == 1)
        if func.overloadpacket.__name__ in _KEEPING_TERMS and is_plain_sum and None not in of_each:
            options = {name: value for name, value in kwargs.items() if name != "device"}
            like = func(*tree_map_only(Tensor, _on_meta, args), **options)
            terms = [term for own in of_each for term in own or ()]
            device = kwargs.get("device") or tensors[0].device
            return LazyGradient(like.shape, like.dtype, device, terms, partial(_on_values, func, args, kwargs))
        result = _on_values(func, args, kwargs)
        written = written_by(func, args, kwargs)
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result


def terms_in(gradient: Tensor) -> list[Term] | None:
    """Those of a gradient that is still lazy."""
    return gradient.terms if isinstance(gradient, LazyGradient) else None


def values_of(gradient: Tensor) -> Tensor:
    """A plain tensor."""
    return gradient.read() if isinstance(gradient, LazyGradient) else gradient


def _on_values(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(LazyGradient, LazyGradient.read, (args, kwargs))
    return func(*args, **kwargs)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
