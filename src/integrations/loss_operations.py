"""Reading a loss from the calls that compute it, where its autograd graph does not show them."""

from typing import Any, NamedTuple

import torch

_SAME_VALUE = {
    *("to", "type_as", "float", "double", "half", "bfloat16", "clone", "contiguous", "nan_to_num"),
    *("view", "reshape", "squeeze", "unsqueeze", "mean", "sum"),
}
OTHER_TERM = object()
"""Stands for one that is added with a factor."""


def unscaled_operands(name: str, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that go into the result as they are, if they are scalars."""
    name = name.strip("_")
    if name in ("add", "iadd", "radd") and "alpha" not in kwargs:
        return list(args[:2])
    if name in ("add", "sub", "isub"):
        return [*args[:1], OTHER_TERM]
    if name in _SAME_VALUE:
        return list(args[:1])
    return []


class Mean(NamedTuple):
    """The arguments that say what a cross-entropy is divided by. They are tensors, or stand for those in a graph."""

    target: Any
    weight: Any
    ignore_index: Any

    def tokens(self) -> Any:
        counts = self.target != self.ignore_index
        if self.weight is None:
            return counts.sum()
        return (self.weight[torch.where(counts, self.target, 0).long()] * counts).sum()


def mean_of(name: str, args: Any, kwargs: Any) -> Mean | None:
    """Those of a call, if it is a mean cross-entropy."""
    if name not in ("cross_entropy", "nll_loss"):
        return None
    names = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction")
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    if given.get("reduction", "mean") != "mean" or False in (given.get("size_average"), given.get("reduce")):
        return None
    return Mean(given["target"], given.get("weight"), given.get("ignore_index", -100))
