"""One micro-batch on one stage: what the blocks do while the training step runs for it.

The step calls all blocks of a list in order, and each call is one of three kinds:

- A block of an earlier stage returns a placeholder, which has the shape of the real output and no values. The block
  just before this stage's first returns the real output, which the previous stage has sent.
- A block of this stage runs. After the last one, `StageEnd` ends the step, unless this is the last stage.
- A block of a later stage is reached only if the step has a second list to run, such as a teacher's. It returns a
  placeholder too, so that the step gets to this stage's blocks of that list.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import MisconfigurationException
from ...integrations.autograd import next_node_number
from ...utils.nesting import map_nested, tensors_by_place
from ...utils.placeholder import Placeholder
from ...utils.random_state import mix, seed_all
from ..blocks import Stages
from . import refusals


class StageEnd(Exception):
    """Leaves the step after a stage's last block. The rest of it runs on later stages."""


class _Shape(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class Activations(NamedTuple):
    """What a stage sends to the next, for one list of blocks.

    Attributes:
        shapes: The outputs of all blocks so far, with a `_Shape` in place of each tensor.
        output: That of the stage's last block.
    """

    shapes: list[Any]
    output: object


class MicroBatch:
    """The hooks on the blocks call this during the forward pass. It is kept until the backward pass.

    Args:
        stage: This one's index.
        seed: The same on all stages, and another for each micro-batch.
        received: From the previous stage, for each list of blocks. The first stage has none.
        keeps_shape: Whether a block's output has the shapes of the one before it, as far as trials have shown.

    Attributes:
        inputs: The received tensors that need a gradient.
        to_send: By the index of their list, the activations for the next stage.
        outputs: The tensors in those that need a gradient.
        gradients: What the next stage has sent back for `outputs`, if it had a loss.
        loss: On a stage that is not the last, what the backward pass starts from.
        code_paths: How many nodes each block has added to the graph. Another number shows that it has run other code.
        tail_start: The number of the first graph node after the model's blocks.
    """

    def __init__(
        self,
        stages: Stages,
        stage: int,
        device: torch.device,
        seed: int,
        received: list[Activations],
        keeps_shape: Mapping[nn.Module, bool],
    ) -> None:
        self._stages = stages
        self._stage = stage
        self._device = device
        self._seed = seed
        self._keeps_shape = keeps_shape
        self._own = [cut.indices_on(stage) for cut in stages.lists]
        self._next_index = [0] * len(stages.lists)
        self._shapes: list[list[Any]] = [[] for _ in stages.lists]
        self._received: dict[int, object] = {}
        for list_index, activations in enumerate(received):
            self._shapes[list_index] = activations.shapes
            self._received[list_index] = activations.output
        self._first_node = 0
        self._has_ended = False
        self.inputs = _needing_gradients(self._received)
        self.to_send: dict[int, Activations] = {}
        self.outputs: list[Tensor] = []
        self.gradients: list[Tensor | None] | None = None
        self.loss: Tensor | None = None
        self.code_paths: set[Hashable] = set()
        self.tail_start = 0

    # The layers of this stage

    def before_layer(self, layer: nn.Module, arguments: object) -> None:
        """Before a block or an embedding."""
        if layer not in self._stages.positions:
            return
        self._advance(layer)
        refuse_placeholders(arguments, self._stages.names[layer])
        self.seed_own_blocks(layer)
        self._first_node = next_node_number()

    def after_layer(self, layer: nn.Module, output: object) -> object:
        """Returns what the step gets as the layer's output."""
        if layer not in self._stages.positions:
            return output
        list_index, index = self._stages.positions[layer]
        self.code_paths.add((list_index, index, next_node_number() - self._first_node))
        if list_index == 0:
            self.tail_start = next_node_number()
        if self._stage == self._stages.count - 1:
            return output

        shapes = self._shapes[list_index]
        shapes.append(_shapes_of(output))
        if index != self._own[list_index][-1]:
            return output
        self.to_send[list_index] = Activations(list(shapes), output)
        if len(self.to_send) == len(self._stages.lists):
            self._has_ended = True
            raise StageEnd
        # The next stage runs the code that follows this block, which must not change the output here as well.
        return self._placeholders(shapes[index], layer)

    # The layers of other stages

    def layer_of_other_stage(
        self, layer: nn.Module, forward: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        """Returns what the step gets as the layer's output."""
        if layer not in self._stages.positions:
            return forward(*args, **kwargs)  # its weights are placeholders, so this only works out a shape
        list_index, index = self._advance(layer)
        own = self._own[list_index]
        shapes = self._shapes[list_index]
        if index == own.start - 1:
            return map_nested(self._received.pop(list_index), Tensor, _copy_of_leaf)
        if index >= own.stop:  # its stage has not run it yet, so none has told its shapes
            if self._keeps_shape.get(layer):
                shapes.append(shapes[-1])
            else:
                shapes.append(self._infer_shapes(layer, forward, args, kwargs))
        return self._placeholders(shapes[index], layer)

    def _infer_shapes(
        self, block: nn.Module, forward: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        try:
            return _shapes_of(forward(*args, **kwargs))
        except Exception as error:
            raise MisconfigurationException(
                f"{self._stages.names[block]} changes the shape of its input, and the new one cannot be worked out "
                "without values, which the stages before its own do not have. Call its model last in the step, or "
                "leave out submodule_plans."
            ) from error

    def _placeholders(self, shapes: object, block: nn.Module) -> object:
        origin = f"the output of {self._stages.names[block]}"
        return map_nested(shapes, _Shape, lambda each: Placeholder(each.shape, each.dtype, self._device, origin))

    # The order of the blocks

    def _advance(self, block: nn.Module) -> tuple[int, int]:
        list_index, index = self._stages.positions[block]
        if index != self._next_index[list_index] or self._has_ended:
            raise refusals.out_of_order(self._stages.names[block])
        self._next_index[list_index] += 1
        return list_index, index

    def awaited_block(self) -> nn.Module | None:
        """The next block that the step has to call for this stage to finish its part, if there is one."""
        for cut, own, index in zip(self._stages.lists, self._own, self._next_index, strict=True):
            if index < own.stop:
                return cut.blocks[index]
        return None

    # Random numbers. Outside of the blocks all stages run the same code, which has to draw the same numbers on each.

    def seed_shared(self, *place: int) -> None:
        """Give all stages the same stream. Each place in the step has its own."""
        reseed(self._device, self._seed, 0, *place)

    def seed_own_blocks(self, block: nn.Module) -> None:
        """At its first block of a list, a stage starts a stream of its own, or all would drop out the same features."""
        list_index, index = self._stages.positions[block]
        if index != self._own[list_index].start:
            return
        if list_index == 0:
            reseed(self._device, self._seed, self._stage + 1)
        else:
            reseed(self._device, self._seed, self._stage + 1, list_index)

    # After the step

    def take_activations(self) -> list[Activations]:
        """The message for the next stage. Of its tensors, only those that need a gradient are kept here."""
        message = [self.to_send.pop(list_index) for list_index in range(len(self._stages.lists))]
        self.outputs = _needing_gradients([activations.output for activations in message])
        return message

    def loss_of_later_stages(self) -> Tensor | None:
        """A zero whose backward pass gives `outputs` the `gradients`, once those have been received."""
        if not self.outputs:
            return None
        loss: Tensor = _LaterStages.apply(self, *self.outputs)  # type: ignore[no-untyped-call]
        return loss

    def free(self) -> None:
        """After the backward pass. The graph refers to this object, so the two would wait for a garbage collection."""
        self.loss = None
        self.outputs = []
        self.gradients = None


def reseed(device: torch.device, *parts: int) -> None:
    """Seed the generators of the host and of the device."""
    seed_all(*parts)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(mix(*parts))


def refuse_placeholders(values: object, user: str) -> None:
    """Raise if `user`, which needs real values, is given a placeholder."""
    for _, tensor in tensors_by_place(values):
        if isinstance(tensor, Placeholder):
            raise refusals.on_another_stage(tensor.origin, user)


def _shapes_of(output: object) -> object:
    return map_nested(output, Tensor, lambda tensor: _Shape(tensor.shape, tensor.dtype))


def _needing_gradients(values: object) -> list[Tensor]:
    """Each once, and in the same order for the sender and the receiver."""
    return list(dict.fromkeys(tensor for _, tensor in tensors_by_place(values) if tensor.requires_grad))


def _copy_of_leaf(received: Tensor) -> Tensor:
    """The step may change a block's output in place, which autograd forbids for a leaf."""
    if received.requires_grad:
        return received.clone()
    return received


class _LaterStages(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, micro_batch: MicroBatch, *outputs: Tensor) -> Tensor:
        context.micro_batch = micro_batch
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        micro_batch: MicroBatch = context.micro_batch
        context.micro_batch = None
        received = micro_batch.gradients or [None] * len(micro_batch.outputs)
        gradients = []
        for gradient, output in zip(received, micro_batch.outputs, strict=True):
            if gradient is None:  # the next stage has not used this output
                gradient = torch.zeros_like(output)
            gradients.append(gradient)
        return None, *gradients
