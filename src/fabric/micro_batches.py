"""`Fabric.forward_backward`: a batch in micro-batches, by the same schedules as under the Trainer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import MisconfigurationException
from ..integrations.checkpointed_losses import counting_checkpointed_tokens
from ..integrations.compiled_losses import count_compiled_tokens
from ..integrations.gradient_masks import dropping_without_weight
from ..integrations.loss_graph import leaves_behind
from ..parallel.pipeline.stage import StageEnd
from ..parallel.replica_results import merge_values
from ..step.cut import Cutter, MicroBatch
from ..step.gradients import EarlierGradients
from ..step.loss_group import LossGroup, mean_of_all_ranks
from ..step.loss_weights import checked_weight
from ..step.pipeline_batches import PipelineBatches
from ..step.schedule import in_turn, one_forward_one_backward
from ..step.token_weights import TokenWeights, tokens_of
from ..step.window import EMPTY, Number, or_one
from ..strategies import PlacedModel, Strategy
from ..strategies.overrides import overrides
from ..utils.undo import undoing_attributes

LossFunction = Callable[[Any], Tensor]
Weigh = Callable[[Any], Any]


class MicroBatchStep:
    """Runs the batches of one model. All ranks have to make one together.

    A Trainer corrects the mean of its gradients at the update. Here the update is the user's, so each call has to
    leave its gradients complete.
    """

    def __init__(self, placed: PlacedModel, strategy: Strategy) -> None:
        self.placed = placed
        self.strategy = strategy
        self.cutter = Cutter()
        count_compiled_tokens()
        group = LossGroup(strategy, is_pipelined=placed.pipeline is not None)
        self.tokens = TokenWeights(group, may_overflow=str(strategy.precision_plugin.precision).startswith("16"))
        self.pipeline_batches: PipelineBatches | None = None
        if placed.pipeline is not None:
            self.pipeline_batches = PipelineBatches(
                placed,
                self.cutter,
                undoing=partial(undoing_attributes, placed.module),
                giving_weights="give forward_backward a weigh function that counts that",
            )

    def __call__(self, loss_fn: LossFunction, batch: Any, size: int | None, weigh: Weigh | None) -> Tensor:
        def trial_step(micro_batch: Any) -> tuple[Tensor, Any]:
            loss = _checked(loss_fn(micro_batch))
            return loss, None if weigh is None else weigh(micro_batch)

        stage = self.placed.pipeline
        if self.pipeline_batches is not None:
            size = self.pipeline_batches.choose_size(batch, size, trial_step)
        this = _Batch(self, loss_fn, batch, size, weigh)
        count = len(this.micro_batches)

        # Gradients that are kept apart for a correction must not be synced before they are added up again.
        syncs_afterwards = stage is not None or (this.may_be_corrected and this.has_earlier_gradients)
        with self._syncing_afterwards() if syncs_afterwards else nullcontext():
            with self.placed.sync.in_micro_batches(batch, count), this.keeping_gradients_apart():
                if stage is None:
                    in_turn(self.strategy, this, count, self.placed.no_sync)
                else:
                    one_forward_one_backward(stage, this, count)
            loss = this.whole_loss()
            if stage is not None:
                loss, this.window = stage.from_last_stage((loss, this.window))
            self.tokens.finish()
            this.correct_gradients()

        if self.pipeline_batches is not None:
            self.pipeline_batches.check_batch(batch, trial_step)
        return loss

    def parameters(self) -> list[Tensor]:
        """Those of all models, as a loss may use several."""
        return [parameter for each in self.strategy.models for parameter in each.module.parameters()]

    @contextmanager
    def _syncing_afterwards(self) -> Iterator[None]:
        """For gradients that are complete only after the last backward pass.

        The stages of a pipeline also run that pass one after the other, so none may wait for the rest in it.
        """
        models = list(self.strategy.models)
        with ExitStack() as stack:
            for each in models:
                stack.enter_context(each.no_sync())
            yield
        for each in models:
            if each.syncs:
                each.sync.sync_late()
                each.sync.synced_passes += 1


class _Batch:
    """One call of `forward_backward`. Iterating gives a schedule the passes of its micro-batches.

    Attributes:
        is_only_loss: Whether no rank runs more than one forward pass.
        has_earlier_gradients: Whether any rank has gradients from before the call.
        weights: What `weigh` has said of each micro-batch, if there is one.
        total_weight: The whole batch's, as the mean over the ranks.
        earlier: The gradients from before the call, while its own are kept apart.
        losses: Those of this rank so far, each with what it counts for in the whole batch's.
    """

    def __init__(
        self, step: MicroBatchStep, loss_fn: LossFunction, batch: Any, size: int | None, weigh: Weigh | None
    ) -> None:
        self.step = step
        self.loss_fn = loss_fn
        self.weigh = weigh
        self.micro_batches = [MicroBatch(batch, samples=1, share=1.0)]  # one that is not cut need not be countable
        self.is_only_loss = True
        self.has_earlier_gradients = False
        self.weights: list[Number] = []
        self.total_weight: Number = 1.0
        self.earlier: EarlierGradients | None = None
        self.window = EMPTY
        self.losses: list[tuple[Tensor, Number]] = []
        strategy_cuts = overrides(step.strategy, "forward_backward")
        if size is not None or strategy_cuts:
            self._cut_on_all_ranks(batch, size)
            self.is_only_loss &= not strategy_cuts
        if weigh is not None:
            self._weigh_on_all_ranks(weigh)

    def _cut_on_all_ranks(self, batch: Any, size: int | None) -> None:
        step = self.step
        cut = None if size is None else step.cutter.cut(batch, size)
        own_count = 1 if cut is None else len(cut.spans)
        has_gradients = any(each.grad is not None for each in step.parameters())
        of_ranks = step.strategy.ranks.all_gather_object((own_count, has_gradients))
        most = max(count for count, _ in of_ranks)
        self.is_only_loss = most == 1
        self.has_earlier_gradients = any(has for _, has in of_ranks)
        if cut is not None:
            # Only the ranks of a sharded model meet in every pass, and so need equally many.
            self.micro_batches = list(cut.micro_batches(most if step.placed.plan.is_sharded else own_count))

    def _weigh_on_all_ranks(self, weigh: Weigh) -> None:
        ranks = self.step.strategy.ranks
        self.weights = [0.0 if each.is_padding else checked_weight(weigh(each.batch)) for each in self.micro_batches]
        total = sum(self.weights)
        if ranks.is_distributed and len(ranks.data_ranks) > 1:
            total = mean_of_all_ranks(self.step.strategy, total)
        self.total_weight = or_one(total)

    def __iter__(self) -> Iterator["_Passes"]:
        for index, micro_batch in enumerate(self.micro_batches):
            yield _Passes(self, micro_batch, self.weights[index] if self.weights else None)

    @property
    def may_be_corrected(self) -> bool:
        """The tokens of a cross-entropy are known only when all micro-batches have run."""
        return self.weigh is None and not self.is_only_loss

    @contextmanager
    def keeping_gradients_apart(self) -> Iterator[None]:
        """The context of the passes. If one fails, the gradients are as before."""
        if not self.may_be_corrected:
            yield
            return
        self.earlier = EarlierGradients(self.step.parameters())
        try:
            yield
        except BaseException:
            self.earlier.drop_new_gradients()
            self.earlier.add_back()
            raise

    def whole_loss(self) -> Tensor:
        total = torch.zeros((), device=self.step.strategy.root_device)
        if self.losses:
            losses, weights = zip(*self.losses, strict=True)
            total = total + merge_values(losses, weights, "mean")
        return total

    def correct_gradients(self) -> None:
        """Make the new gradients the mean over all ranks' tokens, and add the earlier ones."""
        if self.earlier is None:
            return
        strategy = self.step.strategy
        surplus = self.window.surplus
        if strategy.reduce_boolean_decision(surplus is not None, all=False):
            surplus = 0.0 if surplus is None else surplus
            if strategy.ranks.is_distributed:
                surplus = mean_of_all_ranks(strategy, surplus)
            self.earlier.scale_new_gradients(1 / or_one(1 + surplus))
        self.earlier.add_back()


