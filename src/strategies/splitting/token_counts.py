"""A cross-entropy is a mean over the tokens that are not ignored, and micro-batches may have more or fewer."""

import warnings
from typing import Any

from torch import Tensor

from .probing import nodes_behind

MICRO_BATCHES_A_STAGE = 4
"""With these, a stage is idle for under a fifth of a batch's time."""

_CHECKED_BATCHES = 10
_KEEP_THE_VALUE = ("ToCopyBackward", "CloneBackward", "ViewBackward", "AliasBackward")
_MEAN = 1


def tokens_of_mean(loss: Tensor) -> Tensor | None:
    """What the loss was divided by, if it is one such mean and nothing else."""
    node: Any = loss.grad_fn
    while node is not None and node.name().startswith(_KEEP_THE_VALUE):
        node = node.next_functions[0][0]
    return node._saved_total_weight if _is_mean(node) else None


def _is_mean(node: Any) -> bool:
    return node is not None and node.name().startswith("NllLoss") and node._saved_reduction == _MEAN


class TokenCounts:
    """Warns, in the first batches, where micro-batches are weighed by their samples but differ in their tokens."""

    def __init__(self, advice: str = "Return its number of tokens from training_step, as loss_weight.") -> None:
        self._advice, self._batches = advice, 0
        self._rates: list[list[float]] = []

    def note(self, loss: Tensor, samples: float) -> None:
        """Before a micro-batch's backward pass."""
        if self._batches < _CHECKED_BATCHES and samples:
            means = filter(_is_mean, nodes_behind([loss], _is_mean))
            self._rates.append([float(node._saved_total_weight) / samples for node in means])

    def end_batch(self) -> None:
        """After the last."""
        rates, self._rates, self._batches = self._rates, [], self._batches + 1
        if any(max(each) > 1.01 * min(each) for each in zip(*rates, strict=False)):
            self._batches = _CHECKED_BATCHES
            warnings.warn(  # the last stage's rank is not rank zero
                "The loss holds a mean over tokens, and the micro-batches have different numbers of those a sample. "
                f"The update is therefore not that of the whole batch. {self._advice}",
                stacklevel=2,
            )
