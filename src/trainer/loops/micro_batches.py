"""`micro_batch_size`: running a batch in pieces, with the update and the logged values of the whole."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import OutOfMemoryError, Tensor

from ...errors import MisconfigurationException
from ...parallel.replica_results import loss_in, merge_training_outputs
from ...step.token_weights import tokens_of
from ...step.window import EMPTY, Window
from ...utils import splitting
from ...utils.metric_objects import is_metric
from ...utils.nesting import map_nested
from ...utils.replacing import replacing
from ..metrics.pieces import PieceLogs
from ..run.run import Run
from .padding import padding_batch
from .step import NO_BATCH, AutomaticStep
from .transfer import data_hook


@dataclass
class Pieces:
    """One batch on its way through the step.

    Attributes:
        spans: Where this rank's pieces start and stop.
        count: The pieces of the rank that has most. Every rank runs that many, so that their collectives meet.
        part: The batch's part of the accumulation window so far.
        absent: The samples whose pieces gave no loss.
        loss: The sum of the pieces' losses, as they count in the window.
        tokens: For each piece, those of its cross-entropy, if it has one.
    """

    batch: Any
    samples: int
    spans: list[tuple[int, int]]
    count: int
    logs: PieceLogs
    part: Window = EMPTY
    absent: int = 0
    loss: Tensor | None = None
    outputs: list[Any] = field(default_factory=list)
    tokens: list[Any] = field(default_factory=list)


class MicroBatchStep(AutomaticStep):
    """Runs each piece as a batch of a longer accumulation window, and counts them as one."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._run = run
        self._count_samples = data_hook(run, "count_samples") or splitting.count_samples
        self._slice_batch = data_hook(run, "slice_batch") or splitting.slice_batch
        self._metric_objects = list(filter(is_metric, self.module.modules()))
        self._latest: tuple[Tensor | None, Any] = None, None  # a piece's loss as it was returned, and its tokens

    def _add_gradients(
        self, batch: Any, batch_idx: int, window: Window, planned: int, closes: bool, *_: Any
    ) -> tuple[Any, Window, Tensor | None]:
        if not window.batches:
            self._zero_grad(batch_idx)
        pieces = self._run_batch(batch, batch_idx, window, planned, closes)
        pieces.logs.log_whole()
        absent = 1 if pieces.loss is None else pieces.absent and pieces.absent / pieces.samples
        return _merged_outputs(pieces), pieces.part._replace(batches=1, absent=absent), pieces.loss

    def _run_batch(self, batch: Any, batch_idx: int, window: Window, planned: int, closes: bool) -> Pieces:
        pieces = self._cut(batch, self.settings.micro_batch_size)
        self._run_pieces(pieces, batch_idx, window, planned, closes)
        return pieces

    def _cut(self, batch: Any, size: Any) -> Pieces:
        samples = 0 if batch is NO_BATCH else self._count_samples(batch)
        if not isinstance(samples, int) or samples < 0:
            raise MisconfigurationException(f"count_samples returned {samples!r}. Return an int that is at least 0.")
        spans = [] if batch is NO_BATCH else splitting.spans(samples, size or samples or 1)
        return Pieces(batch, samples, spans, max(1, *self._of_all_ranks(len(spans))), PieceLogs(self.metrics))

    def _of_all_ranks(self, number: int) -> list[int]:
        return self.strategy.ranks.all_gather_object(number) if self.agreement.is_shared else [number]

    def _run_pieces(self, pieces: Pieces, batch_idx: int, window: Window, planned: int, closes: bool) -> None:
        # The window has begun, and `_count_over_ranks` rather than the step flags tells what is absent from it.
        window = window._replace(batches=1, absent=0)
        with pieces.logs.holding(self._metric_objects if len(pieces.spans) > 1 else []):
            for index in range(len(pieces.spans) - pieces.count, len(pieces.spans)):  # padding first
                syncs = closes and index == len(pieces.spans) - 1
                position = (batch_idx, window.plus(pieces.part._replace(absent=0)), planned, syncs)
                with nullcontext() if syncs else self.strategy.block_backward_sync():
                    part = self._run_piece(pieces, index, position) if index >= 0 else self._pad(pieces, position)
                pieces.part = pieces.part.plus(part)

    def _run_piece(self, pieces: Pieces, index: int, position: tuple[int, Window, int, bool]) -> Window:
        start, stop = pieces.spans[index]
        pieces.logs.begin_piece(stop - start)
        share = (stop - start) / pieces.samples if pieces.samples else 1.0
        outputs, part, loss = super()._add_gradients(self._piece(pieces, index), *position, share, pieces.count)
        (own_loss, tokens), self._latest = self._latest, (None, None)
        pieces.tokens.append(tokens)
        pieces.logs.end_piece(own_loss, outputs.get("loss_weight", tokens))
        pieces.outputs.append(map_nested(outputs, Tensor, Tensor.detach) or None)
        if loss is None:
            pieces.absent += stop - start
        else:
            pieces.loss = loss.detach() if pieces.loss is None else pieces.loss + loss.detach()
        return part

    def _step_in_company(self, *arguments: Any) -> Any:
        output = super()._step_in_company(*arguments)
        loss = loss_in(output)
        self._latest = None if loss is None else loss.detach(), tokens_of(loss)
        return output

    def _piece(self, pieces: Pieces, index: int) -> Any:
        return pieces.batch if len(pieces.spans) == 1 else self._slice_batch(pieces.batch, *pieces.spans[index])

    def _pad(self, pieces: Pieces, position: tuple[int, Window, int, bool]) -> Window:
        """Keep ranks with more pieces company, by running the first one for nothing."""
        if not pieces.spans:
            return super()._add_gradients(NO_BATCH, *position, 0.0, pieces.count)[1]
        step = self._training_step

        def without_loss(*args: Any) -> None:
            with padding_batch(self._run):
                step(*args)

        with replacing(vars(self), _training_step=without_loss):
            return super()._add_gradients(self._piece(pieces, 0), *position, 0.0, pieces.count)[1]

    def _count_over_ranks(self, window: Window) -> tuple[float, bool]:
        self.agreement.read_flags()
        absent, surpluses = self.strategy.ranks.sum_on_host(window.absent, window.surplus is not None)
        return absent / self.strategy.world_size, bool(surpluses)


def _merged_outputs(pieces: Pieces) -> dict[str, Any]:
    if len(pieces.outputs) < 2:
        return next(iter(pieces.outputs), None) or {}
    try:
        sizes = [stop - start for start, stop in pieces.spans]
        return merge_training_outputs(pieces.outputs, sizes, pieces.tokens) or {}
    except (RuntimeError, ValueError) as error:
        if isinstance(error, OutOfMemoryError):
            raise
        raise MisconfigurationException(
            f"What training_step returned for the pieces of a batch cannot be joined for on_train_batch_end: {error} "
            "Return only scalars, and tensors with a row for each sample."
        ) from error
