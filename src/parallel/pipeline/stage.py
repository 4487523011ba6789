"""Pipeline parallelism: every stage runs the user's step, with stand-ins for the blocks of the others.

In training, the stand-in before a stage's first block returns what the stage before has sent, and the step is left
after the stage's last block. At any other time each block's output is relayed to all stages, so that all of them
compute the same.
"""

import zlib
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...distributed.ranks import Ranks
from ...distributed.topology import PIPELINE
from ...errors import MisconfigurationException, RankError
from ...integrations.autograd import in_backward, next_node_number, node_number
from ...integrations.loss_graph import nodes_behind
from ...utils.elsewhere import Elsewhere
from ...utils.nesting import map_nested, tensors_by_place
from ...utils.random_state import RandomState, mix, seed_all
from ..blocks import Stages
from ..checks.probing import is_cache, refuse_together
from .mirror import Mirror
from .send_receive import Channel
from .trial import Trial, TrialResult, keeps_results, out_of_order, side_loss
from .weight_watch import WeightWatch

_WATCHED_BATCHES = 3  # an average of the weights may start out equal to them


class StageEnd(Exception):
    """Leaves the step after a stage's last block. The rest of it runs on later stages."""


class _Shape(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class _MicroBatch:
    """One micro-batch on this stage.

    Attributes:
        shapes: The outputs of the blocks so far, with `_Shape`s for their tensors.
        arrived: The output of the block before this stage's first.
        inputs: The tensors in that which need a gradient.
        outputs: Those in what this stage has sent on.
        gradients: Those that the next stage has sent back for them, if it had a loss.
        loss: Stands for the rest of the step: its backward pass starts from `gradients`.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.shapes: list[Any] = []
        self.arrived: Any = None
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] | None = None
        self.gradients: list[Tensor | None] | None = None
        self.loss: Tensor | None = None
        self.next_block = 0


class Pipeline:
    """One stage: its hooks in the model, and what it sends to and receives from its neighbours.

    Attributes:
        is_under_way: Whether a batch is being run in micro-batches.
        due: The micro-batch whose backward pass is about to run, on a stage that is not the last.
        ways: Marks of the ways that the code has taken on this stage in the latest batch.
        keeps_results: Whether a block has kept a tensor with a graph in that batch, such as a side loss.
    """

    def __init__(self, root: nn.Module, stages: Stages, ranks: Ranks) -> None:
        self._stages, self._device = stages, ranks.device
        self._names = {module: name for name, module in root.named_modules()}
        self._indices = {block: index for index, block in enumerate(stages.blocks)}
        self._stage, self._count = ranks.topology.index(PIPELINE), ranks.topology.size(PIPELINE)
        self._start, self._stop = [*stages.starts, len(stages.blocks)][self._stage : self._stage + 2]
        self.is_last = self._stage == self._count - 1
        inside = {each for layer in stages.layers for each in layer.modules()}
        self._outside = [each for each in root.modules() if each not in inside]
        self._host_group, group = ranks.group_along((PIPELINE,), "gloo"), ranks.group_along((PIPELINE,))
        self._activations = Channel(self._host_group, group, self._device)
        self._gradients = Channel(self._host_group, group, self._device)
        self._root, self._batches = root, 0
        self._next_input: Any = None
        self._trial: Trial | None = None
        self.ways: set[Hashable] = set()
        self.keeps_results = False
        self._own_blocks = [block for block in stages.blocks if self.runs(block)]
        self._inside_blocks = [each for block in self._own_blocks for each in block.modules()]
        self._block_began = self._block_ended = 0
        self._waiting: deque[_MicroBatch] = deque()
        self._running: _MicroBatch | None = None
        self.due: _MicroBatch | None = None
        self._left = self._seed = 0
        self.is_under_way = self._has_run = False
        self._entered: nn.Module | None = None
        self._mirror: Mirror | None = None

    def runs(self, layer: nn.Module) -> bool:
        """Whether this stage runs a block or an embedding."""
        return bool(self._stages.layers.get(layer, self._stage) == self._stage)

    def attach(self) -> list[Any]:
        """Put the stand-ins in place, and hook into the layers of this stage, outside of FSDP's hooks."""
        hooks = []
        for layer in self._stages.layers:
            if self.runs(layer):
                hooks.append(layer.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True))
                hooks.append(layer.register_forward_hook(self._after))
            else:
                vars(layer)["forward"] = partial(self._stand_in, layer, layer.forward)
        return hooks

    # Inside the step

    def _before(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if self._trial is not None:
            self._trial.enter(layer, (args, kwargs))
        self._entered = layer
        if (this := self._running) is None or layer not in self._indices or in_backward():
            return
        self._advance(this, layer)
        self._refuse_absent((args, kwargs), self._names[layer])
        if self._indices[layer] == self._start:  # up to here, all stages have drawn the same numbers
            self._reseed(this.seed, self._stage + 1)
        self._block_began = next_node_number()

    def _after(self, layer: nn.Module, args: Any, output: Any) -> Any:
        if in_backward():
            return None
        if (this := self._running) is None:
            return self._relay(layer, output)
        if layer not in self._indices:
            return None
        self._block_ended = next_node_number()
        self.ways.add((self._indices[layer], self._block_ended - self._block_began))
        if self.is_last:
            return None
        if self._indices[layer] + 1 < self._stop:
            this.shapes.append(map_nested(output, Tensor, _shape_of))
            return None
        self._activations.send((this.shapes, output), self._stage + 1)
        this.outputs = _with_gradients(output)
        raise StageEnd

    def _stand_in(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (this := self._running) is None:
            if self._trial is not None:
                self._trial.enter(layer, (args, kwargs))
            _keep_length(layer, args, kwargs)
            return self._relay(layer, None)
        if layer not in self._indices:
            return forward(*args, **kwargs)  # on weights that are elsewhere, it costs next to nothing
        if (index := self._advance(this, layer)) == self._start - 1:
            this.shapes.append(map_nested(this.arrived, Tensor, _shape_of))
            arrived, this.arrived = this.arrived, None
            return map_nested(arrived, Tensor, lambda each: each.clone() if each.requires_grad else each)
        origin = f"the output of {self._names[layer]}"
        return map_nested(this.shapes[index], _Shape, lambda each: Elsewhere(*each, self._device, origin))

    def _advance(self, this: _MicroBatch, block: nn.Module) -> int:
        if (index := self._indices[block]) != this.next_block or this.outputs is not None:
            raise out_of_order(self._names[block])
        this.next_block += 1
        return index

    def _refuse_absent(self, values: Any, user: str) -> None:
        for tensor in (each for _, each in tensors_by_place(values) if isinstance(each, Elsewhere)):
            raise MisconfigurationException(
                f"{user} needs {tensor.origin}, which is on another stage of the pipeline. Only the output of a "
                "stage's last block crosses the cut after it. Have the blocks pass the tensor on, or move the cut."
            )

    def _relay(self, layer: nn.Module, output: Any) -> Any:
        self._entered = None
        if self._trial is not None:
            self._trial.agree()
        output = self._activations.broadcast(output, self._stages.layers[layer])
        if isinstance(output, Exception):
            raise output
        if self._trial is not None:
            return self._trial.leave(layer, output)
        if not torch.is_grad_enabled():
            return output
        return map_nested(output, Tensor, lambda each: _Relayed.apply(each) if each.requires_grad else each)  # type: ignore[no-untyped-call]

    @contextmanager
    def relaying(self) -> Iterator[None]:
        """The context of any other pass. The stages that wait for a block's output learn of its error."""
        self._entered = None
        try:
            yield
        except Exception as error:
            if self._entered is not None and self._trial is None:
                kind = MisconfigurationException if isinstance(error, MisconfigurationException) else RankError
                self._activations.broadcast(kind(f"On stage {self._stage}: {error}"), self._stage)
            raise

    def _reseed(self, *parts: int) -> None:
        seed_all(*parts)
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(mix(*parts))

    # A batch

    def run_trial(self, step: Callable[[], Tensor | None], reshard: Callable[[], None]) -> TrialResult:
        """Run the step once on all stages together. It returns the loss."""
        self._trial = Trial(self._stages, self._names, self._stage, self._host_group)
        weights = WeightWatch(self._root)
        try:
            trial = self._trial.run(step)
        finally:
            self._trial = None
            reshard()
        if fault := weights.fault():
            trial.faults.append(fault)
        return trial

    @contextmanager
    def batch(self, micro_batches: int, ranks: Ranks) -> Iterator[None]:
        """The context of a batch's passes. The stages draw different amounts in it, so they use other streams."""
        shared = RandomState(device=self._device)
        ranks.pipeline.batches += 1
        self._seed = zlib.crc32(torch.get_rng_state().numpy().data, ranks.pipeline.batches)
        self._left, self._mirror, self.is_under_way = micro_batches, Mirror(self._outside), True
        self._batches += 1
        ranks.pipeline.is_under_way = True
        self.ways = set()
        blocks = Mirror(self._inside_blocks)
        weights = WeightWatch(self._root) if self._batches <= _WATCHED_BATCHES else None
        try:
            yield
            self._activations.wait()
            self._gradients.wait()
            if weights is not None:
                refuse_together(weights.fault(), ranks.host_group)
            self._note_changes_in(blocks)
        finally:
            self.is_under_way, self._has_run, self.due = False, False, None
            ranks.pipeline.is_under_way = False
            self._next_input = None
            self._waiting.clear()
            shared.restore(device=self._device)

    def _note_changes_in(self, blocks: Mirror) -> None:
        self.keeps_results = False
        for index, keys, _, new in blocks.changed():
            self.ways.add(("inside", index, _attribute(keys)))
            self.keeps_results |= any(each.grad_fn is not None for _, each in tensors_by_place(new))

    def seed_step(self) -> None:
        """Give all stages the same random numbers for what a step draws before it calls the model."""
        self._reseed(self._seed + self._left, self._count + 1)

    def run_own_part(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the next micro-batch. The last stage returns what the step does, and the others a stand-in loss."""
        if self._has_run:
            raise out_of_order(next(iter(self._stages.blocks.values())))
        this = _MicroBatch(self._seed + self._left)
        if self._stage:
            this.shapes, this.arrived = self._next_input or self._activations.receive(self._stage - 1)
            self._next_input = None
            this.inputs = _with_gradients(this.arrived)
        self._reseed(this.seed, 0)
        self._running, self._left, self._has_run = this, self._left - 1, True
        began = next_node_number()
        try:
            output = step(*args, **kwargs)
        except StageEnd:
            output = None
        except (TypeError, AttributeError) as error:  # as when the step looks for what another stage's block keeps
            kept = [block for block in self._own_blocks if keeps_results(block, began)]
            if kept and this.next_block == self._stop:
                raise MisconfigurationException(side_loss(self._names[kept[0]])) from error
            raise
        finally:
            self._running = None
        if this.next_block != self._stop:
            raise self._not_run(this.next_block)
        self._waiting.append(this)
        if self.is_last:
            self._refuse_absent(output, "The loss")
            return output
        return _Rest.apply(this, *this.outputs) if this.outputs else None  # type: ignore[no-untyped-call]

    def note_loss(self, loss: Tensor) -> None:
        """On the last stage: add the way from the last block to a micro-batch's loss to `ways`."""
        nodes = nodes_behind([loss], lambda node: node_number(node) < self._block_ended)
        self.ways.add(frozenset(Counter(node.name() for node in nodes).items()))

    def keep(self, loss: Tensor | None) -> None:
        """Keep that stand-in, as FSDP has handed it on, for the backward pass."""
        self._waiting[-1].loss = loss

    def _not_run(self, index: int) -> MisconfigurationException:
        return MisconfigurationException(
            f"The step has returned before it ran {list(self._stages.blocks.values())[index]}, for which other stages "
            "wait. Run the model on every batch, and return None after that to leave one out."
        )

    @property
    def later_stages(self) -> int:
        return self._count - 1 - self._stage

    def end_forward(self) -> None:
        """After the step has run for a micro-batch."""
        if not self._has_run:
            raise self._not_run(0)
        self._has_run = False

    @contextmanager
    def oldest_backward(self, loss: Tensor | None) -> Iterator[Tensor | None]:
        """The context of the oldest micro-batch's backward pass. It gives the loss to start from, if there is one.

        That is the step's own `loss` on the last stage, and on the others a stand-in for the stages after it.
        """
        this = self._waiting.popleft()
        if not self.is_last:
            this.gradients = self._gradients.receive(self._stage + 1)
            self.due = this
            self._activations.wait(but_for=len(self._waiting))
            loss = None if this.gradients is None else this.loss
        yield loss
        if self._stage:
            if self._left:
                # The stage before sends its next activations before it takes this gradient. A send over NCCL holds
                # the device until it is received, so two that crossed would wait for each other.
                self._next_input = self._activations.receive(self._stage - 1)
            self._gradients.wait(but_for=1)
            self._gradients.send(None if loss is None else [each.grad for each in this.inputs], self._stage - 1)
        self.due = this.loss = this.outputs = this.gradients = None

    def from_last_stage(self, results: Any) -> Any:
        """After a batch, return the last stage's `results` on all, and bring them what it changed in the module."""
        mirror, self._mirror = self._mirror, None
        assert mirror is not None
        changes, results = self._activations.broadcast(
            (mirror.changes(), results) if self.is_last else None, self._count - 1
        )
        if not self.is_last:
            mirror.apply(changes)
        self.ways.update(("outside", index, _attribute(keys)) for index, keys, *_ in changes)
        return results


def _attribute(keys: tuple[Any, ...]) -> Any:
    """The name of the attribute or buffer that the keys lead into. A dict may get a new key in each step."""
    return keys[1] if keys[0] == "_buffers" else keys[0]


def _shape_of(tensor: Tensor) -> _Shape:
    return _Shape(tensor.shape, tensor.dtype)


def _with_gradients(output: Any) -> list[Tensor]:
    return list(dict.fromkeys(each for _, each in tensors_by_place(output) if each.requires_grad))


def _keep_length(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """transformers reads the position from the first layer's cache, which would stay empty on a later stage."""
    layer = next((each.layer_idx for each in block.modules() if hasattr(each, "layer_idx")), None)
    for cache in filter(is_cache, (*args, *kwargs.values())) if layer is not None else ():
        hidden = next(tensors_by_place((args, kwargs)))[1]
        nothing = hidden.new_zeros(len(hidden), 1, hidden.size(1), 1)
        getattr(cache, "self_attention_cache", cache).update(nothing, nothing, layer)


class _Rest(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, this: _MicroBatch, *outputs: Tensor) -> Tensor:
        context.this = this
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        this, context.this = context.this, None
        gradients = this.gradients or [None] * len(this.outputs)
        return None, *(
            torch.zeros_like(output) if gradient is None else gradient
            for gradient, output in zip(gradients, this.outputs, strict=True)
        )


class _Relayed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Tensor:
        raise MisconfigurationException(
            "Gradients cross the stages of a pipeline only in a training step: under the Trainer with automatic "
            "optimization, and under Fabric in fabric.forward_backward(model, loss_fn, batch)."
        )
