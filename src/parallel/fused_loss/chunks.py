"""The arithmetic: a number for each row of logits, and its gradients, with only a few rows in memory at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .recipe import Factors, Recipe

FEWEST_ROWS = 256
"""In a chunk. With fewer, the products are slow."""


def rows_in_chunk(factors: Factors) -> int:
    """Each chunk adds to the whole gradient of the weight, so it should not be much smaller than that."""
    return max(FEWEST_ROWS, factors.inputs[0].size(-1) // 2)


class Score(NamedTuple):
    """A row's number is a sum of three terms, with these factors."""

    of_logsumexp: float
    of_target: float
    of_sum: float


class Rows(NamedTuple):
    """Those of a recipe that this rank computes.

    Attributes:
        places: Their indices in the recipe's matrix.
        targets: A word for each.
        weights: What each row's gradient is multiplied by.
    """

    places: Tensor
    targets: Tensor
    weights: Tensor


class Gradients:
    """Sums for each of a recipe's `factors.tensors`, in float32 at least. One that needs none keeps `None`."""

    def __init__(self, factors: Factors, are_needed: list[bool]) -> None:
        self._tensors = factors.tensors
        self.are_needed = are_needed
        self._sums: list[Tensor | None] = [None] * len(are_needed)

    def add(self, index: int, gradient: Tensor) -> None:
        """It may keep the tensor, and add to it."""
        total = self._sums[index]
        if total is None:
            self._sums[index] = gradient
        else:
            self._sums[index] = total.to(wide_dtype(total)).add_(gradient)

    def add_product(self, index: int, left: Tensor, right: Tensor) -> None:
        total = self._sums[index]
        if total is not None and total.dtype == left.dtype == wide_dtype(left):
            total.addmm_(left, right)
        else:
            self.add(index, left @ right)

    def add_rows(self, index: int, rows: Tensor, gradient: Tensor) -> None:
        """No row may occur twice among them with a gradient, or a GPU would add in any order."""
        total = self._sums[index]
        if total is None:
            total = self._sums[index] = gradient.new_zeros(self._tensors[index].shape)
        total.flatten(0, -2).index_add_(0, rows, gradient.to(total.dtype))

    def results(self) -> list[Tensor | None]:
        """Without any row they are zeros, as an optimizer treats `None` otherwise."""
        results: list[Tensor | None] = []
        for tensor, total, is_needed in zip(self._tensors, self._sums, self.are_needed, strict=True):
            if not is_needed:
                results.append(None)
            elif total is None:
                results.append(torch.zeros_like(tensor))
            else:
                results.append(total.to(tensor.dtype))
        return results


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def scores(recipe: Recipe, score: Score, rows: Rows, gradients: Gradients | None = None) -> Tensor:
    """Those of the rows. Their gradients are added to `gradients` on the way, if that is given."""
    if recipe.is_log_softmax:  # it subtracts the logsumexp from each logit, and so has none of its own
        score = score._replace(of_logsumexp=-score.of_target - score.of_sum * recipe.factors.words)
    results = [rows.weights.new_zeros(0)]
    with torch.autocast(rows.places.device.type, enabled=False):
        for chunk in _chunks(recipe, len(rows.places)):
            results.append(_scores_of_chunk(recipe, score, Rows(*(each[chunk] for each in rows)), gradients))
    return torch.cat(results)


def _chunks(recipe: Recipe, count: int) -> Iterator[slice]:
    size = rows_in_chunk(recipe.factors)
    for start in range(0, count, size):
        yield slice(start, start + size)


