"""One micro-batch on one stage: what the blocks do while the training step runs for it.

The step calls all blocks of a list in order, and each call is one of three kinds:

- A block of an earlier stage returns a placeholder, which has the shape of the real output and no values. One whose
  output this stage needs, such as the block just before its first, returns what the previous stage has sent.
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
from . import refusals
from .cuts import Position, Stages


class StageEnd(BaseException):
    """Leaves the step after a stage's last block. It is no `Exception`, which the step's own code might catch."""


class _Shape(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class Activations(NamedTuple):
    """What a stage sends to the next.

    Attributes:
        shapes: The outputs of all blocks so far, with a `_Shape` in place of each tensor.
        outputs: Those that later stages need.
    """

    shapes: dict[Position, Any]
    outputs: dict[Position, Any]


class StagePass:
    """The hooks on the blocks call this during the forward pass. It is kept until the backward pass.

    Args:
        stage: This one's index.
        seed: The same on all stages, and another for each micro-batch.
        received: From the previous stage.
        keeps_shape: Whether a block's output has the shapes of the one before it, as far as trials have shown.

    Attributes:
        inputs: The received tensors that need a gradient.
        outputs: The sent ones that do.
        gradients: What the next stage has sent back for `outputs`, if it had a loss.
        chain: In a joint pass, a zero whose backward pass runs this stage's part of all layers so far.
        loss: What the backward pass starts from, where that is not the step's own loss.
        code_paths: How many nodes each block has added to the graph. Another number shows that it has run other code.
        tail_start: The number of the first graph node after the model's blocks.
    """

    def __init__(
        self,
        stages: Stages,
        stage: int,
        device: torch.device,
        seed: int,
        received: Activations,
        keeps_shape: Mapping[nn.Module, bool],
    ) -> None:
        self._stages = stages
        self._stage = stage
        self._device = device
        self._seed = seed
        self._keeps_shape = keeps_shape
        self._own = [cut.indices_on(stage) for cut in stages.lists]
        self._next_index = [0] * len(stages.lists)
        self._current_list = 0  # of the model's own. Those before it have run, or were skipped.
        self._shapes = received.shapes
        self._received = received.outputs
        self._to_send: dict[Position, Any] = {}
        self._first_node = 0
        self._has_ended = False
        self.inputs = _needing_gradients(self._received)
        self.outputs: list[Tensor] = []
        self.gradients: list[Tensor | None] | None = None
        self.chain: Tensor | None = None
        self.loss: Tensor | None = None
        self.code_paths: set[Hashable] = set()
        self.tail_start = 0

    # The layers of this stage

    def before_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Before a block or an embedding."""
        if layer not in self._stages.positions:
            return
        self._advance(layer)
        refuse_placeholders((args, kwargs), self._stages.names[layer])
        self.seed_own_blocks(layer)
        self.begin_code_path()

    def after_layer(self, layer: nn.Module, output: object) -> object:
        """Returns what the step gets as the layer's output."""
        if layer not in self._stages.positions:
            return output
        self.end_code_path(layer)
        if self._is_last:
            return output

        position = list_index, index = self._stages.positions[layer]
        self._shapes[position] = _shapes_of(output)
        if self._stages.last_users[layer] > self._stage:
            self._to_send[position] = output
        self._end_if_done()
        if position not in self._to_send:
            return output
        # The next stage runs the code that follows this block, which must not change the output here as well.
        if index == self._own[list_index][-1] and self._stages.is_of_submodule(layer):
            return self._placeholders(self._shapes[position], layer)
        return map_nested(output, Tensor, Tensor.clone)

    def begin_code_path(self) -> None:
        self._first_node = next_node_number()

    def end_code_path(self, layer: nn.Module) -> None:
        if layer in self._stages.positions:
            self.code_paths.add((*self._stages.positions[layer], next_node_number() - self._first_node))
            if not self._stages.is_of_submodule(layer):
                self.tail_start = next_node_number()

    # The layers of other stages

    def layer_of_other_stage(
        self, layer: nn.Module, forward: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        """Returns what the step gets as the layer's output."""
        if layer not in self._stages.positions:
            return forward(*args, **kwargs)  # its weights are placeholders, so this only works out a shape
        position = list_index, index = self._advance(layer)
        if position in self._received:
            output = self._received.pop(position)
            if self._stages.last_users[layer] > self._stage:
                self._to_send[position] = output
            # The step may change it in place, which autograd forbids for a leaf, and the next stage must not see.
            return map_nested(output, Tensor, Tensor.clone)
        if self._stages.layers[layer] < self._stage:
            if position not in self._shapes:
                raise refusals.out_of_order(self._stages.names[layer])
            return self._placeholders(self._shapes[position], layer)

        self._end_if_done()  # the step may have skipped the list that this stage has blocks of
        # The block's stage has not run it yet, so none has told its shapes.
        if self._keeps_shape.get(layer):
            self._shapes[position] = self._shapes[list_index, index - 1]
        else:
            self._shapes[position] = self._infer_shapes(layer, forward, args, kwargs)
        return self._placeholders(self._shapes[position], layer)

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

    @property
    def _is_last(self) -> bool:
        return self._stage == self._stages.count - 1

    def _advance(self, block: nn.Module) -> Position:
        list_index, index = self._stages.positions[block]
        if index != self._next_index[list_index] or self._has_ended:
            raise refusals.out_of_order(self._stages.names[block])
        if list_index < self._stages.own_lists and list_index != self._current_list:
            current = self._stages.lists[self._current_list]
            if list_index < self._current_list or 0 < self._next_index[self._current_list] < len(current.blocks):
                raise refusals.out_of_order(self._stages.names[block])
            self._current_list = list_index
        self._next_index[list_index] += 1
        return list_index, index

    def _end_if_done(self) -> None:
        if self.awaited_block() is None:
            self._has_ended = True
            raise StageEnd

    def awaited_block(self, has_returned: bool = False) -> nn.Module | None:
        """The next block that the step has to call for this stage to finish its part, if there is one.

        Of the model's own lists, a step may skip some altogether, such as an image encoder for a batch of text.
        """
        for list_index, (cut, own) in enumerate(zip(self._stages.lists, self._own, strict=True)):
            index = self._next_index[list_index]
            is_passed = list_index < self._current_list or (has_returned and self._next_index[self._current_list] > 0)
            is_skipped = index == 0 and list_index < self._stages.own_lists and is_passed
            if own and index < own.stop and not is_skipped:
                return cut.blocks[index]
        return None

    @property
    def is_between_models(self) -> bool:
        """Whether this stage has run its part of one model, and still has to run that of another."""
        return bool(self._to_send) and len(self._stages.lists) > self._stages.own_lists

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

    def take_activations(self) -> Activations:
        """The message for the next stage. Of its tensors, only those that need a gradient are kept here."""
        for position, output in self._received.items():  # of blocks that the step has not come to on this stage
            list_index, index = position
            if self._stages.last_users[self._stages.lists[list_index].blocks[index]] > self._stage:
                self._to_send[position] = output
        message = Activations(self._shapes, self._to_send)
        self._to_send = {}
        self.outputs = _needing_gradients(message.outputs)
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
        self.chain = None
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


class _LaterStages(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, micro_batch: StagePass, *outputs: Tensor) -> Tensor:
        context.micro_batch = micro_batch
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        micro_batch: StagePass = context.micro_batch
        context.micro_batch = None
        return None, *(micro_batch.gradients or [None] * len(micro_batch.outputs))
