"""Counting the tokens of a cross-entropy in compiled code, whose autograd graph is a single node."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .loss_graph import note_tokens

_ADDITIONS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__)
_CONVERSIONS = (Tensor.to, Tensor.float, Tensor.double, Tensor.clone, Tensor.mean)


class CountingTokens(torch.overrides.TorchFunctionMode):
    """The compiler traces this with the user's code, so the counts become outputs of the compiled function.

    Attributes:
        has_met_compiler: Whether any compiled code has run in it. If not, there is no need for it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_met_compiler = False
        self._means: list[tuple[Tensor, Tensor]] = []

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        for loss, tokens in self._means:
            note_tokens(loss, tokens)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return result
        self.has_met_compiler = True
        if func is F.cross_entropy or func is F.nll_loss:
            tokens = _count_tokens(*args, **kwargs)
            if tokens is not None and result.requires_grad:
                self._means.append((result, tokens))
        elif self._means and (func in _ADDITIONS or func in _CONVERSIONS):
            counts = [tokens for loss, tokens in self._means for operand in args if operand is loss]
            self._means = [each for each in self._means if each[0] is not result]
            if len(counts) == 1:
                self._means.append((result, counts[0]))
        return result


def _count_tokens(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """What `cross_entropy` divides by, given the same arguments."""
    if reduction != "mean" or size_average is False or reduce is False or target.is_floating_point():
        return None
    counts = target != ignore_index
    if weight is None:
        return counts.sum()
    return (weight[torch.where(counts, target, 0)] * counts).sum()
