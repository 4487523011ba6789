"""`micro_batch_size="auto"`: when memory runs out, drop the attempt and run the batch in smaller micro-batches."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import MisconfigurationException
from ...step.gradients import EarlierGradients
from ...step.schedule import in_turn
from ...utils.helpers import garbage_collection_cuda, is_oom_error
from ...utils.messages import rank_zero_info
from ...utils.random_state import RandomState, generators_in
from ..run.run import Run
from .base_step import MicroStep, StepOutput
from .micro_batches import MicroBatches, MicroBatchStep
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

    def _add_gradients(self, batch: Any, micro_step: MicroStep) -> StepOutput:
        if not micro_step.window.batches:
            self.zero_grad(micro_step.batch_idx)
        earlier = EarlierGradients([*self.module.parameters(), *self.precision.main_params(self.optimizer)])
        while True:
            cut = self.cutter.cut(batch, self.progress.micro_batch_size)
            micro_batches = MicroBatches(self, cut, micro_step._replace(is_last=False), self.metric_objects)
            undo = self._undo()
            self.progress.in_backward = True  # the window's gradients are not in their place
            failure = self._attempt(micro_batches, micro_step)
            own_too_long = 0 if failure is None else max([*cut.sizes, 1])
            too_long = [size for size in self.strategy.ranks.all_gather_object(own_too_long) if size]
            if not too_long:
                break
            self._shrink(min(too_long), failure)
            earlier.drop_new_gradients()
            del micro_batches  # it holds the attempt's outputs
            garbage_collection_cuda()
            undo()
        earlier.add_back()
        if micro_step.is_last and self.agreement.is_shared:
            self._sync_gradients()
        micro_batches.logs.commit()
        return micro_batches.merged()

    def must_read_weight(self, loss: Tensor | None, is_first: bool) -> bool:
        """The earlier gradients are set aside, so there is nothing to compare the loss with."""
        return True

    def _undo(self) -> Callable[[], None]:
        """A function that takes back what an attempt does on the host."""
        strategy = self.strategy
        generators = generators_in(*self.module.modules())
        host_state = strategy.placed.sync.host_state
        random_state = RandomState(generators, strategy.root_device)
        undo_attributes = attribute_undo(self.run)

        def undo() -> None:
            undo_attributes()
            random_state.restore(generators, strategy.root_device)
            if host_state is not None:
                strategy.placed.sync.host_state = host_state

        return undo

    def _attempt(self, micro_batches: MicroBatches, micro_step: MicroStep) -> str | None:
        """Returns the error's message if memory ran out. The error itself would keep the activations alive."""
        no_sync = self.strategy.block_backward_sync
        count = micro_batches.count
        outer_hook = self.metrics.hook
        calls_before = self.weights.calls
        self.strategy.ranks.gather_refusal = _NO_GATHER
        try:
            with no_sync(), micro_batches.logs.holding():
                in_turn(self.strategy, micro_batches, count, no_sync)
            return None
        except RuntimeError as error:
            if not is_oom_error(error):
                raise
            failure = str(error)
            self.metrics.hook = outer_hook
        finally:
            self.strategy.ranks.gather_refusal = None
        gc.collect()

        # Weighing a loss is a collective, so the other ranks wait for those that this one has not come to.
        steps = micro_step.accumulation_steps
        for index in range(self.weights.calls - calls_before, count):
            window = micro_step.window
            if index:  # the ranks sum their tokens only for a window's first loss
                window = window._replace(tokens=0.0)
            self.weights.weigh(None, None, window, steps, 0.0, steps * count)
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
