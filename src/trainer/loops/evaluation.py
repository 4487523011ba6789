"""The validation and test loops, and the sanity check."""

from ...utils.random_state import isolate_rng
from ..checkpoints.point import ResumePoint
from ..metrics import to_floats
from ..run.run import Run
from ..state.states import RunningStage, TrainerFn
from .passes import Pass


class EvaluationPass(Pass):
    """A pass whose result is what it logs."""

    def run(self, log_step: int, notified: list[str] | None = None) -> list[dict[str, float]]:
        """Returns each loader's epoch metrics. `notified` collects those whose last hook has been called."""
        metrics = self._run.metrics
        if not self.has_batches():
            return []
        with metrics.evaluating(), self.evaluation_mode():
            self.hook("start")()
            self.hook("epoch_start")()
            self.run_loaders()
            metrics.reduce_epoch()
            self.hook("epoch_end")()
            metrics.reduce_epoch()
            results = [to_floats(metrics.epoch_row(None, index)) for index in range(len(self.feeds))]
            metrics.write(metrics.epoch_row(), log_step)
            self.hook("end").call_rest([] if notified is None else notified)
        return results

    def after_batch(self, index: int) -> None:
        run = self._run
        agreement = self._run.agreement
        if agreement.is_shared:
            agreement.send_flags()
            agreement.read_flags()
            agreement.reduce_step_metrics("after an evaluation step")
        if self.stage != RunningStage.SANITY_CHECKING:
            word = (
                "validate" if run.settings.state.fn == TrainerFn.VALIDATING else self.word
            )  # counted apart from fit's
            steps = run.progress.evaluation_steps
            key = f"{word} {index}"
            run.metrics.write(run.metrics.step_row(), steps.get(key, 0), with_epoch=False)
            steps[key] = steps.get(key, 0) + 1


def sanity_check(run: Run, resume_point: ResumePoint) -> None:
    """Run a few validation batches before training, leaving no trace in the metrics or the random state."""
    run.settings.state.stage = RunningStage.SANITY_CHECKING
    with resume_point.repeatable(), isolate_rng():
        run.hooks.on_sanity_check_start()
        check = EvaluationPass(run, RunningStage.SANITY_CHECKING)
        # What it took from an iterator would be missing from the first validation.
        if not any(source.is_one_shot for feed in check.feeds for source in feed.sources):
            check.run(log_step=0)
        run.hooks.on_sanity_check_end()
    run.metrics.clear()
    run.settings.state.stage = RunningStage.TRAINING
