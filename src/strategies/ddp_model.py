"""A module inside torch's `DistributedDataParallel`."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import MisconfigurationException
from .placed import PlacedModel, runs_own_backward
from .step_flags import FLAG_COUNT

_SETTLING_STEPS = 11  # in which DDP regroups its buckets and times itself


class DDPModel(PlacedModel):
    """Training goes through DDP, which averages the gradients. Evaluation needs no collective, and goes around it."""

    _entry: "DDPEntry | None" = None
    """It stays `None` under a wrapper that a subclass of the strategy has made without ours."""
    _synced_steps = 0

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

    def shard(self, training: bool) -> None:
        if training:
            super().shard(training)
        else:
            self.strategy.module_to_device(self.module)

    def fill(self, training: bool) -> None:
        if not training:  # else DDP has done so
            self._broadcast(self.module.named_parameters())

    def release(self) -> None:
        if self._entry is not None and isinstance(self.wrapper, DistributedDataParallel):
            self.wrapper._remove_autograd_hooks()
        super().release()

    def run(self, method: str, trains: bool, *args: Any) -> Any:
        if not trains or self._entry is None:
            return super().run(method, trains, *args)
        if self._entry.has_other_trainable_parameters():
            # DDP knows only the parameters that were trainable when it was built, and would leave the rest unsynced.
            self.release()
            self.wrapper = self.strategy.setup_module(self.module)
        # Where backward runs inside the step, `join_backward` arms DDP instead.
        wrapper, is_armed_later = self._wrapper, runs_own_backward(self.module)
        wrapper.require_backward_grad_sync = self.syncs and not is_armed_later
        wrapper.require_forward_param_sync |= is_armed_later
        self._synced_steps += self.syncs
        return wrapper(super().run, method, trains, *args)

    def enter(self, step: Callable[..., Any], *args: Any) -> Any:
        return super().enter(step, *args) if self._entry is None else step(*args)

    def skip_forward(self) -> None:
        if self._entry is not None:
            self.wrapper.require_backward_grad_sync = True
            self.wrapper(lambda: None)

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
        if loss is None or runs_own_backward(self.module):
            if loss is None:
                # When DDP looks for unused parameters, one is enough, and the rest keep their gradient of None.
                loss = zero_loss(self.module, only_one=wrapper.find_unused_parameters)
            wrapper.reducer.prepare_for_backward([loss])
        if self._entry is None or self._entry.step_flags is None:
            return super().join_backward(loss, sends_flags)
        counts = self.strategy.step_flags.take() if sends_flags else [0] * FLAG_COUNT
        joined: Tensor = _WithCounts.apply(loss, self._entry.step_flags, counts)  # type: ignore[no-untyped-call]
        return joined

    def finish_backward(self) -> None:
        if self._entry is not None and not runs_own_backward(self.module):
            self._check_all_were_reduced()
            flags = self._entry.step_flags
            if flags is not None and flags.grad is not None:
                world_size = self.strategy.world_size
                self.strategy.step_flags.deliver([round(mean * world_size) for mean in flags.grad.tolist()])
                flags.grad = None
        super().finish_backward()

    def load_gradients(self, gradients: Mapping[int, Tensor]) -> None:
        if gradients and getattr(self.wrapper, "find_unused_parameters", False) and not runs_own_backward(self.module):
            # DDP averages only what it has seen a gradient for since the last sync.
            parameters = list(self.module.parameters())
            used = [parameters[index] for index in gradients if parameters[index].requires_grad]
            zero_loss(self.module, among=used).backward()
        super().load_gradients(gradients)

    def _check_all_were_reduced(self) -> None:
        try:
            self._wrapper.reducer._check_reducer_finalized()
        except RuntimeError as error:
            unused = [name for name, p in self.module.named_parameters() if p.requires_grad and p.grad is None]
            raise MisconfigurationException(
                f"These parameters took no part in the loss, so DDP could not average the gradients: {unused[:8]}. "
                "Freeze them, or use strategy='ddp_find_unused_parameters_true' or "
                "DDPStrategy(find_unused_parameters=True)."
            ) from error

    def _broadcast(self, named_tensors: Iterator[tuple[str, Tensor]]) -> None:
        ignored = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
        for name, tensor in named_tensors:
            if self.strategy.is_distributed and name not in ignored and not nn.parameter.is_lazy(tensor):
                received = tensor.data.contiguous()
                dist.broadcast(received, src=0)
                tensor.data.copy_(received)


class DDPEntry(nn.Module):
    """What DDP wraps. Its `forward` calls any function, and its other attributes are the user's module's."""

    def __init__(self, module: nn.Module, carries_flags: bool) -> None:
        super().__init__()
        self.module = module
        self._watched = list(module.parameters())
        self._trainable = [parameter.requires_grad for parameter in self._watched]
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        self._ddp_params_and_buffers_to_ignore = [f"module.{name}" for name in ignored]
        dtypes = [p.dtype for p in self._watched if p.requires_grad and p.is_floating_point()]
        # Its gradient carries the step flags, at no cost in collectives when it shares a bucket's dtype.
        self.step_flags = nn.Parameter(torch.zeros(FLAG_COUNT, dtype=dtypes[-1])) if carries_flags and dtypes else None

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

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


def zero_loss(module: nn.Module, only_one: bool = False, among: list[nn.Parameter] | None = None) -> Tensor:
    """A loss of zero that gives trainable parameters a gradient of zero."""
    sparse = {
        layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
    }
    trainable = among or [parameter for parameter in module.parameters() if parameter.requires_grad]
    nothing = [
        F.embedding(p.new_zeros(0, dtype=torch.long), p, sparse=True) if p in sparse else p.reshape(-1)[:0]
        for p in trainable[: 1 if only_one else None]
    ]
    return torch.stack([part.sum().real.float() for part in nothing]).sum()
