"""The training loop."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...data.feed import Feed
from ...data.source import END
from ...errors import MisconfigurationException
from ...utils.messages import rank_zero_info, rank_zero_warn
from ..checkpoints.resume import ResumePoint
from ..optimizers import LightningOptimizer
from ..run.signals import preempt
from ..state.progress import Progress
from ..state.states import RunningStage
from .epoch_end import EpochEnd
from .evaluation import EvaluationPass, sanity_check
from .schedulers import step_schedulers
from .step import NO_BATCH, AutomaticStep, ManualStep, Step, wrap_optimizers
from .transfer import batch_transfer
from .validation_timing import ValidationTiming

if TYPE_CHECKING:
    from ..trainer import Trainer

_RUN_STATE = ("step", "_transfer", "_optimizers")


class FitLoop:
    """Runs epochs of batches.

    What follows a batch or an epoch is a list of tasks in `progress.due`, each the name of a method here. A
    checkpoint saved during one of them holds the rest, so a resumed run goes on with exactly those.
    """

    step: Step

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.progress = Progress()
        self.max_epochs: int | None = None
        self.min_epochs: int | None = None
        self.max_steps = -1
        self.min_steps: int | None = None
        self.wrapped_optimizers: list[LightningOptimizer] = []
        self.resume_point = ResumePoint(trainer)
        self.batch_idx = 0
        self.window_before_batch = 0
        self._batch_result: tuple[Any, Any] = (None, None)
        self.validation = ValidationTiming(trainer)
        self._epoch_end = EpochEnd(trainer)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _RUN_STATE} | {
            "wrapped_optimizers": [],
            "_batch_result": (None, None),
        }

    @property
    def feed(self) -> Feed:
        """The training batches."""
        feeds = self.trainer._data["train"].feeds
        assert feeds is not None
        return feeds[0]

    # When to stop

    @property
    def _should_stop(self) -> bool:
        if not self.trainer._agreement.should_stop:
            return False
        return self.progress.epoch >= (self.min_epochs or 0) and self.progress.global_step >= (self.min_steps or 0)

    @property
    def _has_reached_max_steps(self) -> bool:
        return 0 <= self.max_steps <= self.progress.global_step

    @property
    def done(self) -> bool:
        """Whether a limit has been reached, or a stop was asked for and is allowed."""
        is_past_last_epoch = self.max_epochs is not None and 0 <= self.max_epochs <= self.progress.epoch
        return is_past_last_epoch or self._has_reached_max_steps or self._should_stop

    @property
    def awaits_first_validation(self) -> bool:
        """Whether validation is on but has not run yet, so that its metrics cannot be missed."""
        return self.trainer.enable_validation and self.progress.validated_after < 0 and not self.trainer.validating

    # The loop

    def setup(self) -> None:
        """Look up all that a step needs. It has to run again when the callbacks or optimizers change."""
        trainer = self.trainer
        kind = AutomaticStep if trainer.lightning_module.automatic_optimization else ManualStep
        self.step = kind(trainer) if trainer._graphing is None else trainer._graphing.new_step()
        self.wrapped_optimizers = wrap_optimizers(trainer.optimizers, self.step)
        self._transfer = batch_transfer(trainer)
        self._optimizers = list(trainer.optimizers)

    def _follow_changes(self) -> None:
        """User code may replace callbacks and optimizers at any time."""
        trainer = self.trainer
        if trainer._hooks.callbacks != trainer.callbacks or trainer.strategy.optimizers != self._optimizers:
            is_weighted = self.step._is_weighted  # finding out again takes a collective, which other ranks may not join
            trainer._resolve_hooks()
            self.step._is_weighted = is_weighted

    def setup_data(self) -> None:
        """Build the training loaders if that is due."""
        slot, saved = self.trainer._data["train"], self.resume_point.saved_data("train")
        if saved is not None and slot.feeds is None:
            slot.load_as_before(saved)
        elif saved is None and slot.needs_loading():
            slot.load()
            if not self.resume_point.is_pending:
                self.feed.set_epoch(self.progress.epoch)
                self.feed.open()
        else:
            return
        self._measure()

    def _measure(self) -> None:
        self._epoch_end.measure(self.feed)
        self.validation.measure()

    def run(self) -> None:
        """Train until done."""
        trainer, progress = self.trainer, self.progress
        self.resume_point.mark_start()
        if not self.resume_point.is_pending:
            sanity_check(trainer)
        if trainer.limit_train_batches == 0:
            rank_zero_info("There is nothing to train on, as limit_train_batches is 0.")
            return
        trainer.state.stage = RunningStage.TRAINING
        self.setup_data()
        self.resume_point.settle_cut(goes_on=not self.done)
        if self.done and not progress.due and (progress.was_cut_short or not progress.in_epoch):
            rank_zero_info(f"There is nothing left to train: {self._reason_to_stop()}.")
            self.resume_point.show_final_metrics()
            return
        if self.validation.is_on_this_epoch and trainer._data["val"].feeds is None and not self.resume_point.is_pending:
            trainer._data["val"].load()
        trainer._hooks.on_train_start()
        self._follow_changes()
        self.validation.restart_clock()
        self.resume_point.take_up()
        self._measure()  # what is still due must go by the resumed epoch's length

        self._finish_due()
        while not self.done or (progress.in_epoch and not progress.was_cut_short):
            if not progress.in_epoch:
                self._do("_begin_epoch")
            self._run_batches()
            self._end_epoch()
        rank_zero_info(f"Training is over: {self._reason_to_stop()}.")
        self._agree_and_preempt()
        self.resume_point.freeze()
        trainer._hooks.on_train_end()

    def _reason_to_stop(self) -> str:
        if self._has_reached_max_steps:
            return f"max_steps={self.max_steps} is reached"
        return "a stop was asked for" if self._should_stop else f"max_epochs={self.max_epochs} is reached"

    def _run_batches(self) -> None:
        trainer, progress, feed = self.trainer, self.progress, self.feed
        fetch = trainer._timed("train_dataloader_next", feed.fetch)
        self._measure()
        progress.was_cut_short = False
        while not (progress.is_last_batch or self._has_reached_max_steps or self._should_stop):
            batch = fetch()
            is_last = feed.is_exhausted
            if self._epoch_end.needs_agreement:
                batch, is_last = self._epoch_end.agree(batch, is_last)
            if batch is END:
                self._end_without_batch()
            else:
                self._run_batch(batch, is_last)

    def _run_batch(self, batch: Any, is_last: bool) -> None:
        trainer, progress = self.trainer, self.progress
        hooks, metrics, agreement = trainer._hooks, trainer._metrics, trainer._agreement
        batch_idx = self.batch_idx = progress.batches
        self.window_before_batch = progress.window_batches
        batch = metrics.batch = self._transfer(batch, 0)
        progress.is_last_batch = is_last
        answer = hooks.on_train_batch_start(batch, batch_idx) if hooks.on_train_batch_start else None
        if answer == -1 and hooks.only_module("on_train_batch_start"):
            self._skip_rest_of_epoch()
            return

        outputs = self._optimize(batch, batch_idx)
        progress.batches += 1
        progress.total_batches += 1
        progress.due += ("_save_after_batch", "_close_batch") if hooks.save_after_batch else ("_close_batch",)
        if is_last:
            step_schedulers(trainer, "epoch", False, progress.epoch + 1)

        if agreement.is_shared:
            agreement.reduce_step_metrics("after step")
        hooks.on_train_batch_end(outputs, batch, batch_idx)
        if agreement.is_shared:
            agreement.reduce_step_metrics("after hooks")
            agreement.after_batch(progress.total_batches)
        self._batch_result = outputs, batch
        self._finish_due()

    def _optimize(self, batch: Any, batch_idx: int) -> Any:
        """Run the step, and at the end of an accumulation window the schedulers."""
        trainer, progress = self.trainer, self.progress
        planned, length = (
            trainer.accumulate_grad_batches,
            self.feed.length if trainer.accumulate_grad_batches > 1 else None,
        )
        if length is not None:
            planned = max(min(planned, length - batch_idx + progress.window_batches), 1)
        closes = progress.is_last_batch or progress.window_batches + 1 >= planned
        outputs = self.step(batch, batch_idx, planned, closes)
        if closes:
            progress.windows += 1
            if trainer.lr_scheduler_configs:
                step_schedulers(trainer, "step", False, batch_idx + 1)
        return outputs

    def _end_without_batch(self) -> None:
        """The data ended before its length said, so the batch before was the last one after all."""
        progress = self.progress
        if not progress.batches:
            self._refuse_empty_epoch()
            return
        progress.is_last_batch = True
        if progress.window_batches:
            self._optimize(NO_BATCH, progress.batches)
        step_schedulers(self.trainer, "epoch", False, progress.epoch + 1)
        if (
            self.validation.follows_each_epoch
            and self.validation.is_on_this_epoch
            and progress.validated_after != progress.total_batches
        ):
            self._do("_validate")

    def _refuse_empty_epoch(self) -> None:
        if not any(source.consumed for source in self.feed.sources):
            raise MisconfigurationException(
                "The training loader gives no batches. Check that the data set is not empty, and with drop_last=True "
                "that each rank has at least batch_size samples."
            )
        rank_zero_warn(
            "The training data is an iterator and is used up, so training ends. For more epochs, pass a DataLoader."
        )
        self.progress.is_last_batch, self.max_epochs = True, self.progress.epoch + 1

    def _skip_rest_of_epoch(self) -> None:
        trainer, progress = self.trainer, self.progress
        if not trainer.strategy.all_arrive(f"skip/{progress.epoch}", seconds=8):
            raise MisconfigurationException(
                "on_train_batch_start returned -1 on some ranks only. Decide together, for example with "
                "self.trainer.strategy.reduce_boolean_decision."
            )
        progress.is_last_batch = True
        if progress.window_batches:
            self._optimize(NO_BATCH, progress.batches)
        step_schedulers(trainer, "epoch", False, progress.epoch + 1)

    def _end_epoch(self) -> None:
        progress = self.progress
        if not progress.is_last_batch:
            progress.was_cut_short = True
            self.resume_point.mark_cut()
        if (
            self._should_stop
            and self.validation.is_on_this_epoch
            and progress.validated_after != progress.total_batches
        ):
            progress.due.append("_validate")
        plateau = ["_step_epoch_plateau"] if progress.is_last_batch else []
        self._do("_notify_epoch_end", "_monitor_epoch", *plateau, "_close_epoch")

    def _do(self, *tasks: str) -> None:
        self.progress.due += tasks
        self._finish_due()

    def _finish_due(self) -> None:
        progress, agreement = self.progress, self.trainer._agreement
        while progress.due:
            getattr(self, progress.due[0])()
            del progress.due[0], progress.notified[:]
            self._follow_changes()
            if agreement.signal and not progress.window_batches:
                preempt(self.trainer, agreement.signal)

    def _agree_and_preempt(self) -> None:
        self.trainer._agreement.confer()
        if self.trainer._agreement.signal:
            preempt(self.trainer, self.trainer._agreement.signal)

    # Tasks

    def _begin_epoch(self) -> None:
        trainer, progress = self.trainer, self.progress
        self.setup_data()
        self.feed.set_epoch(progress.epoch)
        progress.batches, progress.is_last_batch, self.batch_idx = 0, False, 0
        if not progress.notified:
            self.resume_point.mark_epoch_start()
        trainer._hooks.on_train_epoch_start.call_rest(progress.notified)
        if progress.epoch or not self.feed.is_open:
            self.feed.open()
        progress.in_epoch = True
        trainer._agreement.confer()

    def _save_after_batch(self) -> None:
        self.trainer._hooks.save_after_batch.call_rest(
            self.progress.notified, *self._batch_result, self.progress.batches - 1
        )

    def _close_batch(self) -> None:
        trainer, progress = self.trainer, self.progress
        self._batch_result = (None, None)
        if not progress.window_batches:
            every = trainer.log_every_n_steps
            if trainer.loggers and ((every and progress.windows % every == 0) or trainer._agreement.should_stop):
                trainer._metrics.write(trainer._metrics.step_row(), progress.windows - 1)
        if self.validation.is_due():
            progress.due.append("_validate")
        if trainer.lr_scheduler_configs and not progress.window_batches:
            progress.due.append("_step_plateau")

    def _validate(self) -> None:
        trainer, progress = self.trainer, self.progress
        if progress.notified:  # only `on_validation_end` of some was still due
            trainer.state.stage = RunningStage.VALIDATING
            trainer._hooks.on_validation_end.call_rest(progress.notified)
        else:
            with self.resume_point.repeatable():
                if not progress.window_batches:
                    trainer._hooks.always("on_validation_model_zero_grad")()
                EvaluationPass(trainer, RunningStage.VALIDATING).run(
                    progress.windows - (not progress.window_batches), progress.notified
                )
        trainer.state.stage = RunningStage.TRAINING
        progress.validated_after = progress.total_batches
        self.validation.restart_clock()
        trainer._agreement.confer()

    def _step_plateau(self) -> None:
        step_schedulers(self.trainer, "step", True, self.progress.batches)

    def _notify_epoch_end(self) -> None:
        trainer = self.trainer
        self.feed.close()
        trainer._metrics.reduce_epoch()
        trainer._hooks.on_train_epoch_end.call_rest(self.progress.notified)
        trainer._metrics.reduce_epoch()
        self.progress.in_epoch = False

    def _monitor_epoch(self) -> None:
        self.trainer._hooks.monitor_epoch.call_rest(self.progress.notified)

    def _step_epoch_plateau(self) -> None:
        step_schedulers(self.trainer, "epoch", True, self.progress.epoch + 1)

    def _close_epoch(self) -> None:
        trainer, progress = self.trainer, self.progress
        trainer._metrics.reduce_epoch()
        trainer._metrics.write(trainer._metrics.epoch_row(), progress.windows - 1)
        trainer._metrics.start_over()
        progress.epoch += 1
        trainer._agreement.confer()
