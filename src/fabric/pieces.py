"""A batch's forward and backward pass in micro-batches, which is the only way through a pipeline."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from ..errors import MisconfigurationException
from ..strategies import PlacedModel
from ..strategies.splitting.pipeline import StageEnd
from ..strategies.splitting.token_counts import MICRO_BATCHES_A_STAGE, TokenCounts
from ..strategies.topology import PIPELINE
from ..utils.splitting import count_samples, slice_batch, spans


class PiecewiseStep:
    """Runs the batches of one model."""

    def __init__(self, placed: PlacedModel) -> None:
        self._placed, self._strategy = placed, placed.strategy
        self._tokens = TokenCounts("Give forward_backward a weigh function that counts a micro-batch's tokens.")

    def __call__(
        self, loss_fn: Callable[[Any], Tensor], batch: Any, size: int | None, weigh: Callable[[Any], Any] | None
    ) -> Tensor:
        placed, pipeline = self._placed, self._placed.pipeline
        pieces, shares = self._cut(batch, size, weigh)
        if pipeline is not None and not pipeline.is_tried:
            pipeline.try_out(lambda: _checked(loss_fn(pieces[0])), placed)
        total = torch.zeros((), device=self._strategy.root_device)

        def forward(piece: Any, share: Any) -> Tensor | None:
            nonlocal total
            if pipeline is not None:
                pipeline.seed_step()
            with suppress(StageEnd):
                loss = _checked(loss_fn(piece))
                if weigh is None and len(pieces) > 1:
                    self._tokens.note(loss, count_samples(piece))
                loss = loss.mul(share)
                total = total + torch.where(torch.as_tensor(share) > 0, loss.detach(), 0)  # a mean of nothing is NaN
                return loss
            return None

        with self._syncing_afterwards() if pipeline else nullcontext(), placed.in_pieces(batch, len(pieces)):
            for index, (piece, share) in enumerate(zip(pieces, shares, strict=True), start=1):
                with nullcontext() if index == len(pieces) else placed.no_sync():
                    self._strategy.forward_backward(piece, lambda each, at=share: forward(each, at), self._backward)
        self._tokens.end_batch()
        return total if pipeline is None else pipeline.from_last_stage(total)

    @contextmanager
    def _syncing_afterwards(self) -> Iterator[None]:
        """The stages run their last backward passes one after the other, so none may wait for the rest in it."""
        models = list(self._strategy.placed_models)
        with ExitStack() as stack:
            for each in models:
                stack.enter_context(each.no_sync())
            yield
        for each in (each for each in models if each.syncs):
            each.finish_backward()
            each.synced_passes += 1

    def _cut(self, batch: Any, size: int | None, weigh: Callable[[Any], Any] | None) -> tuple[list[Any], list[Any]]:
        """The micro-batches, and each one's share of the loss."""
        if size is not None and (type(size) is not int or size < 1):
            raise MisconfigurationException(f"micro_batch_size={size!r} is not valid. Give a whole number from 1.")
        if size is None and self._placed.pipeline is None:
            return [batch], [1.0]
        samples = count_samples(batch)
        size = size or math.ceil(max(samples, 1) / (MICRO_BATCHES_A_STAGE * self._strategy.topology.size(PIPELINE)))
        pieces = [slice_batch(batch, *span) for span in spans(samples, size)]
        weights = list(map(weigh or count_samples, pieces))
        whole = sum(weights)
        # A sharded model's ranks meet in every pass, so one with fewer runs its first again, for nothing.
        missing = max(self._strategy.all_gather_object(len(pieces))) - len(pieces) if self._placed.is_sharded else 0
        return pieces[:1] * missing + pieces, [0.0] * missing + [each / (whole + (whole == 0)) for each in weights]

    def _backward(self, loss: Tensor | None, is_last: bool = True) -> None:
        if loss is None:  # this stage trains nothing, but the others wait for it when gradients are shared
            loss = torch.zeros((), device=self._strategy.root_device, requires_grad=True)
        with nullcontext() if is_last else self._placed.no_sync():
            self._strategy.run_backward(loss, self._placed.module)


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise MisconfigurationException(f"loss_fn returned {got}. Return the mean loss of its batch, as one number.")
    return loss.reshape(())
