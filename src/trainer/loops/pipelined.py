"""The step under pipeline parallelism: micro-batches, of which only the last stage sees the loss."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ...errors import MisconfigurationException
from ...parallel.replica_results import loss_in
from ...step.cut import Cut
from ...step.pipeline_batches import PipelineBatches
from ...step.schedule import NO_BATCH, in_turn, one_forward_one_backward
from ...step.unused_parameters import ParametersOfStage
from ..metrics.buffer import LogBuffer, LogCall
from ..run.run import Run
from .base_step import MicroStep, StepOutput
from .micro_batches import MicroBatches, MicroBatchStep
from .padding import padding_batch


class PipelinedStep(MicroBatchStep):
    """Every stage runs the schedule. The last one then tells the others what the step has returned and logged.

    Attributes:
        batches: Chooses the size of the micro-batches, and checks that they give the whole batch's result.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        if self._has_own_forward_backward:
            raise MisconfigurationException(
                f"{type(self.strategy).__name__} overrides forward_backward, but a pipeline has a schedule of its own. "
                "Remove the override, and cut batches with micro_batch_size."
            )
        assert self.strategy.placed.pipeline is not None
        self.stage = self.strategy.placed.pipeline
        self.batches = PipelineBatches(
            self.strategy.placed,
            self.cutter,
            undoing=partial(padding_batch, run),
            giving_weights="return that number from training_step, as loss_weight",
        )
        self._used_parameters = ParametersOfStage(self.strategy.ranks)
        self.stage.on_graph = self._used_parameters.note_graph

    def _add_gradients(self, batch: Any, micro_step: MicroStep) -> StepOutput:
        sync = self.strategy.placed.sync
        own_batch = None if batch is NO_BATCH else batch
        trial_step = partial(self._trial_step, micro_step.batch_idx)
        logged = LogBuffer()

        with self.metrics.buffered(logged):
            if not micro_step.window.batches:
                self.zero_grad(micro_step.batch_idx)
            given_size: Any = self.settings.micro_batch_size  # "auto" is refused
            size = self.batches.choose_size(own_batch, given_size, trial_step)
            micro_batches = _OfStage(self, self.cutter.cut(batch, size), micro_step)
            count = micro_batches.count
            with sync.in_micro_batches(batch, 0 if batch is NO_BATCH else count), micro_batches.logs.holding():
                if batch is NO_BATCH:  # no stage of this pipeline has one, but other pipelines wait for their gradients
                    in_turn(self.strategy, micro_batches, count, self.strategy.block_backward_sync)
                else:
                    one_forward_one_backward(self.stage, micro_batches, count)
            micro_batches.logs.commit()

        output = self._from_last_stage(micro_batches.merged(), logged.calls)
        self.batches.check_batch(own_batch, trial_step)
        self._used_parameters.check_batch(self.weights.are_given, ends_window=micro_step.is_last)
        return output

    def must_read_weight(self, loss: Tensor | None, is_first: bool) -> bool:
        return self._used_parameters.must_read_weight(self.weights.weight_on_device)

    def _trial_step(self, batch_idx: int, micro_batch: Any) -> tuple[Tensor | None, Any]:
        arguments = (micro_batch, batch_idx) if self.takes_index else (micro_batch,)
        return _loss_and_weight(self.training_step(*arguments))

    def _from_last_stage(self, output: StepOutput, calls: list[LogCall]) -> StepOutput:
        """Only the last stage has run the step to its end, so all stages take its output and commit its logs."""
        sent = [self._with_metric_index(call) for call in calls] if self.stage.is_last else []
        message: tuple[StepOutput, list[LogCall], bool | None] = (output, sent, self.weights.are_given)
        message = self.stage.from_last_stage(message)
        output, received, self.weights.are_given = message
        if not self.stage.is_last:
            calls = [self._with_own_metric(call) for call in received]
        self.metrics.commit(calls)
        return output

    def _with_metric_index(self, call: LogCall) -> LogCall:
        for index, metric in enumerate(self.metric_objects):
            if metric is call.value:
                return call._replace(value=_MetricIndex(index))
        return call

    def _with_own_metric(self, call: LogCall) -> LogCall:
        if isinstance(call.value, _MetricIndex):
            return call._replace(value=self.metric_objects[call.value.position])
        return call


class _MetricIndex(NamedTuple):
    """Travels in place of a logged torchmetrics object, as each stage has its own."""

    position: int


class _OfStage(MicroBatches):
    """The last stage also shows each loss to the check of the micro-batches."""

    def __init__(self, step: PipelinedStep, cut: Cut, micro_step: MicroStep) -> None:
        super().__init__(step, cut, micro_step, step.metric_objects)
        self._stage = step.stage
        self._batches = step.batches

    def note_output(self, samples: int, output: Any) -> None:
        super().note_output(samples, output)
        if self._stage.is_last:
            self._batches.note_loss(*_loss_and_weight(output), samples)


def _loss_and_weight(output: Any) -> tuple[Tensor | None, Any]:
    weight = output.get("loss_weight") if isinstance(output, Mapping) else None
    return loss_in(output), weight
