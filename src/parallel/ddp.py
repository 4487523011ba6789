"""A module inside torch's `DistributedDataParallel`."""

import itertools
import re
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _DDPSink

from ..distributed.gathering import reached_nodes, with_gathers_first
from ..distributed.step_flags import FLAG_COUNT
from ..errors import MisconfigurationException
from ..utils.replacing import replacing
from ..utils.shards import SENDABLE_DTYPES, broadcast_part
from .model import PlacedModel, call_or_forward, runs_own_backward
from .sparse import average_sparse, sparse_parameters

_names = itertools.count()
_SETTLING_STEPS = 11  # in which DDP regroups its buckets and times itself


class DDPModel(PlacedModel):
    """Training goes through DDP, which averages the gradients. Evaluation needs no collective, and goes around it."""

    _entry: "DDPEntry | None" = None
    """It stays `None` under a wrapper that a subclass of the strategy has made without ours."""
    _name = _synced_steps = _finished_passes = 0
    _is_armed = _awaits_wrapper = False
    strategy: Any

    @property
    def wrapper(self) -> Any:
        return self._wrapper

    @wrapper.setter
    def wrapper(self, wrapper: Any) -> None:
        inside = () if wrapper is self.module else wrapper.modules()
        self._wrapper, self._synced_steps = wrapper, 0
        self._entry = next((each for each in inside if isinstance(each, DDPEntry)), None)

    @property
    def is_warm(self) -> bool:  # type: ignore[override]
        return self._synced_steps >= _SETTLING_STEPS

    @property
    def host_state(self) -> Hashable:
        return getattr(self.wrapper, "require_forward_param_sync", None)

    @host_state.setter
    def host_state(self, syncs_buffers: Hashable) -> None:
        self.wrapper.require_forward_param_sync = syncs_buffers

    def prepare(self, training: bool) -> None:
        def among_subgroup(own: Any) -> list[Any]:
            dist.all_gather_object(everyones := [own] * group.size(), own, group)
            return everyones

        group = self.strategy.subgroup
        with nullcontext() if group is None else replacing(vars(self.strategy), all_gather_object=among_subgroup):
            super().prepare(training)

    def shard(self, training: bool) -> None:
        self._name = next(_names)
        self._awaits_wrapper = training and not (self.is_connected or _has_trainable(self.module))  # DDP takes none
        if training and not self._awaits_wrapper:
            super().shard(training)
        else:
            self.to_device()

    def fill(self, training: bool) -> None:
        if self._awaits_wrapper:
            self._broadcast((*self.module.named_parameters(), *self.module.named_buffers()))
        elif not training:  # else DDP has done so
            self._broadcast(self.module.named_parameters())
        elif self._entry is not None:
            self._broadcast(item for item in self.module.named_parameters() if item[1] in self._entry.sparse)
            self._broadcast_odd_buffers()

    def release(self) -> None:
        if self._entry is not None and isinstance(self.wrapper, DistributedDataParallel):
            self.wrapper._remove_autograd_hooks()
        super().release()

    def run(self, method: str, trains: bool, /, *args: Any, **kwargs: Any) -> Any:
        if trains and self._awaits_wrapper and _has_trainable(self.module):
            self.wrapper, self._awaits_wrapper = self.strategy.setup_module(self.module), False
        if not trains or self._entry is None:
            return super().run(method, trains, *args, **kwargs)
        if self._entry.has_other_trainable_parameters():
            if not (self.is_connected or _has_trainable(self.module)):  # frozen while another model has its turn
                return super().run(method, trains, *args, **kwargs)
            # DDP knows only the parameters that were trainable when it was built, and would leave the rest unsynced.
            self.release()
            self.wrapper = self.strategy.setup_module(self.module)
        # Where backward runs inside the step, `join_backward` arms DDP instead.
        wrapper = self._wrapper
        is_armed_later = runs_own_backward(self.module) or (self._entry.anchor is not None and not self.is_connected)
        wrapper.require_backward_grad_sync = self._is_armed = self.syncs and not is_armed_later
        wrapper.require_forward_param_sync |= is_armed_later
        self._synced_steps += self.syncs
        self._start_static_graph()
        self._broadcast_odd_buffers()
        return wrapper(super().run, method, trains, *args, **kwargs)

    def _start_static_graph(self) -> None:
        """DDP takes every pass up to the first sync for a part of that graph, so it is told only now."""
        if self.syncs and self._entry is not None and self._entry.is_static and not self._wrapper.static_graph:
            self._wrapper._set_static_graph()

    def enter(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return super().enter(step, *args, **kwargs) if self._entry is None else step(*args, **kwargs)

    def skip_forward(self) -> None:
        if self._entry is not None:
            self.wrapper.require_backward_grad_sync = self.syncs
            self._start_static_graph()
            self._broadcast_odd_buffers()
            self.wrapper(lambda: None)

    def retry_obstacle(self) -> str | None:
        if self._entry is None:
            return super().retry_obstacle()
        if self.strategy.is_distributed and any(isinstance(each, nn.SyncBatchNorm) for each in self.module.modules()):
            return "its ranks wait for each other in every SyncBatchNorm"
        return "static_graph=True forbids passes that are broken off" if self._entry.is_static else None

    def loss_for_sync(self) -> Tensor | None:
        used = [p for p in self.module.parameters() if p.requires_grad and p.grad is not None]
        if self._entry is None or not used:
            self.skip_forward()
            return None
        self.wrapper.require_backward_grad_sync = True
        zero: Tensor = self.wrapper(zero_loss, used, self.module)
        return zero

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self.strategy.syncs_buffers:
            # The last training step left each rank with batch statistics of its own.
            self._broadcast(self.module.named_buffers())
        yield

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        is_foreign = self._entry is None and isinstance(self.wrapper, DistributedDataParallel)
        with super().no_sync(), self.wrapper.no_sync() if is_foreign else nullcontext():
            yield

    def join_backward(self, loss: Tensor | None, sends_flags: bool = False) -> Tensor | None:
        wrapper = self._wrapper
        if not self.syncs or not isinstance(wrapper, DistributedDataParallel):
            return super().join_backward(loss, sends_flags)
        gathers = [rows for rows, _ in self.strategy.synced_gathers.waiting]
        given, loss, entry = loss, self.join_gathers(loss), self._entry
        if given is None:
            # When DDP looks for unused parameters, one is enough, and the rest keep their gradient of None.
            known = [p for p in self.module.parameters() if p.requires_grad and not (entry and p in entry.sparse)]
            zero = zero_loss(known[: 1 if wrapper.find_unused_parameters else None], self.module)
            loss = zero if loss is None else loss + zero
            if wrapper.static_graph:  # its first pass syncs from a node that DDP puts behind the step's outputs
                (loss,) = _DDPSink.apply(weakref.ref(wrapper), loss)
        assert loss is not None
        if entry is not None and entry.anchor is not None and (self.is_connected or self._is_reached_by(loss)):
            loss = loss + zero_loss([entry.anchor], self.module)
        is_changed = given is None or (loss is not given and wrapper.find_unused_parameters)
        if gathers:
            loss = with_gathers_first(loss, gathers)
        # A user's loop may run several passes after one forward pass, or call submodules past the wrapper.
        is_static = wrapper.static_graph or (entry is not None and entry.is_static)
        if is_static and entry is not None and not (self.is_connected or self._is_armed) and self._is_reached_by(loss):
            raise MisconfigurationException(
                "With static_graph=True, DDP averages only the gradients of one backward pass after a call of the "
                "whole module, and no sparse ones. Use find_unused_parameters=True in its place."
            )
        is_free = not (self.is_connected or is_static) and (not self._is_armed or wrapper.find_unused_parameters)
        if is_free:  # or it would note the order of the gradients twice
            wrapper.reducer._rebuild_buckets()
        if is_free or is_changed or runs_own_backward(self.module):
            wrapper.reducer.prepare_for_backward([loss])
        if self._entry is None or self._entry.step_flags is None:
            if sends_flags:
                self.strategy.step_flags.start_all_reduce()
            return loss
        counts = self.strategy.step_flags.take() if sends_flags else [0] * FLAG_COUNT
        joined: Tensor = _WithCounts.apply(loss, self._entry.step_flags, counts)  # type: ignore[no-untyped-call]
        return joined

    def _is_reached_by(self, loss: Tensor) -> bool:
        trainable = (each for each in self.module.parameters() if each.requires_grad)
        return bool(reached_nodes(loss, {torch.autograd.graph.get_gradient_edge(each).node for each in trainable}))

    def sync_late(self) -> None:
        if self._entry is not None and not self._is_armed:
            used = [each for each in self.module.parameters() if each.grad is not None and each.requires_grad]
            if used:  # a pass that adds nothing averages what is there
                cast(Tensor, self.join_backward(zero_loss(used, self.module))).backward()
        super().sync_late()

    def finish_backward(self) -> None:
        self._is_armed = False
        if self._entry is not None and not (runs_own_backward(self.module) and self._wrapper.find_unused_parameters):
            self._check_all_were_reduced()
            flags = self._entry.step_flags
            if flags is not None and flags.grad is not None:
                world_size = self.strategy.world_size
                self.strategy.step_flags.deliver([round(mean * world_size) for mean in flags.grad.tolist()])
                flags.grad = None
        if self._entry is not None and self._entry.sparse:
            group = self.strategy.subgroup
            host_group = None if group else self.strategy.host_group
            average_sparse(list(self._entry.sparse), group, host_group, self.strategy.root_device)
        super().finish_backward()

    def load_gradients(self, gradients: Mapping[int, Tensor]) -> None:
        if gradients and getattr(self.wrapper, "find_unused_parameters", False) and not runs_own_backward(self.module):
            # DDP averages only what it has seen a gradient for since the last sync.
            parameters = list(self.module.parameters())
            used = [parameters[index] for index in gradients if parameters[index].requires_grad]
            if used:
                zero_loss(used, self.module).backward()
        super().load_gradients(gradients)

    def _check_all_were_reduced(self) -> None:
        self._finished_passes += 1
        try:
            self._wrapper.reducer._check_reducer_finalized()
        except RuntimeError as error:
            # Only its message tells which parameters DDP still waits for.
            listed = re.search(r"indices which did not receive grad for rank \d+:([\d ]+)", str(error))
            if listed and self.strategy.is_distributed:
                unused = self._send_zeros([int(index) for index in listed[1].split()])
            else:
                unused = {p for p in self.module.parameters() if p.requires_grad and p.grad is None}
            if unused or not (listed and self.strategy.is_distributed):
                names = [name for name, parameter in self.module.named_parameters() if parameter in unused]
                raise MisconfigurationException(
                    f"These parameters took no part in the loss, so DDP could not average the gradients: {names[:8]}. "
                    "Freeze them, or use strategy='ddp_find_unused_parameters_true' or "
                    "DDPStrategy(find_unused_parameters=True)."
                ) from error

    def _send_zeros(self, indices: list[int]) -> set[Tensor]:
        """Ranks that used these parameters wait for this one's gradients. Returns those that no rank used."""
        assert self._entry is not None
        known, strategy = self._entry.known, self.strategy
        if frozen := {known[index] for index in indices if not known[index].requires_grad}:
            return frozen  # as while another optimizer has its turn
        group = strategy.subgroup or strategy.host_group
        store, prefix = group.get_group_store(), f"unused/{self._name}/{self._finished_passes}"
        for index in indices:
            store.add(f"{prefix}/{index}", 1)
        zero_loss([known[index] for index in indices], self.module).backward()
        if strategy.root_device.type == "cuda":  # once the gradients are here, all ranks have counted
            torch.cuda.current_stream(strategy.root_device).synchronize()
        return {known[index] for index in indices if store.add(f"{prefix}/{index}", 0) == group.size()}

    def _broadcast_odd_buffers(self) -> None:
        """Those of dtypes that DDP cannot send, whenever it sends the others."""
        names = self._entry.odd_buffers if self._entry else ()
        if names and self.strategy.syncs_buffers and self._wrapper.require_forward_param_sync:
            self._broadcast((name, self.module.get_buffer(name)) for name in names)

    def _broadcast(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        ignored = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
        for name, tensor in named_tensors:
            if self.strategy.is_distributed and name not in ignored and not nn.parameter.is_lazy(tensor):
                broadcast_part(tensor, tensor.device, self.strategy.subgroup)


def _has_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


class DDPEntry(nn.Module):
    """What DDP wraps. Its `forward` calls any function, and its other attributes are the user's module's."""

    stands_for_module = True

    def __init__(self, module: nn.Module, carries_flags: bool, is_static: bool) -> None:
        super().__init__()
        self.module = module
        self.is_static = is_static
        self._watched = list(module.parameters())
        self._trainable = [parameter.requires_grad for parameter in self._watched]
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        named = dict(module.named_parameters(remove_duplicate=False))
        of_user = {named.get(name) for name in ignored}
        self.sparse = dict.fromkeys(p for p in sparse_parameters(module) if p not in of_user)
        odd = [name for name, each in module.named_buffers() if each.dtype not in SENDABLE_DTYPES]
        self.odd_buffers = [name for name in odd if name not in ignored]
        ignored = (*ignored, *odd, *(name for name, parameter in named.items() if parameter in self.sparse))
        self._ddp_params_and_buffers_to_ignore = [f"module.{name}" for name in ignored]
        # Every loss is made to reach it, as DDP waits for a gradient even where only sparse parameters have one.
        trained = [parameter for parameter in self.sparse if parameter.requires_grad]
        self.anchor = nn.Parameter(trained[-1].new_zeros(1)) if trained else None
        dtypes = [p.dtype for p in self._watched if p.requires_grad and p.is_floating_point()]
        # Its gradient carries the step flags, at no cost in collectives when it shares a bucket's dtype.
        self.step_flags = nn.Parameter(torch.zeros(FLAG_COUNT, dtype=dtypes[-1])) if carries_flags and dtypes else None
        self.known: list[Tensor] = [
            parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad and name not in self._ddp_params_and_buffers_to_ignore
        ]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_or_forward(self.module, args, kwargs)

    def has_other_trainable_parameters(self) -> bool:
        return [parameter.requires_grad for parameter in self._watched] != self._trainable

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


class _WithCounts(torch.autograd.Function):
    """The loss unchanged; its backward pass also makes `counts` the gradient of `flags`."""

    @staticmethod
    def forward(context: Any, loss: Tensor, flags: Tensor, counts: list[int]) -> Tensor:
        context.counts = flags.new_tensor(counts)
        return loss.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradients[0], context.counts, None


@torch.enable_grad()
def zero_loss(parameters: list[Any], module: nn.Module) -> Tensor:
    """A loss of zero that gives these parameters of the module a gradient of zero."""
    sparse = set(sparse_parameters(module))
    nothing = [
        F.embedding(p.new_zeros(0, dtype=torch.long), p, sparse=True) if p in sparse else p.reshape(-1)[:0]
        for p in parameters
    ]
    return torch.stack([part.sum().real.float() for part in nothing]).sum() if nothing else torch.zeros(())
