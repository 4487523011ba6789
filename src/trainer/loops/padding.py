"""Padding batches: a rank whose data has run out keeps the others company, and forgets that it did."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ...integrations.torchmetrics.metric import is_metric
from ...utils.undo import Gathered, undo_of
from ..metrics.buffer import DROPPED
from ..run.run import Run


@contextmanager
def padding_batch(run: Run, drops_logs: bool = True, undoes_counters: bool = True) -> Iterator[None]:
    """Undo what the block adds to the attributes of the module and the callbacks, and drop what it logs.

    Without `undoes_counters`, only the updates of torchmetrics objects are undone.
    """
    ranks = run.strategy.ranks
    gathered = Gathered()  # what came from other ranks is real, so what is computed from it stays
    undo = attribute_undo(run, gathered) if undoes_counters else metric_undo(run)
    outer_listener = ranks.on_padding_gather
    with ExitStack() as stack:

        def note(tensors: Any) -> None:
            if not gathered.values:
                stack.enter_context(gathered)
            gathered.add(tensors)

        if drops_logs:
            stack.enter_context(run.metrics.buffered(DROPPED))
        ranks.on_padding_gather = note
        try:
            yield
        finally:
            ranks.on_padding_gather = outer_listener
            undo()


def attribute_undo(run: Run, shared: Gathered | None = None) -> Callable[[], None]:
    """A function that puts back what the module and the callbacks have counted or collected from now on."""
    return undo_of([*run.module.modules(), *run.settings.callbacks], shared)


def metric_undo(run: Run) -> Callable[[], None]:
    """As `attribute_undo`, for their torchmetrics objects alone."""
    held = [value for callback in run.settings.callbacks for value in vars(callback).values()]
    roots = [root for root in (run.module, *held) if isinstance(root, nn.Module)]
    return undo_of([part for root in roots for part in root.modules() if is_metric(part)])
