"""What the autograd graph of a loss says about it: whether it is a mean, and over what. No tensor's values are read."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .dtensor import local_part

Edge = tuple[Any, int]
"""A node of the graph, and which of its outputs is meant."""

_MEAN, _SUM = 1, 2  # torch's numbers for `reduction`
_SAME_VALUE = ("ToCopy", "Clone", "View", "Alias", "ReshapeAlias", "Squeeze", "Unsqueeze", "NanToNum")
_OF_WRAPPERS = ("_DDPSinkBackward", "RegisterPreBackwardFunctionBackward")  # each output is the input in its place


def nodes_behind(tensors: list[Tensor], is_end: Callable[[Any], bool] = lambda node: False) -> list[Any]:
    """The nodes that a backward pass from the tensors would run, up to and including those that are ends."""
    queue: list[Any] = list({tensor.grad_fn: None for tensor in tensors if tensor.grad_fn is not None})
    seen = set(queue)
    for node in queue:
        if is_end(node):
            continue
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                queue.append(following)
    return queue


def leaves_behind(loss: Tensor) -> list[Tensor]:
    """The tensors that its backward pass gives a gradient, but for those inside a reentrant checkpoint."""
    return [node.variable for node in nodes_behind([loss]) if hasattr(node, "variable")]


# Cross-entropies


Summands = list[Tensor | None]
"""What a loss is the sum of: the count of each mean cross-entropy in it, and `None` for each other term."""


def note_tokens(loss: Tensor, tokens: Tensor) -> None:
    """Say that a loss is a mean over that many tokens, where its graph does not show that."""
    note_summands(loss, [tokens])


def note_summands(loss: Tensor, summands: Summands) -> None:
    """The same for a sum."""
    node: Any = loss.grad_fn
    if node is not None and any(each is not None for each in summands):
        node.metadata["summands", loss.output_nr] = summands


def summands_of(loss: Tensor) -> Summands:
    """A cross-entropy that was multiplied by something is another term: the step may have weighted it, or summed it."""
    summands: Summands = []
    edges: list[Edge] = [(loss.grad_fn, loss.output_nr)]
    seen = set()
    while edges:
        node, output = _origin(edges.pop())
        if node is None:
            continue
        known = _known_summands(node, output)
        if known is not None:
            summands += known
        elif node.name() in ("AddBackward0", "SubBackward0") and node not in seen:
            seen.add(node)
            is_plain_sum = node.name() == "AddBackward0" and node._saved_alpha == 1
            edges += node.next_functions if is_plain_sum else node.next_functions[:1]
            summands += [] if is_plain_sum else [None]
        else:
            summands.append(None)
    return summands


def tokens_of_mean(loss: Tensor) -> Tensor | None:
    """What the loss's cross-entropy was divided by, if it is one such mean, alone or with other terms added."""
    counts = [each for each in summands_of(loss) if each is not None]
    return local_part(counts[0]) if len(counts) == 1 else None


def positions_of_mean(loss: Tensor) -> int:
    """How many tokens its cross-entropy could have had at most, or 0 if the graph does not tell."""

    def is_mean(node: Any) -> bool:
        return bool(node.name().startswith("NllLoss"))

    def is_end(node: Any) -> bool:
        return is_mean(node) or node.name().partition("Backward")[0] not in (*_SAME_VALUE, "Add", "Mul", "_DDPSink")

    return max((node._saved_target.numel() for node in nodes_behind([loss], is_end) if is_mean(node)), default=0)


def is_mean_over_tokens(loss: Tensor) -> bool:
    """Whether the loss is one mean cross-entropy and nothing else."""
    node, output = _origin((loss.grad_fn, loss.output_nr))
    return node is not None and len(_known_summands(node, output) or ()) == 1


def has_several_terms(loss: Tensor) -> bool:
    """Whether the loss is a sum or difference of numbers that each have a gradient."""

    def kind_of(node: Any) -> str:
        return str(node.name().partition("Backward")[0])

    def is_end(node: Any) -> bool:
        return kind_of(node) not in (*_SAME_VALUE, "Add", "Sub", "Rsub", "Neg", "Mul", "Div")

    sums = [node for node in nodes_behind([loss], is_end) if kind_of(node) in ("Add", "Sub", "Rsub")]
    is_sum = any(all(following is not None for following, _ in node.next_functions) for node in sums)
    return is_sum and not is_mean_over_tokens(loss)  # which label smoothing makes a sum


