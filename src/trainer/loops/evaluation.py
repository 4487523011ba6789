"""The validation and test loops, and the sanity check."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...utils.random_state import isolate_rng
from ..metrics import to_floats
from ..state.states import RunningStage, TrainerFn
from .passes import Pass

if TYPE_CHECKING:
    from ..trainer import Trainer


class EvaluationPass(Pass):
    """A pass whose result is what it logs."""

    def run(self, log_step: int, notified: list[str] | None = None) -> list[dict[str, float]]:
        """Returns each loader's epoch metrics. `notified` collects those whose last hook has been called."""
        metrics = self.trainer._metrics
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
        trainer, agreement = self.trainer, self.trainer._agreement
        if agreement.is_shared:
            agreement.send()
            agreement.receive()
            agreement.reduce_step_metrics("after an evaluation step")
        if not trainer.sanity_checking:
            word = "validate" if trainer.state.fn == TrainerFn.VALIDATING else self.word  # counted apart from fit's
            steps, key = trainer.fit_loop.progress.evaluation_steps, f"{word} {index}"
            trainer._metrics.write(trainer._metrics.step_row(), steps.get(key, 0), with_epoch=False)
            steps[key] = steps.get(key, 0) + 1


def sanity_check(trainer: Trainer) -> None:
    """Run a few validation batches before training, leaving no trace in the metrics or the random state."""
    if not trainer.enable_validation or not trainer.num_sanity_val_steps:
        return
    trainer.state.stage = RunningStage.SANITY_CHECKING
    with trainer.fit_loop.resume_point.repeatable(), isolate_rng():
        trainer._hooks.on_sanity_check_start()
        EvaluationPass(trainer, RunningStage.SANITY_CHECKING).run(log_step=0)
        trainer._hooks.on_sanity_check_end()
    trainer._metrics.clear()
    trainer.state.stage = RunningStage.TRAINING
