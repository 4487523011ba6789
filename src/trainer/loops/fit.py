"""The training loop."""

from collections import deque
from collections.abc import Callable
from typing import Any

from ...data.source import END
from ...data.waiting import DataWaits
from ...distributed.stalls.watchdog import Watchdog
from ...errors import MisconfigurationException
from ...parallel.language_costs import advise_flags
from ...step.schedule import NO_BATCH
from ...utils.messages import rank_zero_info, rank_zero_warn
from ..checkpoints.point import ResumePoint
from ..checkpoints.resume import SavedRun
from ..metrics.statistics import Statistics
from ..optimizers import LightningOptimizer
from ..profilers.profiler import timed
from ..run.run import Run
from ..state.progress import Task
from ..state.states import RunningStage
from . import likely_mistakes
from .announcing import announce_start, why_stopped
from .base_step import MicroStep, Step
from .epoch_end import EpochEnd, Turn
from .evaluation import EvaluationPass, sanity_check
from .lightning_names import LightningNames
from .manual_step import ManualStep
from .micro_batches import MicroBatchStep
from .padding import metric_undo
from .pipelined import PipelinedStep
from .preemption import preempt, save_for_resuming
from .reserving import reserve_snapshot
from .retrying import RetryingStep
from .schedulers import step_schedulers
from .step import AutomaticStep
from .transfer import batch_transfer
from .validation_timing import ValidationTiming

_MOST_EMPTY_EPOCHS = 10


def new_step(run: Run) -> Step:
    """The step for the module's kind of optimization."""
    if not run.module.automatic_optimization:
        return ManualStep(run)
    size = run.settings.micro_batch_size
    if run.strategy.placed.pipeline is not None and size != "auto":
        return PipelinedStep(run)
    if size is None:
        return AutomaticStep(run)
    if size == "auto":
        return RetryingStep(run)
    return MicroBatchStep(run)


