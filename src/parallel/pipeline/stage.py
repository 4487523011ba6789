"""One stage of a pipeline: its hooks on the blocks, and what it sends to and receives from its neighbours."""

import zlib
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...distributed.ranks import Ranks
from ...distributed.topology import PIPELINE
from ...errors import MisconfigurationException
from ...integrations.autograd import in_backward, next_node_number, node_number
from ...integrations.compiler import never_compiled
from ...integrations.loss_graph import nodes_behind
from ...utils.nesting import tensors_by_place
from ...utils.random_state import RandomState
from ..checks.probing import refuse_together
from . import refusals
from .cuts import Stages
from .joint_pass import JointPass
from .micro_batch import Activations, StageEnd, StagePass, refuse_placeholders, reseed
from .mirror import Mirror, attribute_name
from .send_receive import Channel
from .side_values import SideValues
from .trial import Trial, TrialResult, keeps_results
from .weight_watch import WeightWatch

__all__ = ["Pipeline", "StageEnd"]

T = TypeVar("T")

_WATCHED_BATCHES = 3  # an average of the weights may start out equal to them


class Pipeline:
    """A training batch runs inside `batch`, and `from_last_stage` follows it.

    For each micro-batch, the schedule's forward pass reaches `run_stage` through `PipelineParallel.around_call`. The
    schedule then calls `end_forward`, and later enters `oldest_backward`.

    Attributes:
        obstacle: Why the step can run only as a joint pass, if a trial on this stage has shown that.
        takes_turns: Whether it runs so. All ranks have to set it alike.
        is_under_way: Whether a batch is being run in micro-batches.
        due: The micro-batch whose backward pass is about to run, on a stage that is not the last.
        ways: Marks of the code paths that this stage has taken in the latest batch. A new one calls for a trial.
        keeps_results: Whether a block has kept a tensor with a graph in that batch, such as an auxiliary loss.
        on_graph: Is given what each micro-batch's backward pass on this stage will start from.
        around_step: Is entered for each micro-batch's forward pass.
    """

    def __init__(self, root: nn.Module, stages: Stages, ranks: Ranks) -> None:
        self._root = root
        self._stages = stages
        self._stage = ranks.topology.index(PIPELINE)
        self._device = ranks.device
        self.is_last = self._stage == stages.count - 1

        self._host_group = ranks.group_along((PIPELINE,), "gloo")
        device_group = ranks.group_along((PIPELINE,))
        self._activations = Channel(self._host_group, device_group, self._device)
        self._gradients = Channel(self._host_group, device_group, self._device)

        self._own_blocks = stages.blocks_on(self._stage)
        self._inside_own_blocks = [module for block in self._own_blocks for module in block.modules()]
        on_one_stage = {module for layer in stages.layers for module in layer.modules()}
        self._on_all_stages = [module for module in root.modules() if module not in on_one_stage]
        self._side_values = SideValues(self._on_all_stages)
        self._joint_pass = JointPass(stages, self._stage, self._activations, self._side_values, self._device)
        self._keeps_shape: dict[nn.Module, bool] = {}
        self._batch_count = 0
        self.obstacle = _layer_drop_in(root)
        self.takes_turns = False

        # The batch that is running
        self.is_under_way = False
        self.ways: set[Hashable] = set()
        self.keeps_results = False
        self.around_step: AbstractContextManager[Any] = nullcontext()
        self.on_graph: Callable[[Tensor], None] = lambda loss: None
        self._seed = 0
        self._forwards_left = 0
        self._mirror: Mirror | None = None

        # Its micro-batches
        self.due: StagePass | None = None
        self._in_forward: StagePass | None = None
        self._awaiting_backward: deque[StagePass] = deque()
        self._received_early: Activations | None = None
        self._has_run_model = False

    @property
    def later_stages(self) -> int:
        """How many work on a micro-batch only after this one has finished its forward pass."""
        if self.takes_turns:
            return 0
        return self._stages.count - 1 - self._stage

    @property
    def will_leave_step(self) -> bool:
        """Whether the step is running for a micro-batch, and only a later stage will reach its end."""
        return self._in_forward is not None and not self.is_last

    # A training batch

    @contextmanager
    def batch(self, micro_batches: int, ranks: Ranks) -> Iterator[None]:
        """The context of a batch's forward and backward passes."""
        # The stages draw different amounts of random numbers in it. So it has streams of its own, and afterwards all
        # stages go on from the state that they share now.
        shared_state = RandomState(device=self._device)
        ranks.pipeline.batches += 1
        self._seed = zlib.crc32(torch.get_rng_state().numpy().data, ranks.pipeline.batches)
        self._batch_count += 1
        self._forwards_left = micro_batches
        self.ways = set()
        self._mirror = Mirror(self._on_all_stages)
        own_blocks = Mirror(self._inside_own_blocks)
        weights = None
        if self._batch_count <= _WATCHED_BATCHES:
            weights = WeightWatch(self._root)
        self.is_under_way = True
        ranks.pipeline.is_under_way = True
        try:
            yield
            self._activations.wait()
            self._gradients.wait()
            if weights is not None:
                refuse_together(weights.fault(), ranks.host_group)
            self._note_changes_in(own_blocks)
        finally:
            self.is_under_way = False
            ranks.pipeline.is_under_way = False
            self.due = None
            self._has_run_model = False
            self._received_early = None
            self._awaiting_backward.clear()
            shared_state.restore(device=self._device)

    def seed_step(self) -> None:
        """Give all stages the same random numbers for what a step draws before it calls the model."""
        reseed(self._device, self._seed + self._forwards_left, self._stages.count + 1)

    def run_stage(self, step: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        """The next micro-batch's forward pass: receive activations, run the step, and send activations on.

        The last stage returns what the step does. The others return a loss that stands for the later stages, or
        `None` if they have sent nothing that needs a gradient.
        """
        if self._has_run_model:
            raise refusals.out_of_order(self._first_block_name)
        seed = self._seed + self._forwards_left
        received = self._receive_activations()
        micro_batch = StagePass(self._stages, self._stage, self._device, seed, received, self._keeps_shape)
        del received  # the micro-batch lets go of each tensor once the step has it
        micro_batch.seed_shared()
        self._forwards_left -= 1
        self._has_run_model = True

        first_node = next_node_number()
        self._in_forward = micro_batch
        if self.takes_turns:
            return self._run_jointly(micro_batch, partial(step, *args, **kwargs))
        try:
            with self.around_step:
                output = step(*args, **kwargs)
        except StageEnd:
            output = None
        except MisconfigurationException as error:
            if micro_batch.is_between_models:
                raise refusals.between_models(error) from error
            raise
        except (TypeError, AttributeError) as error:
            # The step may have looked in all blocks for something that only those of this stage have kept.
            keeping = [block for block in self._own_blocks if keeps_results(block, first_node)]
            if keeping and micro_batch.awaited_block() is None:
                raise refusals.auxiliary_loss(self._stages.names[keeping[0]]) from error
            raise
        finally:
            self._in_forward = None

        awaited = micro_batch.awaited_block(has_returned=True)
        if awaited is not None:
            raise refusals.not_run(self._stages.names[awaited])
        self.ways |= micro_batch.code_paths
        self._awaiting_backward.append(micro_batch)
        if self.is_last:
            refuse_placeholders(output, "The loss")
            return output
        self._activations.send(micro_batch.take_activations(), to=self._stage + 1)
        return micro_batch.loss_of_later_stages()

    def _run_jointly(self, micro_batch: StagePass, step: Callable[[], object]) -> object:
        """All stages come to the end of the step, but only the last one's loss counts."""
        self._joint_pass.micro_batch = micro_batch
        try:
            with self.joint_pass(), self.around_step:
                output = step()
        finally:
            self._joint_pass.micro_batch = None
            self._in_forward = None
        self.ways |= micro_batch.code_paths
        self._awaiting_backward.append(micro_batch)
        micro_batch.loss = micro_batch.chain
        return output if self.is_last else micro_batch.chain

    def _receive_activations(self) -> Activations:
        if self._stage == 0 or self.takes_turns:
            return Activations({}, {})
        received = self._received_early
        self._received_early = None
        if received is None:
            received = self._activations.receive(self._stage - 1)
        return received

    def keep(self, loss: Tensor | None) -> None:
        """Keep the loss from `run_stage` for the backward pass, once FSDP has put its hooks on it."""
        self._awaiting_backward[-1].loss = loss
        if loss is not None:
            self.on_graph(loss)

    def end_forward(self) -> None:
        """After the step has run for a micro-batch."""
        if not self._has_run_model:
            raise refusals.not_run(self._first_block_name)
        self._has_run_model = False

    @contextmanager
    def oldest_backward(self, loss: Tensor | None) -> Iterator[Tensor | None]:
        """The context of the oldest micro-batch's backward pass: it receives gradients before, and sends some after.

        It gives the loss to start from, if there is one. On the last stage, that is the step's own `loss`.
        """
        micro_batch = self._awaiting_backward.popleft()
        if self.takes_turns:
            loss = self._joint_loss(micro_batch, loss)
        elif not self.is_last:
            micro_batch.gradients = self._gradients.receive(self._stage + 1)
            self.due = micro_batch
            self._activations.wait(but_for=len(self._awaiting_backward))
            loss = None
            if micro_batch.gradients is not None:  # else the step had no loss for this micro-batch
                loss = micro_batch.loss

        yield loss

        if self._stage > 0 and not self.takes_turns:
            if self._forwards_left:
                # The previous stage sends its next activations before it receives these gradients. A send over NCCL
                # holds the device until it is received, so two that crossed would wait for each other.
                self._received_early = self._activations.receive(self._stage - 1)
            gradients = None
            if loss is not None:
                gradients = [tensor.grad for tensor in micro_batch.inputs]
            self._gradients.wait(but_for=1)
            self._gradients.send(gradients, to=self._stage - 1)
        self.due = None
        micro_batch.free()

    def _joint_loss(self, micro_batch: StagePass, loss: Tensor | None) -> Tensor | None:
        """The stages run the backward pass together, if the last one has a loss."""
        self.due = micro_batch
        if not self._activations.broadcast(loss is not None, source=self._stages.count - 1):
            return None
        if not self.is_last:
            return micro_batch.loss
        if loss is None or micro_batch.chain is None:
            return loss
        return loss + micro_batch.chain.to(loss.dtype)

    def from_last_stage(self, results: T) -> T:
        """After a batch, return the last stage's `results` on all, and bring them what it changed in the module."""
        mirror = self._mirror
        assert mirror is not None
        self._mirror = None
        message = None
        if self.is_last:
            message = mirror.changes(), results
        changes, results = self._activations.broadcast(message, source=self._stages.count - 1)
        if not self.is_last:
            mirror.apply(changes)
        for change in changes:
            self.ways.add(("outside", change.module_index, attribute_name(change.keys)))
        return results

    @property
    def _first_block_name(self) -> str:
        first_block = self._stages.lists[0].blocks[0]
        name: str = self._stages.names[first_block]
        return name

    # Noticing that the step has changed

    def note_loss(self, loss: Tensor) -> None:
        """On the last stage: add the operations between the last block and the latest loss to `ways`."""
        self.on_graph(loss)
        tail_start = self._awaiting_backward[-1].tail_start
        nodes = nodes_behind([loss], lambda node: node_number(node) < tail_start)
        self.ways.add(frozenset(Counter(node.name() for node in nodes).items()))

    def _note_changes_in(self, own_blocks: Mirror) -> None:
        self.keeps_results = False
        for change in own_blocks.changed():
            self.ways.add(("inside", change.module_index, attribute_name(change.keys)))
            if any(tensor.grad_fn is not None for _, tensor in tensors_by_place(change.new)):
                self.keeps_results = True

    # Passes that all stages run together

    def joint_pass(self) -> AbstractContextManager[None]:
        """The context of a call outside of a training batch."""
        return self._joint_pass.sharing_errors()

    def run_trial(self, step: Callable[[], Tensor | None], reshard: Callable[[], None]) -> TrialResult:
        """Run the step, which returns the loss, as a joint pass, and find what would go wrong in micro-batches."""
        trial = Trial(self._stages, self._stage, self._host_group, self._keeps_shape)
        weights = WeightWatch(self._root)
        self._joint_pass.trial = trial
        try:
            result = trial.run(step)
        finally:
            self._joint_pass.trial = None
            reshard()
        self.obstacle = self.obstacle or result.obstacle
        fault = weights.fault()
        if fault is not None:
            result.faults.append(fault)
        return result

    # The hooks. They reseed generators and leave the step, which the compiler of a block cannot trace.

    def runs(self, layer: nn.Module) -> bool:
        """Whether this stage runs a block or an embedding."""
        return self._stages.layers.get(layer, self._stage) == self._stage

    def attach(self) -> list[RemovableHandle]:
        """Hook into the layers of this stage, outside of FSDP's hooks, and replace the `forward` of the others."""
        hooks = []
        for layer in self._stages.layers:
            if self.runs(layer):
                hooks.append(layer.register_forward_pre_hook(self._before_layer, prepend=True, with_kwargs=True))
                hooks.append(layer.register_forward_hook(self._end_inside, prepend=True))
                hooks.append(layer.register_forward_hook(self._after_layer))
            else:
                vars(layer)["forward"] = partial(self._layer_of_other_stage, layer, layer.forward)
        if len(self._stages.lists) > 1:
            for number, module in enumerate(self._ends_of_models()):
                hooks.append(module.register_forward_hook(partial(self._share_random_numbers, number)))
        return hooks

    @never_compiled
    def _before_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not in_backward():  # where a checkpoint runs the layer again
            self._pass_at(layer).before_layer(layer, args, kwargs)

    @never_compiled
    def _end_inside(self, layer: nn.Module, *_: object) -> None:
        if not in_backward() and self._pass_at(layer) is self._joint_pass:
            self._joint_pass.end_inside()

    @never_compiled
    def _after_layer(self, layer: nn.Module, args: tuple[Any, ...], output: object) -> object:
        if in_backward():
            return output
        return self._pass_at(layer).after_layer(layer, output)

    @never_compiled
    def _layer_of_other_stage(
        self, layer: nn.Module, forward: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> object:
        self._side_values.forget(layer)
        return self._pass_at(layer).layer_of_other_stage(layer, forward, args, kwargs)

    def _pass_at(self, layer: nn.Module) -> StagePass | JointPass:
        if self._in_forward is not None and not self.takes_turns:
            return self._in_forward
        if self._in_forward is None and self.is_under_way and (self.takes_turns or len(self._stages.lists) > 1):
            # The other stages are at other micro-batches, and would never join a broadcast.
            raise MisconfigurationException(
                f"{self._stages.names[layer]} is cut into stages, but is called in a batch from outside the model. "
                "Call it in training_step, or under Fabric in the forward of the module that was set up."
            )
        return self._joint_pass

    def _ends_of_models(self) -> list[nn.Module]:
        """Each list's last block, and the modules around it."""
        last_blocks = {cut.blocks[-1] for cut in self._stages.lists}
        return [module for module in self._root.modules() if not last_blocks.isdisjoint(module.modules())]

    @never_compiled
    def _share_random_numbers(self, number: int, *_: object) -> None:
        """The stages draw different amounts in one model, but have to draw the same inputs for the next."""
        if self._in_forward is not None and not self.takes_turns:
            self._in_forward.seed_shared(number)


def _layer_drop_in(root: nn.Module) -> str | None:
    """A trial need not show it, as it skips blocks by chance."""
    for name, module in root.named_modules():
        rate = vars(module).get("layerdrop", getattr(vars(module).get("config"), "layerdrop", 0))
        if isinstance(rate, float) and rate > 0:
            return f"{name} skips blocks at random, by its layerdrop"
    return None
