"""The functions that reduce logits over the words, and so never need all rows at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ...errors import MisconfigurationException
from ...integrations.tensors import write_count
from . import steps
from .chunks import Gradients, Rows, Score, likeliest_words, scores, wide_dtype
from .gradient import LazyGradient
from .logits import LazyLogits
from .matrix import LayerCall
from .recipe import Recipe


def cross_entropy(input: Any, target: Any, label_smoothing: float = 0.0, **options: Any) -> Any:
    if not 0 <= label_smoothing <= 1 or not isinstance(input, LazyLogits):
        return NotImplemented
    score = Score(1.0, label_smoothing - 1, -label_smoothing / input.matrix.words)
    return _loss(F.cross_entropy, score, input, target, **options)


def nll_loss(input: Any, target: Any, **options: Any) -> Any:
    return _loss(F.nll_loss, Score(0.0, -1.0, 0.0), input, target, **options)


def _loss(
    plain: Any, score: Score, logits: Any, target: Any, ignore_index: int = -100, reduction: str = "mean", **others: Any
) -> Any:
    """`others` are the weights of classes, and the older spellings of `reduction`."""
    if not isinstance(logits, LazyLogits) or any(value is not None for value in others.values()):
        return NotImplemented
    found = logits.rows_along(1)
    if found is None or not _are_words(target, logits) or target.shape != found[1]:
        return NotImplemented
    targets = target.flatten()
    has_label = targets != ignore_index
    call = logits.matrix.call
    if call.padded is not None:
        call.padded.note_reads(has_label & call.padded.mask.flatten()[found[0].rows])

    job = _Job(found[0], score, targets.where(has_label, 0), has_label, dimension=1, is_summed=reduction != "none")
    losses = job.run(logits)
    # torch reduces them, so that the loss has its usual graph, and so counts by its tokens.
    loss = F.nll_loss(-losses.unsqueeze(1), has_label.long() - 1, ignore_index=-1, reduction=reduction)
    if reduction == "none":
        loss = loss.view(target.shape)
    return loss.to(plain(logits.new_empty(0, 1), target.new_empty(0), reduction="none").dtype)


def gather(input: Any, dim: Any, index: Any, **options: Any) -> Any:
    """Of one word for each row."""
    found = input.rows_along(dim) if isinstance(input, LazyLogits) and not options else None
    if found is None or not _are_words(index, input) or index.ndim != input.ndim or index.size(dim) != 1:
        return NotImplemented
    if index.squeeze(dim).shape != found[1]:
        return NotImplemented
    job = _Job(found[0], Score(0.0, 1.0, 0.0), index.flatten(), None, dim)
    return _guarded(job.run(input), found[0], input.matrix.call).view(index.shape).to(input.dtype)


def logsumexp(input: Any, dim: Any, keepdim: bool = False, **options: Any) -> Any:
    found = input.rows_along(dim) if type(dim) is int and not options else None
    if found is None:
        return NotImplemented
    recipe, shape = found
    job = _Job(recipe, Score(1.0, 0.0, 0.0), torch.zeros_like(recipe.rows), None, dim)
    result = _guarded(job.run(input), recipe, input.matrix.call).view(shape)
    result = result.to(input.new_empty(0, 1).logsumexp(-1).dtype)  # autocast has a say
    return result.unsqueeze(dim) if keepdim else result


def argmax(input: Any, dim: int | None = None, keepdim: bool = False, **options: Any) -> Any:
    found = input.rows_along(dim) if dim is not None and not options else None
    if found is None or dim is None:
        return NotImplemented
    recipe, shape = found
    if recipe.groups.words is not None:
        recipe.groups.check_all_come()
    with torch.no_grad():
        places = _places(recipe, None, input.matrix.call)[0]
        words = torch.zeros_like(recipe.rows).index_copy_(0, places, likeliest_words(recipe, places))
    words = _guarded(words, recipe, input.matrix.call).view(shape)
    return words.unsqueeze(dim) if keepdim else words


def _needs_values(logits: Any, *_: Any, **__: Any) -> Any:
    """The program wants the logits' own gradient, to keep."""
    logits.matrix.values("requires_grad_ or retain_grad")
    return NotImplemented


LazyLogits.fused_functions = {
    **dict.fromkeys(("cross_entropy", "_cross_entropy"), cross_entropy),  # the second is `compiled_losses`' stand-in
    **dict.fromkeys(("nll_loss", "_nll_loss"), nll_loss),
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), partial(steps.scaled, "mul")),
    **dict.fromkeys(("div", "__truediv__"), partial(steps.scaled, "div")),
    **dict.fromkeys(("add", "__add__"), steps.biased),
    **dict.fromkeys(("requires_grad_", "retain_grad"), _needs_values),
    "tanh": steps.tanh,
    "log_softmax": steps.log_softmax,
    "__getitem__": steps.masked_rows,
    "gather": gather,
    "logsumexp": logsumexp,
    "argmax": argmax,
}


def _are_words(indices: Any, logits: Tensor) -> bool:
    return type(indices) is Tensor and indices.dtype == torch.int64 and indices.device == logits.device


def _guarded(result: Tensor, recipe: Recipe, call: LayerCall) -> Tensor:
    if call.padded is None:
        return result
    return call.padded.guard(result, call.padded.mask.flatten()[recipe.rows])