class FitLoop(LightningNames):
    """Runs epochs of batches.

    What follows a batch or an epoch is a list of tasks in `progress.due`. A checkpoint saved during one of them holds
    the rest, so a resumed run goes on with exactly those.

    Attributes:
        new_step: Makes the step. `cuda_graph` puts its own here.
        saved: The run that is being resumed, until training has got under way.
        loss_factor: What `manual_backward` multiplies a loss by, so that the mean leaves out padding batches.
    """

    step: Step
    max_epochs: int | None = None
    min_epochs: int | None = None
    max_steps = -1
    min_steps: int | None = None
    saved: SavedRun | None = None
    loss_factor = 1.0
    _has_updated = False
    _batch_result: tuple[Any, Any] = (None, None)

    def __init__(self, run: Run) -> None:
        self._run = run
        self.progress = run.progress
        self.batch_idx = 0
        self.new_step: Callable[[Run], Step] = new_step
        self.resume_point = ResumePoint(run)
        self.validation = ValidationTiming(run)
        self._epoch_end = EpochEnd(run)
        self._waits = DataWaits()
        self._has_advised = True  # until `run`, which a trial run does not call
        self._empty_epochs: deque[int] = deque(maxlen=_MOST_EMPTY_EPOCHS)

    def __getstate__(self) -> dict[str, Any]:
        of_one_process = ("step", "transfer", "_optimizers", "_batch_result", "_statistics")
        return {name: value for name, value in vars(self).items() if name not in of_one_process} | {
            "new_step": new_step
        }

    @property
    def wrapped_optimizers(self) -> list[LightningOptimizer]:
        """The optimizers as `self.optimizers()` gives them."""
        return self.step.optimizers if "step" in vars(self) else []

    # When to stop

    @property
    def _should_stop(self) -> bool:
        if not self._run.agreement.should_stop:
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

    def _reason_to_stop(self) -> str:
        if self._has_reached_max_steps:
            return f"max_steps={self.max_steps} is reached"
        if self._should_stop:
            return why_stopped(self._run)
        return f"max_epochs={self.max_epochs} is reached"

    # Setting up

    def setup(self) -> None:
        """Look up all that a step needs. It has to run again when the callbacks or optimizers change."""
        self.step, self.transfer = self.new_step(self._run), batch_transfer(self._run)
        self._optimizers = list(self._run.optimizers)
        self._statistics = self._run.statistics = Statistics(self._run.strategy)

    def _follow_changes(self) -> None:
        """User code may replace callbacks and optimizers at any time."""
        run = self._run
        settings = self._run.settings
        if run.hooks.callbacks != settings.callbacks or settings.strategy.optimizers != self._optimizers:
            weights = self.step.weights  # finding out about them again takes a collective, which others may not join
            run.forget_hooks()
            self.setup()
            self.step.weights = weights

    def setup_data(self) -> None:
        """Build the training loaders if that is due."""
        split = self._run.data["train"]
        saved = self.saved.data("train") if self.saved else None
        if saved is not None and split.feeds is None:
            split.load_as_before(saved)
        elif saved is None and split.needs_loading():
            (feed,) = split.load()
            if self.saved is None:  # Lightning begins a pass here, and so draws its random numbers
                feed.set_epoch(self.progress.epoch)
                (feed.open if self.progress.epoch else feed.reserve)()
        else:
            return
        self._measure()

    def _measure(self) -> None:
        self._epoch_end.measure()
        self.validation.measure()

    # The loop

    def run(self) -> None:
        """Train until done."""
        run = self._run
        progress = self.progress
        saved = self.saved
        self.resume_point.mark_start()
        if saved is None and run.validates and run.settings.num_sanity_val_steps:
            sanity_check(run, self.resume_point)
        if run.settings.limit_train_batches == 0:
            rank_zero_info("There is nothing to train on, as limit_train_batches is 0.")
            return
        run.settings.state.stage = RunningStage.TRAINING
        self.setup_data()
        announce_start(run)
        self._waits = DataWaits()
        self._has_updated = False
        self._has_advised = False
        if saved is not None:
            saved.settle_cut(goes_on=not self.done)
        if self.done and not progress.due and (progress.was_cut_short or not progress.in_epoch):
            rank_zero_info(f"There is nothing left to train: {self._reason_to_stop()}.")
            if saved is not None:
                saved.show_final_metrics()
            return
        if saved is None and self.validation.is_on_this_epoch and run.data["val"].feeds is None:
            run.data["val"].load()
        run.hooks.on_train_start()
        self._follow_changes()
        self.validation.restart_clock()
        if saved is not None:  # last of all, so that no hook can shift the random state
            saved.take_up()
            self.saved = saved = None  # it holds the checkpoint's memory
        self._measure()  # what is still due must go by the resumed epoch's length

        self._finish_due()
        while not self.done or (progress.in_epoch and not progress.was_cut_short):
            self._run_epoch()
            self._end_epoch()
        rank_zero_info(f"Training is over: {self._reason_to_stop()}.")
        run.agreement.agree_on_stopping()  # a signal in the last step has reached only its own rank
        if run.agreement.signal:
            preempt(run, self.resume_point, run.agreement.signal)
        self.resume_point.freeze()  # or else a checkpoint saved later would hold what `test` has drawn and logged
        run.hooks.on_train_end()

    def _run_epoch(self) -> None:
        """Begin an epoch or go on with one, and run its batches."""
        run = self._run
        progress = self.progress
        if not progress.in_epoch:
            self._do(Task.BEGIN_EPOCH)
        feed = run.train_feed
        repeats = run.data["train"].repeats
        strategy = run.strategy
        fetch = timed(run.settings.profiler, "train_dataloader_next", self._waits.fetch)
        self._measure()
        progress.was_cut_short = False
        agrees_from = self._epoch_end.agrees_from
        self._statistics.restart_clock()
        while not (progress.is_last_batch or self._has_reached_max_steps or self._should_stop):
            batch = fetch(feed, strategy)
            is_last = feed.is_exhausted
            turn = None
            if agrees_from is not None and progress.batches + 1 >= agrees_from:
                turn = self._epoch_end.agree(batch, is_last)
                batch = turn.batch
                is_last = turn.is_last
            if batch is END:
                repeats.judge(has_ended=True)
                self._end_without_batch()
                break
            if turn is not None and turn.share < 1:
                repeats.is_on = False
                self._run_uneven_batch(turn)
                continue
            if repeats.is_on:
                repeats.compare(batch, is_last)
            run.metrics.samples = feed.samples
            self._run_batch(batch, is_last)

    def _run_uneven_batch(self, turn: Turn) -> None:
        """Run a batch after the data of some ranks has ended."""
        run = self._run
        if (obstacle := self._epoch_end.obstacle()) is not None:
            rank_zero_info(save_for_resuming(run))
            raise obstacle
        run.metrics.samples = run.train_feed.samples
        self.loss_factor = 0.0 if turn.is_padding else 1 / turn.share
        try:
            self._run_batch(turn.batch, turn.is_last, turn.is_padding)
        finally:
            self.loss_factor = 1.0
            run.metrics.is_padding = False

    def _run_batch(self, batch: Any, is_last: bool, is_padding: bool = False) -> None:
        run = self._run
        progress = self.progress
        hooks = run.hooks
        agreement = run.agreement
        batch_idx = self.batch_idx = progress.batches
        progress.step_before_batch = progress.global_step
        progress.is_last_batch = is_last
        if is_padding:  # hooks run as on the other ranks, as they may set a rate or average the weights
            run.metrics.is_padding = True
            undo_metrics = metric_undo(run)
        if batch is None:
            outputs = None
            micro_step = self._next_micro_step()
            self._skip_batch(micro_step)
        else:
            if self._statistics.counts_tokens:
                self._count_tokens(batch)
            batch = run.metrics.batch = self.transfer(batch, 0)
            answer = hooks.on_train_batch_start(batch, batch_idx) if hooks.on_train_batch_start else None
            if answer == -1 and hooks.only_module("on_train_batch_start"):
                self._skip_rest_of_epoch()
                return
            micro_step = self._next_micro_step(is_padding)  # only now, as that hook may change the accumulation
            if is_padding and not self._runs_padding:
                outputs = self.step(NO_BATCH, micro_step._replace(is_padding=False))
            else:
                outputs = self.step(batch, micro_step)
        if micro_step.is_last:
            self._after_update()
        # The batch counts before any hook can save, so that a resumed run does not repeat it.
        progress.batches += 1
        progress.total_batches += 1
        Watchdog.calls += 1  # a replayed CUDA graph shows no other progress
        progress.due += (Task.SAVE_AFTER_BATCH, Task.CLOSE_BATCH) if hooks.save_after_batch else (Task.CLOSE_BATCH,)
        if is_last:  # before validation and the epoch's end, whose checkpoints hold the next epoch's rate
            step_schedulers(run, "epoch", False)

        if agreement.is_shared:  # so that the hooks read the reduced values
            agreement.reduce_step_metrics("after step")
        hooks.on_train_batch_end(outputs, batch, batch_idx)
        if is_padding:
            undo_metrics()
            run.metrics.is_padding = False
        if agreement.is_shared:
            agreement.reduce_step_metrics("after hooks")
            agreement.after_batch(progress.total_batches)
        self._batch_result = outputs, batch
        self._finish_due()

    def _count_tokens(self, batch: Any) -> None:
        run = self._run
        self._statistics.count(batch)
        if not self._has_advised:
            self._has_advised = True
            advise_flags(run.module, run.strategy.placed.plan, batch)

    def _next_micro_step(self, is_padding: bool = False) -> MicroStep:
        progress = self.progress
        window = progress.window
        steps = self._run.settings.accumulate_grad_batches
        if steps > 1 and (length := self._run.train_feed.length) is not None:  # an epoch's last window may be short
            steps = max(min(steps, length - progress.batches + window.batches), 1)
        is_last = progress.is_last_batch or window.batches + 1 >= steps
        return MicroStep(progress.batches, window, steps, is_last, is_padding)

    @property
    def _runs_padding(self) -> bool:
        """Whether a padding batch goes through `training_step`, so that collectives in there meet."""
        run = self._run
        if not run.module.automatic_optimization:
            return True
        return not run.settings.cuda_graph and run.strategy.placed.pipeline is None

    def _skip_batch(self, micro_step: MicroStep) -> None:
        """Give a batch that is `None` no weight."""
        run = self._run
        if run.agreement.is_shared and not run.module.automatic_optimization:
            raise MisconfigurationException(
                "A training batch is None. Under manual optimization one rank cannot skip it, as the others would wait "
                "in backward. Have the collate function drop the bad samples, and return the rest."
            )
        rank_zero_warn("A training batch is None, so it is skipped.")
        # Other batches of the window, or other ranks, may have gradients that still need their update.
        if micro_step.accumulation_steps > 1 or micro_step.window.batches or run.agreement.is_shared:
            self.step(NO_BATCH, micro_step)

    def _after_update(self) -> None:
        self.progress.windows += 1
        if not self._has_updated:
            self._has_updated = True
            reserve_snapshot(self._run)
        if self._run.settings.strategy.lr_scheduler_configs:
            step_schedulers(self._run, "step", False)

    def _end_early(self) -> None:
        """Make the batch before the epoch's last one after all."""
        progress = self.progress
        progress.is_last_batch = True
        if progress.window.batches:
            self.step(NO_BATCH, self._next_micro_step())
            self._after_update()
        step_schedulers(self._run, "epoch", False)

    def _end_without_batch(self) -> None:
        """The data has ended before its length said."""
        progress = self.progress
        if progress.batches:
            self._end_early()
            if self.validation.follows_each_epoch and self._lacks_validation:
                self._do(Task.VALIDATE)
            return
        progress.is_last_batch = True
        feed = self._run.train_feed
        is_used_up = any(source.consumed and source.is_one_shot for source in feed.sources)
        if self._run.strategy.reduce_boolean_decision(is_used_up, all=False):
            self._end_with_iterator()
            return
        # A stream may have batches again in a later epoch.
        self._empty_epochs.append(progress.total_batches)
        is_hopeless = self._empty_epochs.count(progress.total_batches) >= _MOST_EMPTY_EPOCHS or (
            not progress.total_batches and progress.epoch + 1 == self.max_epochs
        )
        if is_hopeless or feed.has_sure_length:
            raise MisconfigurationException(
                "The training loader gives no batches. Check that the data set is not empty, and with drop_last=True "
                "that each rank has at least batch_size samples."
            )
        rank_zero_warn(f"The training stream gives no batches in epoch {progress.epoch}.")

    def _end_with_iterator(self) -> None:
        """The data is an iterator, which an earlier epoch has used up."""
        progress = self.progress
        if self.max_epochs == -1 and self.max_steps == -1:  # no number of epochs or steps was asked for
            self.max_epochs = progress.epoch + 1
            return
        progress.in_epoch = progress.is_last_batch = False  # so that a resumed run begins this epoch
        raise MisconfigurationException(
            f"The training data is an iterator and is used up after {progress.total_batches} batches, before "
            "max_epochs or max_steps is reached. Pass a DataLoader or a list, or put the generator in the __iter__ of "
            f"an IterableDataset. For one pass, set max_epochs=1. {save_for_resuming(self._run)}"
        )

    def _skip_rest_of_epoch(self) -> None:
        if not self._run.strategy.ranks.all_arrive(f"skip/{self.progress.epoch}", seconds=8):
            raise MisconfigurationException(
                "on_train_batch_start returned -1 on some ranks only. Decide together, for example with "
                "self.trainer.strategy.reduce_boolean_decision."
            )
        self._end_early()

    @property
    def _lacks_validation(self) -> bool:
        return self.validation.is_on_this_epoch and self.progress.validated_after != self.progress.total_batches

    def _end_epoch(self) -> None:
        progress = self.progress
        if not progress.is_last_batch:
            progress.was_cut_short = True
            self.resume_point.mark_cut()
        validation = [Task.VALIDATE] if self._should_stop and self._lacks_validation else []
        plateau = [Task.PLATEAU_AFTER_EPOCH] if progress.is_last_batch else []
        self._do(*validation, Task.END_EPOCH, Task.MONITOR_EPOCH, *plateau, Task.CLOSE_EPOCH)

    # Tasks

    def _do(self, *tasks: str) -> None:
        self.progress.due += tasks
        self._finish_due()

    def _finish_due(self) -> None:
        progress = self.progress
        agreement = self._run.agreement
        while progress.due:
            _TASKS[progress.due[0]](self)
            del progress.due[0], progress.notified[:]  # only now, so that a checkpoint saved inside still has it
            self._follow_changes()
            if agreement.signal and not progress.window.batches:  # the ranks hear of signals only when they sync
                preempt(self._run, self.resume_point, agreement.signal)

    def _begin_epoch(self) -> None:
        run = self._run
        progress = self.progress
        self.setup_data()
        run.train_feed.set_epoch(progress.epoch)
        progress.batches = 0
        progress.is_last_batch = False
        self.batch_idx = 0
        if not progress.notified:
            self.resume_point.mark_epoch_start()
        run.hooks.on_train_epoch_start.call_rest(progress.notified)
        if not progress.total_batches:
            likely_mistakes.before_first_batch(run)
        if progress.epoch or not run.train_feed.is_open:  # after the hooks, whose changes workers then see
            run.train_feed.open()
        progress.in_epoch = True
        run.agreement.agree_on_stopping()

    def _save_after_batch(self) -> None:
        progress = self.progress
        self._run.hooks.save_after_batch.call_rest(progress.notified, *self._batch_result, progress.batches - 1)

    def _close_batch(self) -> None:
        run = self._run
        progress = self.progress
        settings = self._run.settings
        self._batch_result = (None, None)
        if self._statistics.counts_tokens:
            self._statistics.end_batch()
        has_updated = not progress.window.batches
        if has_updated and (settings.loggers or self.step.weights.are_given):
            every = settings.log_every_n_steps
            if (every and progress.windows % every == 0) or run.agreement.should_stop:
                self.step.weights.check()
                if settings.loggers:
                    self._log_step()
        if self.validation.is_due():
            progress.due.append(Task.VALIDATE)
        if has_updated and settings.strategy.lr_scheduler_configs:  # after validation, whose metric they may watch
            progress.due.append(Task.PLATEAU_AFTER_STEP)

    def _log_step(self) -> None:
        run = self._run
        row = run.metrics.step_row()
        if row:
            run.metrics.write(self._statistics.row(read_with=row.values()) | row, self.progress.windows - 1)

    def _validate(self) -> None:
        run = self._run
        progress = self.progress
        state = self._run.settings.state
        if progress.notified:  # only `on_validation_end` of some was still due
            state.stage = RunningStage.VALIDATING
            run.hooks.on_validation_end.call_rest(progress.notified)
        else:
            with self.resume_point.repeatable():
                has_updated = not progress.window.batches
                # Under manual optimization, only the module knows whether its gradients are still needed.
                if has_updated and (run.module.automatic_optimization or run.hooks.on_validation_model_zero_grad):
                    run.hooks.always("on_validation_model_zero_grad")()
                EvaluationPass(run, RunningStage.VALIDATING).run(progress.windows - has_updated, progress.notified)
        self._statistics.restart_clock()
        state.stage = RunningStage.TRAINING
        progress.validated_after = progress.total_batches
        self.validation.restart_clock()
        run.agreement.agree_on_stopping()

    def _notify_epoch_end(self) -> None:
        run = self._run
        run.train_feed.close()
        self.step.weights.check()
        run.metrics.reduce_epoch()  # for the hooks to read
        run.hooks.on_train_epoch_end.call_rest(self.progress.notified)
        run.metrics.reduce_epoch()  # for the monitors, with what the hooks have logged
        self.progress.in_epoch = False

    def _close_epoch(self) -> None:
        run = self._run
        progress = self.progress
        run.metrics.reduce_epoch()
        run.metrics.write(run.metrics.epoch_row(), progress.windows - 1)
        progress.epoch += 1
        if self.done:
            likely_mistakes.after_last_batch(run)
        run.metrics.start_over()
        run.agreement.agree_on_stopping()


_TASKS: dict[str, Callable[[FitLoop], None]] = {
    Task.BEGIN_EPOCH: FitLoop._begin_epoch,
    Task.SAVE_AFTER_BATCH: FitLoop._save_after_batch,
    Task.CLOSE_BATCH: FitLoop._close_batch,
    Task.VALIDATE: FitLoop._validate,
    Task.PLATEAU_AFTER_STEP: lambda loop: step_schedulers(loop._run, "step", True),
    Task.END_EPOCH: FitLoop._notify_epoch_end,
    Task.MONITOR_EPOCH: lambda loop: loop._run.hooks.monitor_epoch.call_rest(loop.progress.notified),
    Task.PLATEAU_AFTER_EPOCH: lambda loop: step_schedulers(loop._run, "epoch", True),
    Task.CLOSE_EPOCH: FitLoop._close_epoch,
}
