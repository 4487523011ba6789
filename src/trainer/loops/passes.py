"""One pass over validation, test or prediction data: what those loops share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from ...data.feed import Feed
from ...data.source import END
from ...utils.modes import restoring_modes
from ..run.hooks import positional_range
from ..state.states import RunningStage, TrainerFn
from .padding import filler_step
from .transfer import batch_transfer

if TYPE_CHECKING:
    from ..trainer import Trainer

_HOOK_WORDS = {"val": "validation", "test": "test", "predict": "predict"}


class Pass:
    """Runs a step method over each loader in turn, with the hooks around it.

    All ranks take equally many steps, so that collectives inside a step meet. A rank that has run out borrows
    another's batch for a filler step.
    """

    def __init__(self, trainer: Trainer, stage: RunningStage) -> None:
        self.trainer, self.stage = trainer, stage
        self.slot = trainer._data[stage.dataloader_prefix]
        self.word = _HOOK_WORDS[self.slot.kind]
        trainer.state.stage = stage
        if self.slot.limit != 0 and self.slot.needs_loading():
            self.slot.load()
        self.feeds = self.slot.feeds or []
        self._most_batches = trainer.num_sanity_val_steps if stage == RunningStage.SANITY_CHECKING else float("inf")
        self._transfer = batch_transfer(trainer)
        self._step = trainer._timed(f"{self.word}_step", getattr(trainer.strategy, f"{self.word}_step"))
        self._step_range = positional_range(getattr(trainer.lightning_module, f"{self.word}_step"))

    def hook(self, moment: str) -> Any:
        """This stage's `on_<stage>_<moment>` hook."""
        return getattr(self.trainer._hooks, f"on_{self.word}_{moment}")

    def has_batches(self) -> bool:
        """Open the first loader, and tell whether any rank has a batch in any."""
        for feed in self.feeds:
            feed.set_epoch(self.trainer.current_epoch)
        if self.feeds:
            self.feeds[0].open()
        has_some = any(not feed.is_exhausted if feed.is_open else feed.length != 0 for feed in self.feeds)
        if self.trainer.strategy.reduce_boolean_decision(has_some, all=False):
            return True
        self.slot.close()
        if self.slot.limit != 0 and (self.feeds or self.trainer.state.fn != TrainerFn.FITTING):
            self.slot.warn_if_empty(0)
        return False

    @contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        """No gradients, and the module in evaluation mode."""
        trainer = self.trainer
        # Tensors made under inference mode cannot be trained on afterwards.
        infers = (
            trainer.inference_mode and trainer.strategy.allows_inference_mode and trainer.state.fn != TrainerFn.FITTING
        )
        back_to_training = self.hook("model_train")
        modes = nullcontext() if back_to_training else restoring_modes(trainer.lightning_module)
        with trainer.strategy.evaluating(), torch.inference_mode() if infers else torch.no_grad(), modes:
            trainer._hooks.always(f"on_{self.word}_model_eval")()
            yield
            back_to_training()

    def run_loaders(self) -> None:
        """Run every batch of every loader."""
        metrics = self.trainer._metrics
        for index, feed in enumerate(self.feeds):
            if index:
                feed.open()
            metrics.dataloader_idx = index if len(self.feeds) > 1 else None
            batch_idx = -1
            for batch_idx, (batch, is_borrowed) in enumerate(self._batches(feed)):
                with filler_step(self.trainer) if is_borrowed else nullcontext():
                    self._run_batch(batch, batch_idx, index)
                self.after_batch(index)
            feed.close()
            if batch_idx < 0:
                self.slot.warn_if_empty(index)

    def after_step(self, output: Any, index: int) -> None:
        """Called with what the step method returned for a batch of loader `index`."""

    def after_batch(self, index: int) -> None:
        """Called after a batch's hooks."""

    def _run_batch(self, batch: Any, batch_idx: int, index: int) -> None:
        metrics = self.trainer._metrics
        batch = metrics.batch = self._transfer(batch, index)
        has_several = len(self.feeds) > 1
        self.hook("batch_start").call_for_loader(index, has_several, batch, batch_idx)
        fewest, most = self._step_range
        arguments = (batch, batch_idx, index)[: min(most, 3 if has_several else max(fewest, 2))]
        outer, metrics.hook = metrics.hook, f"{self.word}_step"
        output = self._step(*arguments)
        metrics.hook = outer
        self.after_step(output, index)
        self.hook("batch_end").call_for_loader(index, has_several, output, batch, batch_idx)

    def _batches(self, feed: Feed) -> Iterator[tuple[Any, bool]]:
        """Each batch, and whether it is another rank's."""
        strategy = self.trainer.strategy
        lengths = strategy.all_gather_object(feed.length if feed.has_sure_length else 0)
        common = min(length or 0 for length in lengths)
        for count in itertools.count():
            if count >= self._most_batches:
                return
            batch = feed.fetch()
            holders = [batch is not END] if count < common else strategy.all_gather_object(batch is not END)
            if not any(holders):
                return
            if all(holders):
                yield batch, False
            else:
                lent = strategy.broadcast(None if batch is END else batch, src=holders.index(True))
                yield (lent, True) if batch is END else (batch, False)
