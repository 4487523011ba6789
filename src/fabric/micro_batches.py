"""A batch's forward and backward pass in micro-batches, which is the only way through a pipeline."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import MisconfigurationException
from ..integrations.compiled_losses import counting_compiled_tokens
from ..integrations.gradient_masks import dropping_without_weight
from ..integrations.loss_graph import leaves_behind
from ..parallel.pipeline.stage import StageEnd
from ..parallel.replica_results import merge_values
from ..step.gradients import EarlierGradients
from ..step.loss_group import LossGroup, mean_of_all_ranks
from ..step.loss_weights import checked_weight
from ..step.pipeline_batches import PipelineBatches
from ..step.schedule import one_forward_one_backward
from ..step.token_weights import TokenWeights, tokens_of
from ..step.window import EMPTY, Number, Window, or_one
from ..strategies import PlacedModel, Strategy
from ..utils.splitting import count_samples, slice_batch, spans
from ..utils.undo import undoing_attributes

Weigh = Callable[[Any], Any]


@dataclass
class _Batch:
    """One call of `forward_backward`.

    Attributes:
        micro_batches: They begin with padding where another rank has more.
        shares: What each one's loss is multiplied by.
        weights: What `weigh` has said of each, if there is one.
        is_alone: Whether no rank has more than one.
        earlier: The gradients from before the call, where its own may have to be corrected at the end.
        losses: Those of this rank's micro-batches so far, with what each counts for in the whole batch's.
    """

    loss_fn: Callable[[Any], Tensor]
    micro_batches: list[Any]
    shares: list[Number]
    weights: list[Number] | None
    is_alone: bool
    earlier: EarlierGradients | None = None
    window: Window = EMPTY
    losses: list[tuple[Tensor, Number]] = field(default_factory=list)


class MicroBatchStep:
    """Runs the batches of one model."""

    def __init__(self, placed: PlacedModel, strategy: Strategy) -> None:
        self._placed = placed
        self._strategy = strategy
        self._tokens: TokenWeights | None = None  # its groups are made by all ranks, at the first call
        self._pipelined: PipelineBatches | None = None
        self._doubtful_share: Tensor | None = None

    def __call__(self, loss_fn: Callable[[Any], Tensor], batch: Any, size: int | None, weigh: Weigh | None) -> Tensor:
        if size is not None and (type(size) is not int or size < 1):
            raise MisconfigurationException(f"micro_batch_size={size!r} is not valid. Give a whole number from 1.")
        placed, pipeline = self._placed, self._placed.pipeline
        if self._tokens is None:
            self._set_up()

        def trial_step(part: Any) -> tuple[Tensor, Any]:
            return _checked(loss_fn(part)), None if weigh is None else weigh(part)

        if self._pipelined is not None:
            size = self._pipelined.micro_batch_size(batch, size, trial_step)
        this, has_earlier = self._cut(loss_fn, batch, size, weigh)
        may_be_corrected = weigh is None and not this.is_alone
        with self._syncing_afterwards() if pipeline or (may_be_corrected and has_earlier) else nullcontext():
            with placed.sync.in_micro_batches(batch, len(this.micro_batches)):
                if may_be_corrected:
                    this.earlier = EarlierGradients(self._parameters())
                try:
                    self._run_micro_batches(this)
                except BaseException:
                    if this.earlier is not None:
                        this.earlier.drop_new_gradients()
                        this.earlier.add_back()
                    raise
            loss = self._whole_loss(this)
            if pipeline is not None:
                loss, this.window = pipeline.from_last_stage((loss, this.window))
            self._correct(this)
        if self._pipelined is not None:
            self._pipelined.check_batch(batch, trial_step)
        return loss

    def _set_up(self) -> None:
        placed = self._placed
        group = LossGroup(self._strategy, is_pipelined=placed.pipeline is not None)
        self._tokens = TokenWeights(group, str(self._strategy.precision_plugin.precision).startswith("16"))
        if placed.pipeline is not None:
            self._pipelined = PipelineBatches(
                placed,
                count_samples,
                slice_batch,
                undoing=partial(undoing_attributes, placed.module),
                giving_weights="give forward_backward a weigh function that counts that",
            )

    def _parameters(self) -> list[Tensor]:
        return [parameter for each in self._strategy.models for parameter in each.module.parameters()]

    def _cut(self, loss_fn: Any, batch: Any, size: int | None, weigh: Weigh | None) -> tuple[_Batch, bool]:
        """Also returns whether any rank has gradients already."""
        micro_batches, shares = [batch], [1.0]
        most, has_earlier = 1, False
        if size is not None:
            samples = count_samples(batch)
            micro_batches = [slice_batch(batch, start, stop) for start, stop in spans(samples, size)]
            shares = [(stop - start) / (samples or 1) for start, stop in spans(samples, size)]
            own = len(micro_batches), any(each.grad is not None for each in self._parameters())
            counts, with_gradients = zip(*self._strategy.ranks.all_gather_object(own), strict=True)
            most, has_earlier = max(counts), any(with_gradients)
        weights = None
        if weigh is not None:
            weights = [checked_weight(weigh(each)) for each in micro_batches]
            total = sum(weights)
            if self._strategy.ranks.is_distributed and len(self._strategy.ranks.data_ranks) > 1:
                total = mean_of_all_ranks(self._strategy, total)
            shares = [weight / or_one(total) for weight in weights]
        if (
            self._placed.plan.is_sharded
        ):  # its ranks meet in every pass, so one with fewer runs its first again, for nothing
            missing = most - len(micro_batches)
            micro_batches = micro_batches[:1] * missing + micro_batches
            shares = [0.0] * missing + shares
            weights = None if weights is None else [0.0] * missing + weights
        return _Batch(loss_fn, micro_batches, shares, weights, is_alone=most == 1), has_earlier

    def _run_micro_batches(self, this: _Batch) -> None:
        pipeline = self._placed.pipeline
        if pipeline is not None:

            def forward(index: int) -> Tensor | None:
                return self._forward(this, index, this.micro_batches[index])

            one_forward_one_backward(pipeline, len(this.micro_batches), forward, self._backward)
            return
        for index, micro_batch in enumerate(this.micro_batches):
            is_last = index == len(this.micro_batches) - 1
            with nullcontext() if is_last else self._placed.no_sync():
                self._strategy.forward_backward(micro_batch, partial(self._forward, this, index), self._backward)

    def _forward(self, this: _Batch, index: int, micro_batch: Any) -> Tensor | None:
        """The loss as it counts, or `None` on a stage of a pipeline that does not reach it."""
        assert self._tokens is not None
        if self._placed.pipeline is not None:
            self._placed.pipeline.seed_step()
        try:
            with counting_compiled_tokens():
                loss: Any = this.loss_fn(micro_batch)
            loss = _checked(loss)
        except StageEnd:
            return None
        share = this.shares[index]
        weight = None if this.weights is None else this.weights[index]
        if self._pipelined is not None:
            self._pipelined.note_loss(loss, weight, count_samples(micro_batch))
        counted = loss
        if weight is None and (self._tokens.group.size > 1 or not this.is_alone):
            counted, part = self._tokens.weigh(loss, share, this.window, this.is_alone)
            this.window = this.window.plus(part)
            weight = tokens_of(loss) if share else None
            if weight is not None and this.earlier is not None and self._placed.pipeline is None:
                this.earlier.add(leaves_behind(loss))  # the loss may use tensors that were not set up
        this.losses.append((loss.detach(), share if weight is None else weight))
        may_be_zero = isinstance(share, Tensor) or not share
        self._doubtful_share = torch.as_tensor(share) if may_be_zero else None
        return counted.mul(share)  # type: ignore[no-any-return]

    def _backward(self, loss: Tensor | None, is_last: bool = True) -> None:
        if loss is None:  # this stage trains nothing, but the others wait for it when gradients are shared
            loss = torch.zeros((), device=self._strategy.root_device, requires_grad=True)
        with ExitStack() as stack:
            if not is_last:
                stack.enter_context(self._placed.no_sync())
            if self._doubtful_share is not None:
                stack.enter_context(dropping_without_weight(loss, self._doubtful_share, self._parameters()))
                self._doubtful_share = None
            self._strategy.run_backward(loss, self._placed.module)

    def _whole_loss(self, this: _Batch) -> Tensor:
        total = torch.zeros((), device=self._strategy.root_device)
        if this.losses:
            losses, weights = zip(*this.losses, strict=True)
            total = total + merge_values(losses, weights, "mean")
        return total

    def _correct(self, this: _Batch) -> None:
        """The tokens of a batch are known only when all its micro-batches have run."""
        assert self._tokens is not None
        self._tokens.finish()
        if this.earlier is None:
            return
        surplus = this.window.surplus
        if self._strategy.reduce_boolean_decision(surplus is not None, all=False):
            surplus = 0.0 if surplus is None else surplus
            if self._strategy.ranks.is_distributed:
                surplus = mean_of_all_ranks(self._strategy, surplus)
            this.earlier.scale_new_gradients(1 / or_one(1 + surplus))
        this.earlier.add_back()

    @contextmanager
    def _syncing_afterwards(self) -> Iterator[None]:
        """For gradients that are complete only after the last backward pass.

        The stages of a pipeline also run that pass one after the other, so none may wait for the rest in it.
        """
        models = list(self._strategy.models)
        with ExitStack() as stack:
            for each in models:
                stack.enter_context(each.no_sync())
            yield
        for each in models:
            if each.syncs:
                each.sync.sync_late()
                each.sync.synced_passes += 1


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise MisconfigurationException(f"loss_fn returned {got}. Return the mean loss of its batch, as one number.")
    return loss.reshape(())
