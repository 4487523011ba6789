"""The order of the forward and backward passes of a batch's micro-batches. The Trainer and Fabric both run these."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from torch import Tensor

from ..parallel.pipeline.stage import Pipeline
from ..strategies import Strategy
from ..strategies.overrides import overrides


class Passes(Protocol):
    """One micro-batch's forward and backward pass. Each front door has its own kind.

    Attributes:
        batch: The micro-batch.
    """

    batch: Any

    def forward(self, batch: Any, fraction: float = 1.0) -> Tensor | None:
        """The loss as it counts in the update, if there is one. In a pipeline, only the last stage has one."""

    def backward(self, loss: Tensor | None, is_last: bool = True) -> None:
        """Add the loss's gradients. `is_last` is false where the batch has further backward passes."""


NO_BATCH: Any = object()
"""In place of a batch, on a rank that has none but has to take part in the others' collectives."""


def in_turn(
    strategy: Strategy,
    micro_batches: Iterable[Passes],
    count: int,
    no_sync: Callable[[], AbstractContextManager[Any]],
) -> None:
    """Run each micro-batch forward and backward before the next. All but the last run under `no_sync`."""
    is_overridden = overrides(strategy, "forward_backward")
    for index, passes in enumerate(micro_batches):
        with nullcontext() if index == count - 1 else no_sync():
            if is_overridden and passes.batch is not NO_BATCH:
                strategy.forward_backward(passes.batch, passes.forward, passes.backward)
            else:
                loss = passes.forward(passes.batch)
                passes.backward(loss)


def one_forward_one_backward(stage: Pipeline, micro_batches: Iterable[Passes], count: int) -> None:
    """Run a stage of a pipeline. It holds the activations of no more micro-batches than there are stages."""
    # Until the first gradients come back from the last stage, there is time for one forward pass for each later stage.
    warm_up = min(stage.later_stages, count)

    for index, passes in enumerate(micro_batches):
        loss = passes.forward(passes.batch)
        stage.end_forward()
        if index < warm_up:
            continue
        # From here on, each forward pass is followed by the backward pass of the oldest micro-batch that waits.
        # That is another one than `passes` only before the last stage, where no `passes` has a loss or a weight.
        with stage.oldest_backward(loss) as oldest_loss:
            passes.backward(oldest_loss, is_last=warm_up == 0 and index == count - 1)

    # Cool down: as many backward passes are left as the warm-up had forward passes.
    for index in range(warm_up):
        with stage.oldest_backward(None) as oldest_loss:
            passes.backward(oldest_loss, is_last=index == warm_up - 1)
