"""The step under pipeline parallelism: micro-batches, of which only the last stage sees the loss."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...strategies.splitting.pipeline import StageEnd
from ...strategies.splitting.token_counts import MICRO_BATCHES_A_STAGE, TokenCounts, tokens_of_mean
from ...strategies.topology import DATA, PIPELINE
from ...utils.metric_objects import is_metric
from ...utils.replacing import replacing
from ..run.run import Run
from ..state.window import Window
from .losses import LossWeights
from .micro_batches import MicroBatchStep, Pieces
from .padding import padding_batch
from .step import NO_BATCH


class PipelinedStep(MicroBatchStep):
    """After each batch, the last stage tells the others what the step has returned and logged."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._pipeline: Any = self.strategy.placed.pipeline
        self.weights = _WeightsOfStage(self.strategy, self._pipeline.is_last)
        self._whole_step, self._training_step = self._training_step, self._own_part
        self._weighs_by_tokens, self._tokens = False, TokenCounts()
        self._metrics_by_place = [each for each in self.module.modules() if is_metric(each)]

    def _own_part(self, *args: Any) -> Any:
        try:
            output = self._whole_step(*args)
        except StageEnd:
            return None
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor) or (isinstance(output, Mapping) and "loss_weight" in output):
            return output
        if not self._weighs_by_tokens or self.settings.accumulate_grad_batches > 1:
            self._tokens.note(loss, self._count_samples(args[0]))
            return output
        tokens = tokens_of_mean(loss)
        weight = self._count_samples(args[0]) if tokens is None else tokens
        return {**(output if isinstance(output, Mapping) else {"loss": loss}), "loss_weight": weight}

    def _add_gradients(
        self, batch: Any, batch_idx: int, window: Window, planned: int, closes: bool, size: float = 1.0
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
        self._tokens.end_batch()
        results, calls = pipeline.from_last_stage((results, logged))
        outer = metrics.hook
        for metrics.hook, name, place, value, rest in () if pipeline.is_last else calls:
            metrics.log(name, value if place is None else self._metrics_by_place[place], *rest)
        metrics.hook = outer
        return results  # type: ignore[no-any-return]

    def _run_batch(self, batch: Any, batch_idx: int, window: Window, planned: int, closes: bool) -> Pieces:
        size, stages = self.settings.micro_batch_size, self.strategy.topology.size(PIPELINE)
        if size is None and batch is not NO_BATCH:
            size = math.ceil(self._count_samples(batch) / (MICRO_BATCHES_A_STAGE * stages))
        pieces = self._cut(batch, size)
        if pieces.spans and not self._pipeline.is_tried:
            self._try_out(self._piece(pieces, 0), batch_idx)
        with self.strategy.placed.in_pieces(batch, pieces.count if pieces.spans else 0):
            self._run_pieces(pieces, batch_idx, window, planned, closes)
        return pieces

    def _try_out(self, piece: Any, batch_idx: int) -> None:
        def step() -> Any:
            output = self._whole_step(piece, batch_idx) if self.takes_index else self._whole_step(piece)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            self._weighs_by_tokens = isinstance(loss, Tensor) and tokens_of_mean(loss) is not None
            return output

        with padding_batch(self._run):
            self._pipeline.try_out(step, self.strategy.placed)
        # The ranks of a stage weigh together, and one may have had no loss.
        self._weighs_by_tokens = self.strategy.reduce_boolean_decision(self._weighs_by_tokens, all=False)


class _WeightsOfStage(LossWeights):
    """The other stages are at other micro-batches, so weights are averaged within the last."""

    def __init__(self, strategy: Any, is_last: bool) -> None:
        self.root_device, self.world_size = strategy.root_device, strategy.topology.size(DATA)
        self.is_distributed = is_last and self.world_size > 1
        self._groups = [strategy.group_along((DATA,), backend, "weights") for backend in ("gloo", None)]

    def read(self, strategy: Any, loss: Tensor | None, given: Any) -> tuple[Any, Any] | None:
        return super().read(self, loss, given)  # type: ignore[arg-type]

    def sum_on_host(self, *numbers: float) -> list[float]:
        dist.all_reduce(message := torch.tensor(numbers, dtype=torch.float64, device="cpu"), group=self._groups[0])
        return message.tolist()

    def reduce(self, tensor: Tensor, reduce_op: str) -> Tensor:
        dist.all_reduce(tensor, getattr(dist.ReduceOp, reduce_op.upper()), self._groups[1])
        return tensor
