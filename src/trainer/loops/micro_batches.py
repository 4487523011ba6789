"""`micro_batch_size`: running a batch as several micro-batches, with the update and the logged values of the whole."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import OutOfMemoryError, Tensor, nn

from ...errors import MisconfigurationException
from ...integrations.torchmetrics.metric import is_metric
from ...parallel.replica_results import loss_in, merge_training_outputs
from ...step.cut import Cut, Cutter
from ...step.schedule import in_turn
from ...step.token_weights import tokens_of
from ...step.window import EMPTY, Number, Window
from ...utils import slicing
from ...utils.nesting import map_nested
from ..metrics.micro_batch_logs import MicroBatchLogs
from ..run.run import Run
from .base_step import MicroStep, Step, StepOutput
from .batch_passes import BatchPasses
from .step import AutomaticStep
from .transfer import data_hook


class MicroBatchStep(AutomaticStep):
    """Runs each micro-batch as a batch of a longer accumulation window, and counts them as one."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.cutter = Cutter(
            data_hook(run, "count_samples") or slicing.count_samples,
            data_hook(run, "slice_batch") or slicing.slice_batch,
        )
        self.metric_objects = [each for each in self.module.modules() if is_metric(each)]

    def _add_gradients(self, batch: Any, micro_step: MicroStep) -> StepOutput:
        if not micro_step.window.batches:
            self.zero_grad(micro_step.batch_idx)
        size: Any = self.settings.micro_batch_size  # "auto" has a step of its own
        micro_batches = MicroBatches(self, self.cutter.cut(batch, size), micro_step, self.metric_objects)
        with micro_batches.logs.holding():
            in_turn(self.strategy, micro_batches, micro_batches.count, self.strategy.block_backward_sync)
        micro_batches.logs.commit()
        return micro_batches.merged()

    def _count_over_ranks(self, window: Window) -> tuple[float, bool]:
        # The step flags count only whole batches, and a micro-batch without a loss is a part of one.
        self.agreement.read_flags()
        without_loss, surpluses = self.strategy.ranks.sum_on_host(window.without_loss, window.surplus is not None)
        return without_loss / self.strategy.world_size, bool(surpluses)


class MicroBatches:
    """Gives a schedule the passes of one batch's micro-batches, and collects their results. All ranks make one.

    Attributes:
        count: How many the rank with the most has. Every rank runs that many, so that their collectives meet.
        logs: What they have logged.
    """

    def __init__(self, step: Step, cut: Cut, micro_step: MicroStep, metric_objects: list[nn.Module]) -> None:
        self.cut = cut
        self.count = max(1, *step.strategy.ranks.all_gather_object(len(cut.spans)))
        self.logs = MicroBatchLogs(step.metrics, metric_objects if len(cut.spans) > 1 else [])
        self._step = step
        self._micro_step = micro_step
        self._part = EMPTY
        self._samples_without_loss = 0
        self._loss: Tensor | None = None
        self._outputs: list[dict[str, Any] | None] = []
        self._tokens: list[Number | None] = []

    def __iter__(self) -> Iterator[BatchPasses]:
        for index, micro_batch in enumerate(self.cut.micro_batches(self.count)):
            micro_step = self._micro_step._replace(
                # The window counts as begun, so that no micro-batch clears the gradients.
                window=self._micro_step.window.plus(self._part)._replace(batches=1, without_loss=0),
                is_last=self._micro_step.is_last and index == self.count - 1,
                is_padding=self._micro_step.is_padding or micro_batch.is_padding,
            )
            passes = BatchPasses(self._step, micro_batch.batch, micro_step)
            passes.share = micro_batch.share
            passes.count = self.count
            passes.drops_logs = micro_batch.is_padding
            if not micro_batch.is_padding:
                passes.on_output = partial(self.note_output, micro_batch.samples)
                self.logs.begin_micro_batch(micro_batch.samples)
                self._tokens.append(None)

            yield passes  # the schedule runs it, and then asks for the next

            self._part = self._part.plus(passes.part)
            if not micro_batch.is_padding:
                self._collect(passes, micro_batch.samples)

    def note_output(self, samples: int, output: Any) -> None:
        """Take what `training_step` has returned, while the graph of its loss still tells its tokens."""
        loss = loss_in(output)
        if loss is not None:
            self._tokens[-1] = tokens_of(loss)
            weight = None if isinstance(output, Tensor) else output.get("loss_weight")
            self.logs.note_loss(loss.detach(), self._tokens[-1] if weight is None else weight)

    def _collect(self, passes: BatchPasses, samples: int) -> None:
        self._outputs.append(map_nested(passes.outputs, Tensor, Tensor.detach) or None)
        if passes.loss is None:
            self._samples_without_loss += samples
        elif self._loss is None:
            self._loss = passes.loss.detach()
        else:
            self._loss = self._loss + passes.loss.detach()

    def merged(self) -> StepOutput:
        """What the whole batch would have given."""
        without_loss = 1 if self._loss is None else self._samples_without_loss / max(self.cut.samples, 1)
        part = self._part._replace(batches=1, without_loss=without_loss)
        return StepOutput(self._merged_outputs(), part, self._loss)

    def _merged_outputs(self) -> dict[str, Any]:
        if len(self._outputs) < 2:
            return next(iter(self._outputs), None) or {}
        try:
            return merge_training_outputs(self._outputs, self.cut.sizes, self._tokens) or {}
        except OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            raise MisconfigurationException(
                f"What training_step returned for the micro-batches cannot be joined for on_train_batch_end: {error} "
                "Return only scalars, and tensors with a row for each sample."
            ) from error
