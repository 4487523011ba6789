"""`micro_batch_size="auto"`: when memory runs out, drop the attempt and run the batch in smaller micro-batches."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from ...errors import MisconfigurationException
from ...step.gradients import EarlierGradients
from ...step.window import Window
from ...utils.helpers import garbage_collection_cuda, is_oom_error
from ...utils.messages import rank_zero_info
from ...utils.random_state import RandomState, generators_in
from ..run.run import Run
from .micro_batches import CutBatch, MicroBatchStep
from .padding import attribute_undo

_NO_GATHER = (
    "training_step calls all_gather, which would wait for ever for a rank whose memory has run out. Give "
    "micro_batch_size a number in place of 'auto'."
)


class RetryingStep(MicroBatchStep):
    """An attempt syncs no gradients, so that any rank can break it off. The ranks then decide together."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        if reason := self.strategy.placed.sync.retry_obstacle():
            raise MisconfigurationException(
                f"micro_batch_size='auto' cannot work under {type(self.strategy).__name__}, as {reason}. "
                "Give a number of samples."
            )

    def _run_batch(self, batch: Any, batch_idx: int, window: Window, planned: int, closes: bool) -> CutBatch:
        earlier = EarlierGradients([*self.module.parameters(), *self.precision.main_params(self.optimizer)])
        while True:
            cut, undo = self._cut(batch, batch_idx, self.progress.micro_batch_size), self._undo()
            self.progress.in_backward = True  # the window's gradients are not in their place
            failure = self._attempt(cut, window, planned)
            longest = max([stop - start for start, stop in cut.spans] + [1])
            if not any(too_long := self.strategy.ranks.all_gather_object(0 if failure is None else longest)):
                break
            self._shrink(min(filter(None, too_long)), failure)
            earlier.drop_new_gradients()
            del cut
            garbage_collection_cuda()
            undo()
        earlier.add_back()
        if closes and self.agreement.is_shared:
            self._sync_gradients()
        return cut

    def _undo(self) -> Callable[[], None]:
        strategy, own = self.strategy, generators_in(*self.module.modules())
        host_state, random_state = strategy.placed.sync.host_state, RandomState(own, strategy.root_device)
        undo_attributes = attribute_undo(self._run)

        def undo() -> None:
            undo_attributes()
            random_state.restore(own, strategy.root_device)
            if host_state is not None:
                strategy.placed.sync.host_state = host_state

        return undo

    def _attempt(self, cut: CutBatch, window: Window, planned: int) -> str | None:
        """Returns the error's message if memory ran out. The error itself would keep the activations alive."""
        weights, hook, calls_before = self.weights, self.metrics.hook, self.weights.calls
        self.strategy.ranks.gather_refusal = _NO_GATHER
        try:
            self._run_in_turn(cut, window, planned, closes=False)
            return None
        except RuntimeError as error:
            if not is_oom_error(error):
                raise
            failure, self.metrics.hook = str(error), hook
        finally:
            self.strategy.ranks.gather_refusal = None
        gc.collect()
        for index in range(weights.calls - calls_before, cut.count):  # the other ranks wait for each weight
            known = (
                window._replace(tokens=0.0) if index else window
            )  # only a window's first loss counts tokens together
            weights.weigh(None, None, known, planned, 0.0, planned * cut.count)
        return failure

    def _shrink(self, too_long: int, failure: str | None) -> None:
        if too_long == 1:
            raise torch.OutOfMemoryError(
                "Memory runs out even for one sample at a time. Use activation_checkpointing, a lower precision, or a "
                f"strategy that shards the model. {failure or 'It ran out on another rank.'}"
            )
        size = self.progress.micro_batch_size = (too_long + 1) // 2
        rank_zero_info(
            f"Memory ran out for {too_long} samples at a time, so training goes on with micro-batches of {size}."
        )

    def _sync_gradients(self) -> None:
        self.agreement.set_flags()
        self.send_zeros(self.strategy.placed.sync.loss_for_sync(), sends_flags=True)