def _places(recipe: Recipe, is_wanted: Tensor | None, call: LayerCall) -> tuple[Tensor, Tensor]:
    """The rows to compute, and which rows count. Where the host cannot wait to learn that, more are computed."""
    most = len(recipe.rows)
    may_drop_rows = is_wanted is not None
    if is_wanted is None:
        is_wanted = torch.ones_like(recipe.rows, dtype=torch.bool)
    padded = call.padded
    if padded is not None and padded.shadows is None:
        is_wanted = is_wanted & ~padded.mask.flatten()[recipe.rows]
        most = min(most, padded.others or most)
        may_drop_rows = True
    if may_drop_rows and call.host_reads.take_wait(is_wanted):
        return is_wanted.nonzero().squeeze(1), is_wanted
    if most == len(recipe.rows):
        return torch.arange(most, device=recipe.rows.device), is_wanted
    return is_wanted.byte().argsort(descending=True, stable=True)[:most], is_wanted


@dataclass
class _Job:
    """A score for each row. One that is not wanted gets zero.

    Attributes:
        dimension: Where the logits have their words.
        is_summed: Whether all rows will get the same gradient.
    """

    recipe: Recipe
    score: Score
    targets: Tensor
    is_wanted: Tensor | None
    dimension: int
    is_summed: bool = False

    def run(self, logits: LazyLogits) -> Tensor:
        groups = self.recipe.groups
        is_trained = logits.requires_grad and torch.is_grad_enabled()
        # A metric may be for one rank alone. And a rank that has all words can have computed the logits by itself.
        if not is_trained or groups.rows is not None:
            groups.check_all_come()
        places, is_wanted = _places(self.recipe, self.is_wanted, logits.matrix.call)
        if groups.rows is not None:
            places = places.tensor_split(groups.rows.size())[groups.rows.rank()]
        # In float16, gradients have to wait for the scale of the loss.
        is_early = is_trained and self.is_summed and self.recipe.factors.inputs[0].dtype != torch.float16
        result: Tensor = _Scores.apply(logits, self, places, is_wanted, is_early)  # type: ignore[no-untyped-call]
        return result


class _Scores(torch.autograd.Function):
    """With `is_early`, the forward pass computes the gradients too, and the backward pass only scales them."""

    @staticmethod
    def forward(
        context: Any, logits: LazyLogits, job: _Job, places: Tensor, is_wanted: Tensor, is_early: bool
    ) -> Tensor:
        recipe = job.recipe
        weights = is_wanted.to(wide_dtype(logits))
        sums = None
        if is_early:
            sums = Gradients(recipe.factors, [each.requires_grad for each in recipe.factors.tensors])
        own = scores(recipe, job.score, Rows(places, job.targets[places], weights[places]), sums)
        result = torch.zeros_like(weights).index_copy_(0, places, own.to(weights.dtype)).where(is_wanted, 0)
        if recipe.groups.rows is not None:
            dist.all_reduce(result, group=recipe.groups.rows)

        context.score = job.score
        context.dimension = job.dimension
        context.shape = logits.shape
        context.dtype = logits.dtype
        recipe.save(context, places, job.targets, is_wanted, *([] if sums is None else sums.results()))  # type: ignore[arg-type]
        return result

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        recipe, (places, targets, is_wanted, *early) = Recipe.saved_in(context)
        weights = gradients[0].where(is_wanted, 0)
        score = context.score
        versions = [write_count(each) for each in recipe.factors.weights]
        compute = partial(_whole_gradient, recipe, versions, score, targets, weights, context.shape, context.dimension)
        if torch.is_grad_enabled():  # for a derivative of the gradient
            return compute(), None, None, None, None

        if recipe.groups.rows is not None:  # the ranks' gradients are averaged, but each has only some rows
            weights = weights * recipe.groups.rows.size()
        if early:
            term = partial(_add_scaled, early, weights.sum() / is_wanted.sum().clamp(min=1))
        else:
            term = partial(_add_late, recipe, score, Rows(places, targets[places], weights[places]))
        return LazyGradient(context.shape, context.dtype, weights.device, [term], compute), None, None, None, None


def _add_scaled(early: Sequence[Tensor | None], factor: Tensor, sums: Gradients) -> None:
    for index, gradient in enumerate(early):
        if gradient is not None and sums.are_needed[index]:
            sums.add(index, gradient * factor)


def _add_late(recipe: Recipe, score: Score, rows: Rows, sums: Gradients) -> None:
    if rows.places.is_cpu and recipe.groups.words is None:  # as for the prompt in DPO
        has_weight = rows.weights != 0
        rows = Rows(*(each[has_weight] for each in rows))
    scores(recipe, score, rows, sums)


def _whole_gradient(
    recipe: Recipe,
    versions: list[int],
    score: Score,
    targets: Tensor,
    weights: Tensor,
    shape: torch.Size,
    dimension: int,
) -> Tensor:
    """That of the logits themselves."""
    if versions != [write_count(each) for each in recipe.factors.weights]:
        raise MisconfigurationException(
            "Under fused_loss, the gradient of the logits is computed when it is read, but the weights have changed "
            "since the backward pass. Keep a clone() of it."
        )
    gradient = score.of_logsumexp * recipe.values().to(weights.dtype).softmax(-1) + score.of_sum
    gradient = gradient.scatter_add(1, targets.unsqueeze(1), torch.full_like(weights, score.of_target).unsqueeze(1))
    sizes = list(shape)
    words = sizes.pop(dimension)
    return (gradient * weights.unsqueeze(1)).view(*sizes, words).movedim(-1, dimension)
