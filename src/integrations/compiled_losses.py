"""Counting the tokens of a cross-entropy in compiled code, whose autograd graph is a single node.

The compiler traces these stand-ins with the user's code, so the count becomes an output of the compiled function. A
`TorchFunctionMode` would also see terms that are added, but the compiler mixes up its calls after a graph break.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .loss_graph import note_tokens
from .replacing import replacing

_torchs_cross_entropy = F.cross_entropy
_torchs_nll_loss = F.nll_loss
_means: list[tuple[Tensor, Tensor]] = []


@contextmanager
def counting_compiled_tokens() -> Iterator[None]:
    """The context of a training step. Afterwards, `tokens_of_mean` knows the losses that compiled code has returned."""
    if F.cross_entropy is not _torchs_cross_entropy or F.nll_loss is not _torchs_nll_loss:  # another library's
        yield
        return
    try:
        with replacing(vars(F), cross_entropy=_cross_entropy, nll_loss=_nll_loss):
            yield
        for loss, tokens in _means:
            note_tokens(loss, tokens)
    finally:
        _means.clear()


def _cross_entropy(*args: Any, **kwargs: Any) -> Tensor:
    loss = _torchs_cross_entropy(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        _count_tokens(loss, *args, **kwargs)
    return loss


def _nll_loss(*args: Any, **kwargs: Any) -> Tensor:
    loss = _torchs_nll_loss(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        _count_tokens(loss, *args, **kwargs)
    return loss


def _count_tokens(
    loss: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> None:
    """Note what `cross_entropy` has divided by, given its result and its arguments."""
    is_mean = reduction == "mean" and size_average is not False and reduce is not False
    if not is_mean or not loss.requires_grad or target.is_floating_point():
        return
    counts = target != ignore_index
    if weight is None:
        _means.append((loss, counts.sum()))
    else:
        _means.append((loss, (weight[torch.where(counts, target, 0)] * counts).sum()))
