"""`micro_batch_size`: running a batch as several micro-batches, with the update and the logged values of the whole."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import OutOfMemoryError, Tensor

from ...errors import MisconfigurationException
from ...integrations.torchmetrics.metric import is_metric
from ...parallel.replica_results import loss_in, merge_training_outputs
from ...step.token_weights import tokens_of
from ...step.window import EMPTY, Window
from ...utils import splitting
from ...utils.nesting import map_nested
from ..metrics.micro_batch_logs import MicroBatchLogs
from ..run.run import Run
from .base_step import NO_BATCH
from .batch_passes import BatchPasses
from .padding import padding_batch
from .step import AutomaticStep
from .transfer import data_hook


@dataclass
class CutBatch:
    """One batch on its way through the step.

    Attributes:
        spans: Where this rank's micro-batches start and stop.
        count: How many the rank with the most has. Every rank runs that many, so that their collectives meet.
        part: The batch's part of the accumulation window so far.
        absent: The samples whose micro-batches gave no loss.
        loss: The sum of their losses, as they count in the window.
        tokens: For each micro-batch, those of its cross-entropy, if it has one.
    """

    batch: Any
    batch_idx: int
    samples: int
    spans: list[tuple[int, int]]
    count: int
    logs: MicroBatchLogs
    part: Window = EMPTY
    absent: int = 0
    loss: Tensor | None = None
    outputs: list[Any] = field(default_factory=list)
    tokens: list[Any] = field(default_factory=list)

    def span(self, index: int) -> tuple[int, int] | None:
        """That of the micro-batch which runs in this place, or `None` for padding, which comes first."""
        index -= self.count - len(self.spans)
        return self.spans[index] if index >= 0 else None


class MicroBatchStep(AutomaticStep):
    """Runs each micro-batch as a batch of a longer accumulation window, and counts them as one."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._run = run
        self._count_samples = data_hook(run, "count_samples") or splitting.count_samples
        self._slice_batch = data_hook(run, "slice_batch") or splitting.slice_batch
        self._metric_objects = list(filter(is_metric, self.module.modules()))

    def _add_gradients(
        self, batch: Any, batch_idx: int, window: Window, planned: int, closes: bool
    ) -> tuple[Any, Window, Tensor | None]:
        if not window.batches:
            self.zero_grad(batch_idx)
        cut = self._run_batch(batch, batch_idx, window, planned, closes)
        cut.logs.log_whole()
        absent = 1 if cut.loss is None else cut.absent / max(cut.samples, 1)
        return _merged_outputs(cut), cut.part._replace(batches=1, absent=absent), cut.loss

    def _run_batch(self, batch: Any, batch_idx: int, window: Window, planned: int, closes: bool) -> CutBatch:
        cut = self._cut(batch, batch_idx, self.settings.micro_batch_size)
        self._run_in_turn(cut, window, planned, closes)
        return cut

    def _cut(self, batch: Any, batch_idx: int, size: Any) -> CutBatch:
        samples = 0 if batch is NO_BATCH else self._count_samples(batch)
        if not isinstance(samples, int) or samples < 0:
            raise MisconfigurationException(f"count_samples returned {samples!r}. Return an int that is at least 0.")
        spans = [] if batch is NO_BATCH else splitting.spans(samples, size or samples or 1)
        count = max(1, *self.strategy.ranks.all_gather_object(len(spans)))
        logs = MicroBatchLogs(self.metrics, self._metric_objects if len(spans) > 1 else [])
        return CutBatch(batch, batch_idx, samples, spans, count, logs)

    def _run_in_turn(self, cut: CutBatch, window: Window, planned: int, closes: bool) -> None:
        """Each micro-batch's forward and backward pass, one after the other."""
        with cut.logs.holding():
            for index in range(cut.count):
                syncs = closes and index == cut.count - 1
                micro_batch, passes = self._begin_micro_batch(cut, index, window, planned, syncs)
                with nullcontext() if syncs else self.strategy.block_backward_sync():
                    if self._has_own_forward_backward and micro_batch is not NO_BATCH:
                        self.strategy.forward_backward(micro_batch, passes.forward, passes.backward)
                    else:
                        passes.backward(passes.forward(micro_batch))
                self._end_micro_batch(cut, index, passes)

    def _begin_micro_batch(
        self, cut: CutBatch, index: int, window: Window, planned: int, closes: bool
    ) -> tuple[Any, BatchPasses]:
        # The window has begun, and `_count_over_ranks` rather than the step flags tells what is absent from it.
        window = window.plus(cut.part)._replace(batches=1, absent=0)
        passes = BatchPasses(self, cut.batch_idx, window, planned, closes)
        passes.count = cut.count
        span = cut.span(index)
        if span is None:  # a rank with fewer micro-batches runs its first one for nothing
            passes.share = 0.0
            passes.padding = partial(padding_batch, self._run)
            return self._slice(cut, cut.spans[0]) if cut.spans else NO_BATCH, passes
        samples = span[1] - span[0]
        passes.share = samples / cut.samples if cut.samples else 1.0
        passes.padding = self.padding
        passes.on_output = partial(self._note_output, cut, samples)
        cut.logs.begin_micro_batch(samples)
        cut.tokens.append(None)
        return self._slice(cut, span), passes

    def _slice(self, cut: CutBatch, span: tuple[int, int]) -> Any:
        return cut.batch if len(cut.spans) == 1 else self._slice_batch(cut.batch, *span)

    def _note_output(self, cut: CutBatch, samples: int, output: Any) -> None:
        loss = loss_in(output)
        if loss is not None:
            cut.tokens[-1] = tokens_of(loss)
            weight = None if isinstance(output, Tensor) else output.get("loss_weight")
            cut.logs.note_loss(loss.detach(), cut.tokens[-1] if weight is None else weight)

    def _end_micro_batch(self, cut: CutBatch, index: int, passes: BatchPasses) -> None:
        cut.part = cut.part.plus(passes.part)
        span = cut.span(index)
        if span is None:
            return
        cut.outputs.append(map_nested(passes.outputs, Tensor, Tensor.detach) or None)
        if passes.loss is None:
            cut.absent += span[1] - span[0]
        elif cut.loss is None:
            cut.loss = passes.loss.detach()
        else:
            cut.loss = cut.loss + passes.loss.detach()

    def _count_over_ranks(self, window: Window) -> tuple[float, bool]:
        self.agreement.read_flags()
        absent, surpluses = self.strategy.ranks.sum_on_host(window.absent, window.surplus is not None)
        return absent / self.strategy.world_size, bool(surpluses)


def _merged_outputs(cut: CutBatch) -> dict[str, Any]:
    if len(cut.outputs) < 2:
        return next(iter(cut.outputs), None) or {}
    try:
        sizes = [stop - start for start, stop in cut.spans]
        return merge_training_outputs(cut.outputs, sizes, cut.tokens) or {}
    except OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise MisconfigurationException(
            f"What training_step returned for the micro-batches cannot be joined for on_train_batch_end: {error} "
            "Return only scalars, and tensors with a row for each sample."
        ) from error
