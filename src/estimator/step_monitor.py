"""Watching the steps of a trial, and sorting its memory into kinds."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..trainer.callbacks.callback import Callback
from ..utils.placeholder import is_on_this_rank
from .memory_tracker import MemoryTracker
from .traffic import Sent

STEPS = 2
"""The second is the first to begin with the optimizer's state."""


class Measured(BaseException):
    """Ends the trial, before any hook can act on the made-up weights."""


class StepMonitor(Callback):
    """Reads the tracker at the points of a step where each kind of tensor is complete."""

    def __init__(self, tracker: MemoryTracker, sent: Sent) -> None:
        self._tracker = tracker
        self._sent = sent
        self._sent_after_batches: list[Sent] = []
        self._sizes = dict.fromkeys(("weights", "gradients", "optimizer", "activations"), 0)
        self._of_update: set[int] = set()
        self._first_change = self._batch_start = 0
        self._kept: list[dict[int, int]] = []
        self._update_start: int | None = None
        self._idle: set[str] | None = None

    def _count(self, kind: str, values: Iterable[Any]) -> None:
        numbers = self._tracker.enter_all(each for each in values if isinstance(each, Tensor))
        self._of_update |= numbers
        self._sizes[kind] = max(self._sizes[kind], sum(self._tracker.sizes[number] for number in numbers))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._count("weights", (*pl_module.parameters(), *pl_module.buffers()))
        self._first_change = len(self._tracker.changes)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._batch_start = self._tracker.mark()
        self._kept = []

    def note_backward(self) -> None:
        """As a backward pass begins."""
        self._kept.append({number: size for number, size in self._tracker.sizes.items() if number > self._batch_start})

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._count("gradients", (parameter.grad for parameter in pl_module.parameters()))
        own = ((name, each) for name, each in pl_module.named_parameters() if is_on_this_rank(each))
        idle = {name for name, each in own if each.requires_grad and each.grad is None}
        self._idle = idle if self._idle is None else self._idle & idle
        self._update_start = self._tracker.mark()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._sent_after_batches.append(self._sent.copy())
        # The first batch holds a strategy's checks too. What outlasts a batch, as gradients do, is no activation.
        if batch_idx:
            for kept in self._kept:
                freed = sum(size for number, size in kept.items() if number not in self._tracker.sizes)
                self._sizes["activations"] = max(self._sizes["activations"], freed)
        self._count("optimizer", tree_leaves([list(each.state.values()) for each in trainer.optimizers]))
        if self._update_start is not None:
            self._of_update.update(range(self._update_start, self._tracker.mark()))
            self._update_start = None
        # Under manual optimization, one batch may step several optimizers.
        if batch_idx + 1 >= STEPS * trainer.accumulate_grad_batches and trainer.global_step >= STEPS:
            raise Measured

    def sizes(self, is_offloaded: bool) -> dict[str, int]:
        """Those of an `Estimate`. If the update `is_offloaded`, all that belongs to it is on the host."""
        peak = self._tracker.peak(self._first_change, self._of_update if is_offloaded else ())
        if not is_offloaded:
            return self._sizes | {"peak": peak}
        activations = self._sizes["activations"]
        return {"activations": activations, "peak": peak, "on_host": sum(self._sizes.values()) - activations}

    def sent(self, accumulated: int) -> Sent:
        """In an optimizer step of that many batches, of which all but the last are alike."""
        *_, first, second, last = [Counter(), *self._sent_after_batches]
        return last - second + Counter({ranks: count * (accumulated - 1) for ranks, count in (second - first).items()})

    def warnings(self) -> list[str]:
        """Why the sizes may be too low."""
        if not self._idle:
            return []
        return [
            f"{min(self._idle)} and {len(self._idle) - 1} more trained parameters got no gradient. If other batches "
            "reach them, as with experts, their gradients and optimizer state come on top."
        ]
