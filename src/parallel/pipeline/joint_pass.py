"""A pass that all stages run together, as in validation: each layer's stage runs it, and broadcasts the output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import MisconfigurationException, RankError
from ...utils.nesting import map_nested, tensors_by_place
from ..blocks import Stages
from ..checks.probing import is_cache
from .send_receive import Channel
from .trial import Trial


class JointPass:
    """The hooks on the blocks call this outside of a micro-batch. All stages get all values, so any code works.

    Attributes:
        trial: Watches the pass, if it is one.
    """

    def __init__(self, stages: Stages, stage: int, channel: Channel) -> None:
        self._stages = stages
        self._stage = stage
        self._channel = channel
        self._is_awaited = False
        self.trial: Trial | None = None

    def before_layer(self, layer: nn.Module, arguments: object) -> None:
        """Before a block or an embedding of this stage."""
        if self.trial is not None:
            self.trial.before_layer(layer, arguments)
        self._is_awaited = True

    def after_layer(self, layer: nn.Module, output: object) -> object:
        """Returns what the step gets as the layer's output."""
        return self._broadcast(layer, output)

    def layer_of_other_stage(
        self, layer: nn.Module, forward: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        """The same for a layer of another stage."""
        if self.trial is not None:
            self.trial.before_layer(layer, (args, kwargs))
        _extend_cache(layer, args, kwargs)
        return self._broadcast(layer, None)

    def _broadcast(self, layer: nn.Module, output: object) -> object:
        self._is_awaited = False
        if self.trial is not None:
            self.trial.raise_if_any_failed()
        output = self._channel.broadcast(output, source=self._stages.layers[layer])
        if isinstance(output, Exception):
            raise output
        if self.trial is not None:
            return self.trial.after_layer(layer, output)
        if torch.is_grad_enabled():
            return map_nested(output, Tensor, _refusing_backward)
        return output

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


def _extend_cache(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """transformers reads the position from the first layer's cache, which would stay empty on a later stage."""
    layer_index = next((each.layer_idx for each in block.modules() if hasattr(each, "layer_idx")), None)
    if layer_index is None:
        return
    for cache in filter(is_cache, (*args, *kwargs.values())):
        _, hidden = next(tensors_by_place((args, kwargs)))
        zeros = hidden.new_zeros(len(hidden), 1, hidden.size(1), 1)
        getattr(cache, "self_attention_cache", cache).update(zeros, zeros, layer_index)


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
