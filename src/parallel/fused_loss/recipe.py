"""How some logits are to be computed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ...distributed.rendezvous import patience_of
from ...errors import MisconfigurationException
from ..collectives import gather, shard_sizes


class Factors(NamedTuple):
    """The logits are the sum of each `inputs[i] @ weights[i].T`, and the bias. LoRA adds a pair.

    Attributes:
        words: How many there are. Under tensor parallelism, the weights have only this rank's.
    """

    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    bias: Tensor | None
    words: int

    @property
    def tensors(self) -> list[Tensor]:
        bias = [] if self.bias is None else [self.bias]
        return [*self.inputs, *self.weights, *bias]

    def with_tensors(self, tensors: Sequence[Any]) -> "Factors":
        """The inverse of `tensors`."""
        count = len(self.inputs)
        bias = tensors[2 * count] if len(tensors) > 2 * count else None
        return Factors(tuple(tensors[:count]), tuple(tensors[count : 2 * count]), bias, self.words)


class Step(NamedTuple):
    """What is done to the output layer's result. Only casts follow a `log_softmax`. No recipe holds `"rows"`."""

    kind: Literal["cast", "mul", "div", "add", "tanh", "log_softmax", "rows"]
    value: Any = None


@dataclass(frozen=True)
class Groups:
    """The ranks that share the work on one batch.

    Attributes:
        words: Those between which the words are divided.
        rows: Those between which the rows are.
        host: All of them, over gloo.
    """

    words: ProcessGroup | None = None
    rows: ProcessGroup | None = None
    host: ProcessGroup | None = None

    def check_all_come(self) -> None:
        """Before a collective that the step may have asked for on only some ranks."""
        if self.host is None:
            return
        try:
            work = dist.barrier(self.host, async_op=True)
            work.wait(timedelta(seconds=patience_of(self.host.rank())))
        except (RuntimeError, ValueError) as error:
            raise MisconfigurationException(
                "Under fused_loss, the ranks that share a batch compute its logits together, but not all have come to "
                "use them. Do so on every rank, in the step, and keep the result."
            ) from error


@dataclass(frozen=True)
class Recipe:
    """For a matrix with a row of logits for each of `rows`, which are indices into the flattened inputs."""

    factors: Factors
    rows: Tensor
    steps: tuple[Step, ...]
    groups: Groups

    @property
    def is_log_softmax(self) -> bool:
        return any(step.kind == "log_softmax" for step in self.steps)

    @property
    def word_counts(self) -> list[int]:
        """Those of each rank."""
        if self.groups.words is None:
            return [self.factors.words]
        return shard_sizes(self.factors.words, self.groups.words.size())

    @property
    def own_words(self) -> slice:
        rank = 0 if self.groups.words is None else self.groups.words.rank()
        start = sum(self.word_counts[:rank])
        return slice(start, start + self.word_counts[rank])

    def inputs_at(self, rows: Tensor) -> list[Tensor]:
        """Each input's."""
        return [each.flatten(0, -2).index_select(0, rows) for each in self.factors.inputs]

    def product(self, inputs: list[Tensor]) -> Tensor:
        """The output layer's result for these, and for this rank's words."""
        first, *others = self.factors.weights
        logits = F.linear(inputs[0], first, self.factors.bias)
        for input, weight in zip(inputs[1:], others, strict=True):
            logits.addmm_(input, weight.T)
        return logits

    def values(self) -> Tensor:
        """The whole matrix, by ordinary operators."""
        with torch.autocast(self.rows.device.type, enabled=False):
            logits = self.product(self.inputs_at(self.rows))
            if self.groups.words is not None:
                self.groups.check_all_come()
                logits = gather(logits, -1, self.word_counts, self.groups.words)
            for step in self.steps:
                logits = apply_step(step, logits)
        return logits

    def save(self, context: Any, *others: Tensor) -> None:
        """For a backward pass, after which autograd frees the large tensors."""
        tensors = self.factors.tensors
        context.recipe = replace(self, factors=self.factors.with_tensors([None] * len(tensors)))
        context.factor_count = len(tensors)
        context.save_for_backward(*tensors, *others)

    @staticmethod
    def saved_in(context: Any) -> tuple["Recipe", list[Tensor]]:
        """What `save` was given."""
        tensors = context.saved_tensors
        factors = context.recipe.factors.with_tensors(tensors[: context.factor_count])
        return replace(context.recipe, factors=factors), list(tensors[context.factor_count :])


def apply_step(step: Step, logits: Tensor) -> Tensor:
    """As the user's code would have."""
    if step.kind == "cast":
        return logits.to(step.value)
    if step.kind == "log_softmax":
        return logits.log_softmax(-1)
    if step.kind == "tanh":
        return logits.tanh()
    result: Tensor = getattr(torch, step.kind)(logits, step.value)
    return result