class _Passes:
    """Fabric's `Passes`: it calls the user's loss function, and weighs the loss for its batch."""

    def __init__(self, whole: _Batch, micro_batch: MicroBatch, weight: Number | None) -> None:
        self.batch = micro_batch.batch
        self._whole = whole
        self._step = whole.step
        self._share = micro_batch.share if micro_batch.samples else 0.0
        self._weight = weight
        self._share_that_may_be_zero: Tensor | None = None

    def forward(self, batch: Any, fraction: float = 1.0) -> Tensor | None:
        """The loss as it counts, or `None` on a stage of a pipeline that does not reach it."""
        whole = self._whole
        step = self._step
        if step.placed.pipeline is not None:
            step.placed.pipeline.seed_step()
        try:
            with counting_checkpointed_tokens():
                loss = _checked(whole.loss_fn(batch))
        except StageEnd:
            return None

        weight = self._weight
        if whole.weigh is not None and fraction != 1 and self._share:
            weight = checked_weight(whole.weigh(batch))
        share = self._share * fraction if weight is None else weight / whole.total_weight
        if step.pipeline_batches is not None:
            step.pipeline_batches.note_loss(loss, weight, step.cutter.count_samples(batch))

        counted: Any = loss
        if weight is None and (step.tokens.group.size > 1 or not whole.is_only_loss):
            counted, part = step.tokens.weigh(loss, share, whole.window, whole.is_only_loss)
            whole.window = whole.window.plus(part)
            weight = tokens_of(loss) if share else None
            if weight is not None and whole.earlier is not None and step.placed.pipeline is None:
                whole.earlier.add(leaves_behind(loss))  # the loss may use tensors that were not set up
        whole.losses.append((loss.detach(), share if weight is None else weight))
        if isinstance(share, Tensor) or not share:
            self._share_that_may_be_zero = torch.as_tensor(share)
        return counted.mul(share)  # type: ignore[no-any-return]

    def backward(self, loss: Tensor | None, is_last: bool = True) -> None:
        step = self._step
        if loss is None:  # this stage trains nothing, but the others wait for it when gradients are shared
            loss = torch.zeros((), device=step.strategy.root_device, requires_grad=True)
        with ExitStack() as stack:
            if not is_last:
                stack.enter_context(step.placed.no_sync())
            if self._share_that_may_be_zero is not None:
                stack.enter_context(dropping_without_weight(loss, self._share_that_may_be_zero, step.parameters()))
                self._share_that_may_be_zero = None
            step.strategy.run_backward(loss, step.placed.module)


def _checked(loss: Any) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(())
    if isinstance(loss, Tensor):
        got = f"a tensor of the shape {tuple(loss.shape)}"
    else:
        got = f"a {type(loss).__name__}"
    raise MisconfigurationException(f"loss_fn returned {got}. Return the mean loss of its batch, as one number.")
