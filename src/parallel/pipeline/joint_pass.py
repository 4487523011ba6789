"""A pass that all stages run together: each layer's stage runs it, and broadcasts the output.

All stages get all values, so any code works, but they take turns. Validation runs so, and so does a training step that
cannot run as a `StagePass`.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import MisconfigurationException, RankError
from ...integrations.transformers import mark_cache_as_filled
from ...utils.nesting import map_nested, tensors_by_place
from ...utils.random_state import RandomState
from ..checks.probing import is_cache
from ..fused_loss.logits import LazyLogits, lazy_logits
from .cuts import Stages
from .micro_batch import StagePass, reseed
from .mirror import Change
from .send_receive import Channel
from .side_values import SideValues
from .trial import Trial


class JointPass:
    """The hooks on the blocks call this.

    Attributes:
        trial: Watches the pass, if it is one.
        micro_batch: That of the training step which is running in this way, if one is.
    """

    def __init__(
        self, stages: Stages, stage: int, channel: Channel, side_values: SideValues, device: torch.device
    ) -> None:
        self._stages = stages
        self._stage = stage
        self._channel = channel
        self._side_values = side_values
        self._device = device
        self._is_awaited = False
        self._changes: list[Change] = []
        self._shared_state: RandomState | None = None
        self.trial: Trial | None = None
        self.micro_batch: StagePass | None = None

    def before_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Before a block or an embedding of this stage."""
        self._note_call(layer, args, kwargs)
        self._is_awaited = True
        self._side_values.watch(layer, args, kwargs)
        if layer.training:
            # Only this stage draws the layer's random numbers, so they come from a stream of their own.
            self._shared_state = RandomState(device=self._device)
            state = torch.get_rng_state().numpy().data
            reseed(self._device, zlib.crc32(state), zlib.crc32(self._stages.names[layer].encode()))

    def end_inside(self) -> None:
        """When that layer returns, before the hooks on it, which run on all stages."""
        self._changes = self._side_values.found()

    def after_layer(self, layer: nn.Module, output: object) -> object:
        """Returns what the step gets as the layer's output."""
        if self._shared_state is not None:
            self._shared_state.restore(device=self._device)
            self._shared_state = None
        changes = self._changes
        self._changes = []
        if isinstance(output, LazyLogits) and output.is_of_layer and output.matrix.recipe is not None:
            # The other stages get what the logits are made of, and compute them in chunks too.
            recipe = output.matrix.recipe
            factors: Any = self._broadcast(layer, (recipe.factors, changes))[0]
            return lazy_logits(factors, recipe.groups, output.matrix.call)
        output, _ = self._broadcast(layer, (output, changes))
        return output

    def layer_of_other_stage(
        self, layer: nn.Module, forward: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        """The same for a layer of another stage."""
        self._note_call(layer, args, kwargs)
        for cache in filter(is_cache, (*args, *kwargs.values())):
            _, hidden = next(tensors_by_place((args, kwargs)))
            mark_cache_as_filled(cache, layer, hidden)
        output, changes = self._broadcast(layer, None)
        self._side_values.put(layer, args, kwargs, changes)
        return output

    def _note_call(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.trial is not None:
            self.trial.before_layer(layer, (args, kwargs))
        if self.micro_batch is not None:
            self.micro_batch.begin_code_path()

    def _broadcast(self, layer: nn.Module, message: object) -> tuple[object, list[Change]]:
        """The layer's output and its side values, on all stages."""
        self._is_awaited = False
        source = self._stages.layers[layer]
        if self.trial is not None:
            self.trial.raise_if_any_failed()
        received: Any = self._channel.broadcast(message, source)
        if isinstance(received, Exception):
            raise received
        if self.trial is not None:
            return self.trial.after_layer(layer, *received)
        if layer.training:
            torch.rand((), device="cpu")  # so that the layer's next call gets another stream
        if self.micro_batch is not None:
            received = self._linked(self.micro_batch, received, source)
            self.micro_batch.end_code_path(layer)
        elif torch.is_grad_enabled():
            received = map_nested(received, Tensor, _refusing_backward)
        output, changes = received
        return output, changes

    def _linked(self, micro_batch: StagePass, values: Any, source: int) -> Any:
        """The values, such that their gradients from all stages are summed on the one that has computed them."""
        tensors = list(dict.fromkeys(each for _, each in tensors_by_place(values) if each.requires_grad))
        if not tensors or not torch.is_grad_enabled():
            return values
        chain = micro_batch.chain
        if chain is None:
            chain = torch.zeros((), device=self._device, requires_grad=True)
        micro_batch.chain, *linked = _Broadcast.apply(  # type: ignore[no-untyped-call]
            self._channel, source == self._stage, chain, *tensors
        )
        replacements = dict(zip(tensors, linked, strict=True))
        return map_nested(values, Tensor, lambda each: replacements.get(each, each))

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """The context of a call. If a layer raises, the stages that wait for its output get the error in its place."""
        self._is_awaited = False
        try:
            yield
        except Exception as error:
            if self._is_awaited and self.trial is None:  # a trial tells them itself
                message = f"On stage {self._stage}: {error}"
                if isinstance(error, MisconfigurationException):
                    self._channel.broadcast(MisconfigurationException(message), source=self._stage)
                else:
                    self._channel.broadcast(RankError(message), source=self._stage)
            raise


class _Broadcast(torch.autograd.Function):
    """Each takes `chain` from the one before. A backward pass from the last thus runs them all, on every stage."""

    @staticmethod
    def forward(context: Any, channel: Channel, is_source: bool, chain: Tensor, *tensors: Tensor) -> Any:
        context.set_materialize_grads(False)  # a weight that no stage uses keeps its gradient of `None`
        context.channel = channel
        context.is_source = is_source
        context.likes = [(each.shape, each.dtype, each.device) for each in tensors]
        return chain.clone(), *(each.clone() for each in tensors)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        of_chain, *own = gradients
        totals = context.channel.add_up(own, context.likes)
        return None, None, of_chain, *(totals if context.is_source else [None] * len(own))


def _refusing_backward(tensor: Tensor) -> Tensor:
    if not tensor.requires_grad:
        return tensor
    guarded: Tensor = _NoBackward.apply(tensor)  # type: ignore[no-untyped-call]
    return guarded


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Tensor:
        raise MisconfigurationException(
            "Gradients cross the stages of a pipeline only in a training step: under the Trainer with automatic "
            "optimization, and under Fabric in fabric.forward_backward(model, loss_fn, batch)."
        )