def _origin(edge: Edge, is_one_sample: bool = False) -> Edge:
    """Where a scalar was computed, before it was only copied, reshaped, shifted or handed on."""
    node, output = edge
    while node is not None and ("summands", output) not in node.metadata:
        name = node.name()
        if name in _OF_WRAPPERS:
            node, output = node.next_functions[output]
        elif is_one_sample and _reduced_count(node) == 1 and node._saved_self_sym_sizes:  # a mean over the samples
            break
        elif _keeps_value(node):
            node, output = node.next_functions[0]
        else:
            break
    return node, output


def _keeps_value(node: Any) -> bool:
    if node.name() == "AddBackward0":  # of a constant, such as the 0 that `sum` begins with
        return node.next_functions[1][0] is None
    return node.name().partition("Backward")[0] in _SAME_VALUE or _reduced_count(node) == 1


def _known_summands(node: Any, output: int) -> Summands | None:
    """Those that were noted, or the count of a node that is itself a mean cross-entropy."""
    noted: Summands | None = node.metadata.get(("summands", output))
    if noted is not None:
        return noted
    if node.name() == "AddBackward0":  # label smoothing: torch scales two terms by numbers, as Python code cannot
        terms = [each for each, _ in node.next_functions]
        if not all(each is not None and each.name() == "MulBackward1" for each in terms):
            return None
        node = terms[0].next_functions[0][0]
    if node.name().startswith("NllLoss") and node._saved_reduction == _MEAN:
        return [node._saved_total_weight]
    return None


# Other means


class Term(NamedTuple):
    """A part of a loss: `weight` times the mean of `size` values. A sum has its size in its weight."""

    weight: float
    size: int


def terms_of(loss: Tensor, samples: int) -> list[Term] | None:
    """The loss as means and sums, scaled by Python numbers and added up. It is `None` if it is anything else."""
    terms = []
    edges: list[tuple[Edge, float]] = [((loss.grad_fn, loss.output_nr), 1.0)]
    while edges:
        edge, factor = edges.pop()
        node, _ = _origin(edge, is_one_sample=samples == 1)
        if node is None:
            continue
        term = _term_of(node)
        if term is not None:
            terms.append(Term(factor * term.weight, term.size))
            continue
        factors = list(_factors_of(node))
        if not factors:
            return None
        for following, inner in zip(node.next_functions, factors, strict=False):
            edges.append((following, factor * inner))
    return terms


def selects_by_mask(node: Any) -> bool:
    """Whether how much comes out of the node depends on the values of a mask."""
    if node.name() == "IndexBackward0":
        return any(each is not None and each.dtype == torch.bool for each in node._saved_indices)
    return bool(node.name() == "MaskedSelectBackward0")


def _reduced_count(node: Any) -> int | None:
    """How many values a `mean` or `sum` was given."""
    if node.name().startswith(("MeanBackward", "SumBackward")):
        return int(math.prod(node._saved_self_sym_sizes))
    return None


def _term_of(node: Any) -> Term | None:
    count = _reduced_count(node)
    if count is not None:
        return Term(1.0 if node.name().startswith("Mean") else float(count), count)
    # The losses of `torch.nn.functional`. These kinds divide by something other than their number of values.
    if node.name().startswith(("NllLoss", "MultiMargin", "MultilabelMargin")):
        return None
    reduction = getattr(node, "_saved_reduction", None)
    if reduction in (_MEAN, _SUM):
        count = node._saved_self.numel()
        return Term(1.0 if reduction == _MEAN else float(count), count)
    return None


def _factors_of(node: Any) -> Iterator[float]:
    """What the node multiplies each of its inputs by, if it is linear in them."""
    kind = node.name().partition("Backward")[0]
    if kind == "Add":
        yield from (1.0, float(getattr(node, "_saved_alpha", 1)))
    elif kind == "Sub":
        yield from (1.0, -float(getattr(node, "_saved_alpha", 1)))
    elif kind == "Rsub":
        yield from (-float(node._saved_alpha), 1.0)
    elif kind == "Neg":
        yield -1.0
    elif kind in ("Mul", "Div") and _is_python_number(node._saved_other):
        number = float(node._saved_other)
        if kind == "Mul":
            yield number
        elif number:
            yield 1 / number


def _is_python_number(saved: Any) -> bool:
    """torch saves one as a tensor, which unlike others leaves the dtype of a result to the other operand."""
    if not isinstance(saved, Tensor):
        return saved is not None
    narrow = torch.float16 if saved.is_floating_point() else torch.int8
    if saved.dtype not in (torch.float64, torch.int64):
        return False
    return torch.result_type(saved, torch.empty((), dtype=narrow, device="cpu")) == narrow
