"""One pass over validation, test or prediction data: what those loops share."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ...data.feed import Feed
from ...data.repeats import once_for_ranks
from ...data.sampling import is_map_style
from ...data.source import END
from ...strategies.overrides import step_function
from ...utils.modes import restoring_modes
from ..profilers.profiler import timed
from ..run.hooks import positional_range
from ..run.run import Run
from ..state.states import RunningStage, TrainerFn
from .padding import padding_batch
from .transfer import batch_transfer

_HOOK_WORDS = {"val": "validation", "test": "test", "predict": "predict"}


class Pass:
    """Runs a step method over each loader in turn, with the hooks around it.

    All ranks take equally many steps, so that collectives inside a step meet. A rank that has run out borrows
    another's batch as padding.
    """

    def __init__(self, run: Run, stage: RunningStage) -> None:
        self._run = run
        self.stage = stage
        self.split = run.data[stage.dataloader_prefix]
        self.word = _HOOK_WORDS[self.split.kind]
        run.settings.state.stage = stage
        if self.split.limit != 0 and self.split.needs_loading():
            self.split.load()
        self.feeds = self.split.feeds or []
        if stage == RunningStage.SANITY_CHECKING:
            self._most_batches = run.settings.num_sanity_val_steps
        else:
            self._most_batches = float("inf")
        self._transfer = batch_transfer(run)
        self._step = timed(run.settings.profiler, f"{self.word}_step", step_function(run.strategy, f"{self.word}_step"))
        self._step_range = positional_range(getattr(run.module, f"{self.word}_step"))

    def hook(self, moment: str) -> Any:
        """This stage's `on_<stage>_<moment>` hook."""
        return getattr(self._run.hooks, f"on_{self.word}_{moment}")

    def has_batches(self) -> bool:
        """Open the first loader, and tell whether any rank has a batch in any."""
        for feed in self.feeds:
            feed.set_epoch(self._run.progress.epoch)
        if self.feeds:
            self.feeds[0].open()
        has_some = any(not feed.is_exhausted if feed.is_open else feed.length != 0 for feed in self.feeds)
        if self._run.strategy.reduce_boolean_decision(has_some, all=False):
            return True
        self.split.close()
        if self.split.limit != 0 and (self.feeds or self._run.settings.state.fn != TrainerFn.FITTING):
            self.split.report_empty(0)
        return False

    @contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        """No gradients, and the module in evaluation mode."""
        run = self._run
        # Tensors made under inference mode cannot be trained on afterwards.
        infers = (
            run.settings.inference_mode
            and run.strategy.plan.allows_inference_mode
            and run.settings.state.fn != TrainerFn.FITTING
        )
        back_to_training = self.hook("model_train")
        modes = nullcontext() if back_to_training else restoring_modes(run.module)
        with run.strategy.placed.sync.evaluating(), torch.inference_mode() if infers else torch.no_grad(), modes:
            run.hooks.always(f"on_{self.word}_model_eval")()
            yield
            back_to_training()

    def run_loaders(self) -> None:
        """Run every batch of every loader."""
        metrics = self._run.metrics
        metrics.begin_loaders()
        for index, feed in enumerate(self.feeds):
            if index:
                feed.open()
            metrics.dataloader_idx = index if len(self.feeds) > 1 else None
            batch_idx = -1
            for batch_idx, (batch, is_borrowed) in enumerate(self._batches(feed)):
                with padding_batch(self._run) if is_borrowed else nullcontext():
                    self._run_batch(batch, batch_idx, index)
                self.after_batch(index)
            feed.close()
            metrics.end_loader()
            if batch_idx < 0:
                self.split.report_empty(index)
        metrics.end_loaders()

    def after_step(self, output: Any, index: int) -> None:
        """Called with what the step method returned for a batch of loader `index`."""

    def after_batch(self, index: int) -> None:
        """Called after a batch's hooks."""

    def _run_batch(self, batch: Any, batch_idx: int, index: int) -> None:
        metrics = self._run.metrics
        batch = metrics.batch = self._transfer(batch, index)
        metrics.samples = self.feeds[index].samples
        has_several = len(self.feeds) > 1
        self.hook("batch_start").call_for_loader(index, has_several, batch, batch_idx)
        fewest, most = self._step_range
        arguments = (batch, batch_idx, index)[: min(most, 3 if has_several else max(fewest, 2))]
        outer = metrics.hook
        metrics.hook = f"{self.word}_step"
        output = self._step(*arguments)
        metrics.hook = outer
        self.after_step(output, index)
        self.hook("batch_end").call_for_loader(index, has_several, output, batch, batch_idx)

    def _batches(self, feed: Feed) -> Iterator[tuple[Any, bool]]:
        """Each batch, and whether it is another rank's."""
        strategy = self._run.strategy
        lengths = strategy.ranks.all_gather_object(feed.length if feed.has_sure_length else 0)
        common = min(length or 0 for length in lengths)
        batches = feed.batches()
        if self.split.may_repeat and not any(is_map_style(source.loader) for source in feed.sources):
            batches = once_for_ranks(batches, strategy)
            common = 0
        for count in itertools.count():
            if count >= self._most_batches:
                return
            batch = next(batches, END)
            if count < common:
                holders = [batch is not END]
            else:
                holders = strategy.ranks.all_gather_object(batch is not END)
            if not any(holders):
                return
            if all(holders):
                yield batch, False
            else:
                lent = strategy.broadcast(None if batch is END else batch, src=holders.index(True))
                yield (lent, True) if batch is END else (batch, False)
