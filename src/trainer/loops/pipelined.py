"""The step under pipeline parallelism: micro-batches, of which only the last stage sees the loss."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from ...errors import MisconfigurationException
from ...integrations.replacing import replacing
from ...integrations.torchmetrics.metric import is_metric
from ...parallel.replica_results import loss_in
from ...step.pipeline_batches import PipelineBatches
from ...step.schedule import one_forward_one_backward
from ...step.window import Window
from ..run.run import Run
from .base_step import NO_BATCH
from .batch_passes import BatchPasses
from .micro_batches import CutBatch, MicroBatchStep
from .padding import padding_batch


class PipelinedStep(MicroBatchStep):
    """After each batch, the last stage tells the others what the step has returned and logged."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._pipeline: Any = self.strategy.placed.pipeline
        if self._has_own_forward_backward:
            raise MisconfigurationException(
                f"{type(self.strategy).__name__} overrides forward_backward, but a pipeline has a schedule of its own. "
                "Remove the override, and cut batches with micro_batch_size."
            )
        self._metrics_by_place = [each for each in self.module.modules() if is_metric(each)]
        self._batches = PipelineBatches(
            self.strategy.placed,
            self._count_samples,
            self._slice_batch,
            undoing=partial(padding_batch, run),
            giving_weights="return that number from training_step, as loss_weight",
        )

    def _note_output(self, cut: CutBatch, samples: int, output: Any) -> None:
        super()._note_output(cut, samples, output)
        if self._pipeline.is_last:
            self._batches.note_loss(*_loss_and_weight(output), samples)

    def _trial_step(self, batch_idx: int, piece: Any) -> tuple[Tensor | None, Any]:
        return _loss_and_weight(self.training_step(piece, batch_idx) if self.takes_index else self.training_step(piece))

    def _add_gradients(
        self, batch: Any, batch_idx: int, window: Window, planned: int, closes: bool
    ) -> tuple[Any, Window, Tensor | None]:
        metrics, pipeline, logged = self.metrics, self._pipeline, []
        log = metrics.log

        def note(name: str, value: Any, *rest: Any) -> None:
            if pipeline.is_last and not metrics.is_muted:  # it logs all that the others do, and more
                log(name, value, *rest)
                place = next((at for at, each in enumerate(self._metrics_by_place) if each is value), None)
                logged.append((metrics.hook, name, place, value if place is None else None, rest))

        with replacing(vars(metrics), log=note):
            results = super()._add_gradients(batch, batch_idx, window, planned, closes)
        results, calls, self.weights.are_given = pipeline.from_last_stage((results, logged, self.weights.are_given))
        outer = metrics.hook
        for metrics.hook, name, place, value, rest in () if pipeline.is_last else calls:
            metrics.log(name, value if place is None else self._metrics_by_place[place], *rest)
        metrics.hook = outer
        self._batches.check_batch(None if batch is NO_BATCH else batch, partial(self._trial_step, batch_idx))
        return results  # type: ignore[no-any-return]

    def _run_batch(self, batch: Any, batch_idx: int, window: Window, planned: int, closes: bool) -> CutBatch:
        step = partial(self._trial_step, batch_idx)
        given: Any = self.settings.micro_batch_size  # "auto" is refused
        size = self._batches.micro_batch_size(None if batch is NO_BATCH else batch, given, step)
        cut = self._cut(batch, batch_idx, size)
        if batch is NO_BATCH:  # no stage of this pipeline has one, but other pipelines wait for their gradients
            with self.strategy.placed.sync.in_micro_batches(batch, 0):
                self._run_in_turn(cut, window, planned, closes)
            return cut
        passes: BatchPasses

        def forward(index: int) -> Tensor | None:
            nonlocal passes
            micro_batch, passes = self._begin_micro_batch(cut, index, window, planned, closes)
            loss = passes.forward(micro_batch)
            self._end_micro_batch(cut, index, passes)
            return loss

        def backward(loss: Tensor | None, is_last: bool) -> None:
            passes.backward(loss, is_last)

        with self.strategy.placed.sync.in_micro_batches(batch, cut.count), cut.logs.holding():
            one_forward_one_backward(self._pipeline, cut.count, forward, backward)
        return cut


def _loss_and_weight(output: Any) -> tuple[Tensor | None, Any]:
    return loss_in(output), output.get("loss_weight") if isinstance(output, Mapping) else None
