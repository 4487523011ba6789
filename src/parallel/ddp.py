"""A module inside torch's `DistributedDataParallel`."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..distributed.gathering import reached_nodes, with_gathers_first
from ..distributed.step_flags import FLAG_COUNT
from ..errors import MisconfigurationException
from ..integrations.ddp import (
    awaited_indices,
    expect_backward,
    forget_used_parameters,
    names_ignored_by_ddp,
    rebuild_buckets,
    remove_gradient_hooks,
    start_static_graph,
    unfinished_reduction,
    with_static_graph_sync,
)
from ..utils.shards import broadcast_part
from .ddp_entry import DDPEntry, WithCounts, zero_loss
from .sparse import average_sparse
from .transform import Call, GradientSync, Placement, Transform
from .wrappers import runs_own_backward

_names = itertools.count()
_SETTLING_STEPS = 11  # in which DDP regroups its buckets and times itself


class DDP(Transform, GradientSync):
    """Training goes through DDP, which averages the gradients. Evaluation needs no collective, and goes around it."""

    stage = "shard"

    def __init__(self, model: Placement) -> None:
        super().__init__(model)
        self._name = next(_names)
        self._synced_steps = 0
        self._finished_passes = 0
        self._is_armed = False
        self._was_reset = False
        self._awaits_wrapper = False
        self._known_wrapper = model.module
        self._known_entry: DDPEntry | None = None

    @property
    def _entry(self) -> DDPEntry | None:
        """It is `None` without a wrapper, and under one that a subclass of the strategy has made without ours."""
        wrapper = self.model.wrapper
        if wrapper is not self._known_wrapper:
            inside = () if wrapper is self.model.module else wrapper.modules()
            self._known_entry = next((each for each in inside if isinstance(each, DDPEntry)), None)
            self._known_wrapper = wrapper
            self._synced_steps = 0
        return self._known_entry

    @property
    def is_warm(self) -> bool:  # type: ignore[override]
        return self._synced_steps >= _SETTLING_STEPS

    @property
    def host_state(self) -> Hashable:
        return getattr(self.model.wrapper, "require_forward_param_sync", None)

    @host_state.setter
    def host_state(self, syncs_buffers: Hashable) -> None:
        self.model.wrapper.require_forward_param_sync = syncs_buffers

    def apply(self, training: bool) -> None:
        model = self.model
        module = self.model.module
        model.to_device()
        if not training:
            self._broadcast(module.named_parameters())
        elif not (model.is_connected or _has_trainable(module)):  # DDP takes no frozen module, which may thaw later
            self._awaits_wrapper = True
            self._broadcast((*module.named_parameters(), *module.named_buffers()))
        else:
            self._wrap()
            entry = self._entry
            if entry is not None:  # DDP has broadcast all else
                self._broadcast(item for item in module.named_parameters() if item[1] in entry.sparse)
                self._broadcast_odd_buffers()

    def _wrap(self) -> None:
        self.model.wrapper = self.model.strategy.setup_module(self.model.module)

    def release(self) -> None:
        if self._entry is not None and isinstance(self.model.wrapper, DistributedDataParallel):
            remove_gradient_hooks(self.model.wrapper)
            for parameter in self.model.module.parameters() if self.model.wrapper.gradient_as_bucket_view else ():
                if parameter.grad is not None:  # a view would keep its bucket on the device when it leaves
                    parameter.grad = parameter.grad.detach()
        self.model.wrapper = self._known_wrapper = self.model.module
        self._known_entry = None

    def around_call(self, call: Call) -> AbstractContextManager[Any]:
        model = self.model
        if call.trains and self._awaits_wrapper and _has_trainable(model.module):
            self._wrap()
            self._awaits_wrapper = False
        entry = self._entry
        call.enters_wrapper = entry is not None
        if entry is None or not call.trains:
            return nullcontext()
        if entry.has_other_trainable_parameters():
            if not (model.is_connected or _has_trainable(model.module)):  # frozen while another model has its turn
                return nullcontext()
            # DDP knows only the parameters that were trainable when it was built, and would leave the rest unsynced.
            self.release()
            self._wrap()
        self._arm()
        call.function = partial(model.wrapper, call.function)
        return nullcontext()

    def _arm(self) -> None:
        """Tell DDP whether the pass that follows syncs. Where backward runs inside the step, `join_backward` does."""
        model = self.model
        entry = self._entry
        assert entry is not None
        is_armed_later = runs_own_backward(model.module) or (entry.anchor is not None and not model.is_connected)
        self._is_armed = model.syncs and not is_armed_later
        model.wrapper.require_backward_grad_sync = self._is_armed
        model.wrapper.require_forward_param_sync |= is_armed_later
        self._synced_steps += model.syncs
        self._start_static_graph()
        self._broadcast_odd_buffers()

    def _start_static_graph(self) -> None:
        """DDP takes every pass up to the first sync for a part of that graph, so it is told only now."""
        entry = self._entry
        if self.model.syncs and entry is not None and entry.is_static and not self.model.wrapper.static_graph:
            start_static_graph(self.model.wrapper)

    def skip_forward(self) -> None:
        if self._entry is not None:
            self.model.wrapper.require_backward_grad_sync = self.model.syncs
            self._start_static_graph()
            self._broadcast_odd_buffers()
            self.model.wrapper(lambda: None)

    def retry_obstacle(self) -> str | None:
        if self._entry is None:
            return super().retry_obstacle()
        if self.model.ranks.is_distributed and any(
            isinstance(each, nn.SyncBatchNorm) for each in self.model.module.modules()
        ):
            return "its ranks wait for each other in every SyncBatchNorm"
        if self._entry.is_static:
            return "static_graph=True forbids passes that are broken off"
        return None

    def loss_for_sync(self) -> Tensor | None:
        used = [p for p in self.model.module.parameters() if p.requires_grad and p.grad is not None]
        if self._entry is None or not used:
            self.skip_forward()
            return None
        self.model.wrapper.require_backward_grad_sync = True
        zero: Tensor = self.model.wrapper(zero_loss, used, self.model.module)
        return zero

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self.model.plan.syncs_buffers:
            # The last training step left each rank with batch statistics of its own.
            self._broadcast(self.model.module.named_buffers())
        yield

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        is_foreign = self._entry is None and isinstance(self.model.wrapper, DistributedDataParallel)
        with super().no_sync(), self.model.wrapper.no_sync() if is_foreign else nullcontext():
            yield

    def join_backward(self, loss: Tensor | None, sends_flags: bool = False) -> Tensor | None:
        wrapper = self.model.wrapper
        if not self.model.syncs or not isinstance(wrapper, DistributedDataParallel):
            return super().join_backward(loss, sends_flags)
        gathers = [rows for rows, _ in self.model.ranks.synced_gathers.waiting]
        entry = self._entry
        given = loss
        loss = self.join_gathers(given)
        if given is None:
            # When DDP looks for unused parameters, one is enough, and the rest keep their gradient of None.
            known = [p for p in self.model.module.parameters() if p.requires_grad and not (entry and p in entry.sparse)]
            zero = zero_loss(known[: 1 if wrapper.find_unused_parameters else None], self.model.module)
            loss = zero if loss is None else loss + zero
            if wrapper.static_graph:
                loss = with_static_graph_sync(wrapper, loss)
        assert loss is not None
        if entry is not None and entry.anchor is not None and (self.model.is_connected or self._is_reached_by(loss)):
            loss = loss + zero_loss([entry.anchor], self.model.module)
        is_changed = given is None or (loss is not given and wrapper.find_unused_parameters)
        if gathers:
            loss = with_gathers_first(loss, gathers)
        # A user's loop may run several passes after one forward pass, or call submodules past the wrapper.
        is_static = wrapper.static_graph or (entry is not None and entry.is_static)
        if (
            is_static
            and entry is not None
            and not (self.model.is_connected or self._is_armed)
            and self._is_reached_by(loss)
        ):
            raise MisconfigurationException(
                "With static_graph=True, DDP averages only the gradients of one backward pass after a call of the "
                "whole module, and no sparse ones. Use find_unused_parameters=True in its place."
            )
        is_free = not (self.model.is_connected or is_static) and (not self._is_armed or wrapper.find_unused_parameters)
        if is_free:  # or it would note the order of the gradients twice
            rebuild_buckets(wrapper)
        if is_free or is_changed or self._was_reset or runs_own_backward(self.model.module):
            self._was_reset = False
            expect_backward(wrapper, loss)
        if self._entry is None or self._entry.step_flags is None:
            if sends_flags:
                self.model.ranks.step_flags.start_all_reduce()
            return loss
        counts = self.model.ranks.step_flags.take() if sends_flags else [0] * FLAG_COUNT
        joined: Tensor = WithCounts.apply(loss, self._entry.step_flags, counts)  # type: ignore[no-untyped-call]
        return joined

    def _is_reached_by(self, loss: Tensor) -> bool:
        trainable = (each for each in self.model.module.parameters() if each.requires_grad)
        return bool(reached_nodes(loss, {torch.autograd.graph.get_gradient_edge(each).node for each in trainable}))

    def forget_gradients(self) -> None:
        if getattr(self.model.wrapper, "find_unused_parameters", False):
            forget_used_parameters(self.model.wrapper)
            self._was_reset = True

    def sync_late(self) -> None:
        if self._entry is not None and not self._is_armed:
            used = [each for each in self.model.module.parameters() if each.grad is not None and each.requires_grad]
            if used:  # a pass that adds nothing averages what is there
                cast(Tensor, self.join_backward(zero_loss(used, self.model.module))).backward()
        super().sync_late()

    def finish_backward(self) -> None:
        self._is_armed = False
        if self._entry is not None and not (
            runs_own_backward(self.model.module) and self.model.wrapper.find_unused_parameters
        ):
            self._check_all_were_reduced()
            flags = self._entry.step_flags
            if flags is not None and flags.grad is not None:
                world_size = self.model.ranks.size
                self.model.ranks.step_flags.deliver([round(mean * world_size) for mean in flags.grad.tolist()])
                flags.grad = None
        if self._entry is not None and self._entry.sparse:
            group = self.model.plan.subgroup
            host_group = None if group else self.model.ranks.host_group
            average_sparse(list(self._entry.sparse), group, host_group, self.model.ranks.device)
        super().finish_backward()

    def before_loading(self, gradients: Mapping[int, Tensor]) -> None:
        if (
            gradients
            and getattr(self.model.wrapper, "find_unused_parameters", False)
            and not runs_own_backward(self.model.module)
        ):
            # DDP averages only what it has seen a gradient for since the last sync.
            parameters = list(self.model.module.parameters())
            used = [parameters[index] for index in gradients if parameters[index].requires_grad]
            if used:
                zero_loss(used, self.model.module).backward()

    def _check_all_were_reduced(self) -> None:
        self._finished_passes += 1
        error = unfinished_reduction(self.model.wrapper)
        if error is None:
            return
        module = self.model.module
        indices = awaited_indices(error)
        if indices is not None and self.model.ranks.is_distributed:
            unused = self._send_zeros(indices)
            if not unused:  # other ranks have used them all
                return
        else:
            unused = {each for each in module.parameters() if each.requires_grad and each.grad is None}
        names = [name for name, parameter in module.named_parameters() if parameter in unused]
        raise MisconfigurationException(
            f"These parameters took no part in the loss, so DDP could not average the gradients: {names[:8]}. "
            "Freeze them, or use strategy='ddp_find_unused_parameters_true' or "
            "DDPStrategy(find_unused_parameters=True)."
        ) from error

    def _send_zeros(self, indices: list[int]) -> set[Tensor]:
        """Ranks that used these parameters wait for this one's gradients. Returns those that no rank used."""
        assert self._entry is not None
        known = self._entry.known
        ranks = self.model.ranks
        if frozen := {known[index] for index in indices if not known[index].requires_grad}:
            return frozen  # as while another optimizer has its turn
        group = self.model.plan.subgroup or ranks.host_group
        store = group.get_group_store()
        prefix = f"unused/{self._name}/{self._finished_passes}"
        for index in indices:
            store.add(f"{prefix}/{index}", 1)
        zero_loss([known[index] for index in indices], self.model.module).backward()
        if ranks.device.type == "cuda":  # once the gradients are here, all ranks have counted
            torch.cuda.current_stream(ranks.device).synchronize()
        return {known[index] for index in indices if store.add(f"{prefix}/{index}", 0) == group.size()}

    def _broadcast_odd_buffers(self) -> None:
        """Those of dtypes that DDP cannot send, whenever it sends the others."""
        names = self._entry.odd_buffers if self._entry else ()
        if names and self.model.plan.syncs_buffers and self.model.wrapper.require_forward_param_sync:
            self._broadcast((name, self.model.module.get_buffer(name)) for name in names)

    def _broadcast(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        ignored = names_ignored_by_ddp(self.model.module)
        for name, tensor in named_tensors:
            if self.model.ranks.is_distributed and name not in ignored and not nn.parameter.is_lazy(tensor):
                broadcast_part(tensor, tensor.device, self.model.plan.subgroup)


def _has_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