def _scores_of_chunk(recipe: Recipe, score: Score, rows: Rows, gradients: Gradients | None) -> Tensor:
    input_rows = recipe.rows[rows.places]
    inputs = recipe.inputs_at(input_rows)
    logits, slope = _logits(recipe, inputs, needs_slope=gradients is not None)

    own = recipe.own_words
    is_own = (rows.targets >= own.start) & (rows.targets < own.stop)
    is_invalid = (rows.targets < 0) | (rows.targets >= recipe.factors.words)  # which is to fail as it does in torch
    targets = (rows.targets - own.start).where(is_own, is_invalid * -1).unsqueeze(1)
    linear_terms = score.of_target * logits.gather(1, targets).squeeze(1).where(is_own, 0)
    if score.of_sum:
        linear_terms += score.of_sum * logits.sum(1)

    # From here on, the logits' memory holds their exponentials, and then their gradient.
    largest = logits.amax(1).nan_to_num(neginf=0)
    exponentials = logits.sub_(largest.unsqueeze(1)).exp_()
    logsumexp = exponentials.sum(1).log() + largest
    if recipe.groups.words is not None:
        of_ranks = _of_all_ranks(torch.stack([logsumexp, linear_terms]), recipe.groups.words)
        logsumexp = of_ranks[:, 0].logsumexp(0)
        linear_terms = of_ranks[:, 1].sum(0)

    if gradients is not None:
        weights = rows.weights.unsqueeze(1).to(logits.dtype)
        gradient = exponentials.mul_(score.of_logsumexp * weights * (largest - logsumexp).exp().unsqueeze(1))
        gradient.scatter_add_(1, targets, score.of_target * weights * is_own.unsqueeze(1))
        if score.of_sum:
            gradient.add_(score.of_sum * weights)
        if slope is not None:
            gradient.mul_(slope)
        _add_gradients(recipe.factors, input_rows, inputs, gradient.to(inputs[0].dtype), gradients)
    return score.of_logsumexp * logsumexp + linear_terms


def _logits(recipe: Recipe, inputs: list[Tensor], needs_slope: bool) -> tuple[Tensor, Tensor | float | None]:
    """Those of this rank's words, before any `log_softmax`, and the derivative of the steps unless it is 1."""
    logits = recipe.product(inputs)
    factor = 1.0
    curves = []
    for kind, value in recipe.steps:
        if kind == "log_softmax":
            break
        if kind == "cast":
            logits = logits.to(value)
        elif kind == "add":
            logits.add_(value[recipe.own_words])
        elif kind == "mul":
            logits.mul_(value)
            factor *= value
        elif kind == "div":
            logits.div_(value)
            factor /= value
        else:
            logits.tanh_()
            if needs_slope:
                curves.append(logits.to(wide_dtype(logits)).square().neg_().add_(1))
    slope: Tensor | float = factor
    for curve in curves:
        slope = curve.mul_(slope)
    return logits.to(wide_dtype(logits)), slope if curves or factor != 1 else None


def _add_gradients(factors: Factors, rows: Tensor, inputs: list[Tensor], gradient: Tensor, sums: Gradients) -> None:
    count = len(inputs)
    for index, (input, weight) in enumerate(zip(inputs, factors.weights, strict=True)):
        if sums.are_needed[index]:
            sums.add_rows(index, rows, gradient @ weight)
        if sums.are_needed[count + index]:
            sums.add_product(count + index, gradient.T, input)
    if factors.bias is not None and sums.are_needed[-1]:
        sums.add(2 * count, gradient.sum(0, dtype=wide_dtype(gradient)))


def likeliest_words(recipe: Recipe, places: Tensor) -> Tensor:
    """The `argmax` of these rows."""
    results = [places.new_zeros(0)]
    with torch.autocast(places.device.type, enabled=False):
        for chunk in _chunks(recipe, len(places)):
            logits, _ = _logits(recipe, recipe.inputs_at(recipe.rows[places[chunk]]), needs_slope=False)
            largest, words = logits.max(1)
            if recipe.groups.words is not None:
                ranks = _of_all_ranks(largest, recipe.groups.words).argmax(0, keepdim=True)
                words = _of_all_ranks(words + recipe.own_words.start, recipe.groups.words).gather(0, ranks).squeeze(0)
            results.append(words)
    return torch.cat(results)


def _of_all_ranks(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    stacked = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather(list(stacked), tensor.contiguous(), group=group)
    return stacked
