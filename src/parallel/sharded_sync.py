"""Keeping the ranks of a sharded model in step, and completing its gradients.

Between steps every parameter is sharded. Gradients are reduced in every backward pass, also inside an accumulation
window, where holding them back would take the memory of a whole model.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ..distributed.topology import DATA
from ..integrations.dtensor import is_sharded
from ..integrations.fsdp.gather_streams import GatherStreams
from ..integrations.fsdp.in_place import InPlaceEdits
from ..integrations.fsdp.outside_calls import OutsideCalls
from ..integrations.fsdp.recurrent import keep_weights_in_place
from ..integrations.fsdp.units import is_unit
from ..utils.nesting import tensors_by_place
from ..utils.shards import broadcast_part, count_parts
from .call_guard import CallGuard
from .explanations import explaining
from .fsdp.auxiliary_losses import follow_auxiliary_losses
from .fsdp.exports import gather_for_exports
from .fsdp.lockstep import Lockstep
from .fsdp.order import CollectiveOrder
from .transform import Call, GradientSync, Placement, Transform
from .wrappers import runs_own_backward

_guard_numbers = itertools.count()


class ShardedSync(Transform, GradientSync):
    """For FSDP's units, whether the strategy or the user has made them."""

    stage = "fill"

    def __init__(self, model: Placement) -> None:
        super().__init__(model)
        self._lockstep: Lockstep | None = None
        self._order: CollectiveOrder | None = None
        self._edits: InPlaceEdits | None = None
        self._outside_calls: OutsideCalls | None = None
        self._guard: CallGuard | None = None
        self._hooks = ExitStack()
        self._is_in_backward = False

    def apply(self, training: bool) -> None:
        model = self.model
        if model.sharded is None:  # the user has sharded it
            self._watch(model.ranks.mesh.get_group(DATA), entry=None)
        else:
            self._watch(dist.group.WORLD, entry=None if model.wrapper is model.module else model.wrapper)

    def _watch(
        self, data_group: Any, entry: nn.Module | None, stage_group: Any = None, experts: Collection[Tensor] = ()
    ) -> None:
        """Hook into the units.

        Args:
            data_group: As for `Lockstep`, or `None` if FSDP reduces no gradients.
            entry: As for `Lockstep`.
            stage_group: In a pipeline, the ranks that run the same units, over gloo.
            experts: The parameters that expert parallelism has taken from FSDP.
        """
        model = self.model
        ranks = self.model.ranks
        hooks = self._hooks
        model.units = tuple(each for each in model.wrapper.modules() if is_unit(each))
        if ranks.is_distributed and data_group is not None:
            flag_group = stage_group or ranks.side_group("flags")
            self._lockstep = Lockstep(model.wrapper, data_group, flag_group, ranks.device, entry, experts)
            self._lockstep.joins_any_pass = not model.is_connected
        inner_units = {unit: name for name, unit in model.module.named_modules() if is_unit(unit) and name}
        self._edits = InPlaceEdits(model.module, model.units, hooks)
        for unit in inner_units:
            follow_auxiliary_losses(unit, hooks)
        after_gather = self._lockstep.watch_gathered if self._lockstep is not None else lambda unit: None
        self._outside_calls = OutsideCalls(inner_units, after_gather, hooks)
        keep_weights_in_place(model.module)
        if ranks.device.type == "cuda":
            GatherStreams(model.module, inner_units, ranks.device, hooks)
        if (inner_units or experts) and ranks.is_distributed and not stage_group:
            self._order = CollectiveOrder({model.wrapper: "the root", **inner_units}, ranks, hooks)
        gather_for_exports(model.module, ranks, model.reshard, hooks)
        self._guard_calls(hooks)

    def _guard_calls(self, stack: ExitStack) -> None:
        model = self.model
        ranks = model.ranks
        split = model.plan.model_parallel
        if not ranks.is_distributed:
            return
        if split is None:
            members = dist.get_process_group_ranks(ranks.mesh.get_group(ranks.mesh.ndim - 1))
        elif model.units or split.expert_size > 1:
            members = list(range(ranks.size))
        else:
            members = ranks.topology.model_parallel_ranks
        if len(members) > 1:
            self._guard = CallGuard(str(next(_guard_numbers)), ranks, members)
            blocks = [] if model.split_of_model is None else model.split_of_model.own_blocks
            self._guard.attach(model.module, set(blocks), stack)

    def undo(self) -> None:
        lockstep = self._lockstep
        self.model.reshard()
        if self._edits is not None:
            self._edits.check_shards()
        self.release()
        model = self.model
        if model.sharded is not None and not model.sharded.was_whole:  # it stays sharded
            gather_for_exports(model.module, model.ranks, lambda: None, model.sharded.after_run)
            self._guard_calls(model.sharded.after_run)
        if lockstep is not None:
            lockstep.check_last_step()

    def release(self) -> None:
        if self._is_in_backward:  # it has failed: the gradients are incomplete, and other streams may still write them
            self.model.module.zero_grad()
            self._is_in_backward = False
        self._hooks.close()  # first, as they were put on top of the lockstep's
        if self._lockstep is not None:
            self._lockstep.release()
        self._lockstep = self._order = self._edits = self._outside_calls = self._guard = None
        self.model.units = ()

    # Forward

    @contextmanager
    def around_call(self, call: Call) -> Iterator[None]:
        lockstep = self._lockstep if call.trains else None
        if lockstep is not None:
            lockstep.begin_training_step()
        in_step = nullcontext() if self._outside_calls is None else self._outside_calls.in_step()
        with explaining(self.model.plan), self._guarded(call), self._in_order(call.method), in_step:
            yield
        if self._edits is not None:
            self._edits.check_shards()
        if lockstep is not None:
            lockstep.end_training_step()
        if not self._backward_follows(call):  # which would free the gathered parameters
            self.model.reshard()

    @contextmanager
    def _guarded(self, call: Call) -> Iterator[None]:
        guard = self._guard
        if guard is None:
            yield
            return
        if not (guard.depth or call.trains or self.model.is_connected):  # a loop's evaluation may be on one rank alone
            guard.meet(type(self.model.module).__name__)
        guard.depth += 1
        try:
            yield
        finally:
            guard.depth -= 1

    def _backward_follows(self, call: Call) -> bool:
        if not call.trains or runs_own_backward(self.model.module):
            return False
        if isinstance(call.output, Mapping):
            loss = call.output.get("loss", call.output)
        else:
            loss = call.output
        if loss is None and self._lockstep is None:  # with other ranks, a pass without a loss sends zeros
            return False
        # A user's loop may well run a frozen model with gradients enabled.
        return self.model.is_connected or any(each.requires_grad for _, each in tensors_by_place(call.output))

    def _in_order(self, kind: str) -> AbstractContextManager[Any]:
        return self._order.of(kind) if self._order else nullcontext()

    def skip_forward(self) -> None:
        if self._lockstep is None:
            return
        self._lockstep.begin_training_step()
        with self._in_order("training_step"):
            if self.model.wrapper is not self.model.module:  # the other ranks gather the root unit
                self.model.wrapper(lambda: None)
        self._lockstep.end_training_step()

    def retry_obstacle(self) -> str:
        return "its ranks wait for each other in every layer"

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._sync_buffers()
        yield
        if self._lockstep is not None:
            self._lockstep.check_now()

    def _sync_buffers(self) -> None:
        """The last training step left each rank with batch statistics of its own."""
        if self.model.ranks.is_distributed:
            for buffer in self.model.module.buffers():
                if not is_sharded(buffer):
                    broadcast_part(buffer, self.model.ranks.device)

    # Gradients

    def join_backward(self, loss: Tensor | None, sends_flags: bool = False) -> Tensor | None:
        joined = super().join_backward(loss, sends_flags)
        order = self._order
        if self._lockstep is None:
            return joined
        if order is None or order.is_open:  # under manual optimization, backward is a part of the step
            return self._lockstep.join(joined, loss is None, lambda: None)

        def begin(gradient: Tensor) -> None:
            self._is_in_backward = True
            order.begin("backward")

        def end() -> None:
            order.end()
            self._is_in_backward = False

        joined = self._lockstep.join(joined, loss is None, end)
        joined.register_hook(begin)
        return joined

    def check_ranks_agree(self) -> None:
        if self._lockstep is not None:
            self._lockstep.check_last_step()

    def count_copies(self, parameter: Tensor) -> float:
        return float(self.model.ranks.size // count_parts(parameter))

    @property
    def layout(self) -> str:
        return "sharded " + " ".join(str(count_parts(each)) for each in self.model.module.parameters())
