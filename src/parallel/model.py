"""A module as a strategy runs it. This base class is for one whose tensors are whole, on one device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import MisconfigurationException
from ..utils.replacing import replacing
from ..utils.shards import gradient_entries
from ..weights.placing import fill_whole, loading_planned
from ..weights.state_dicts import clean_state_dict, load_clean_state_dict
from .recompute.recomputing import start_recomputing, stop_recomputing

if TYPE_CHECKING:
    from ..strategies.strategy import Strategy


def runs_own_backward(module: object) -> bool:
    """Whether the module's step calls backward and updates the weights before it returns."""
    return not getattr(module, "automatic_optimization", True)


class PlacedModel:
    """One module on its device, with its wrapper or shards. `Strategy.place` makes one; call it as the module.

    Attributes:
        wrapper: What the module is entered through, or else the module.
        replaced_steps: What `run` calls in place of the module's methods, such as their compiled versions.
        syncs: Whether a backward pass shares its gradients with other ranks. It is false inside `no_sync`.
        is_warm: Whether the wrapper is past what it does only in its first steps.
        host_state: What one training step leaves on the host for the next. A replayed CUDA graph sets it.
        moves: Whether `prepare` brings the module to the device, or leaves it where the user has put it.
        synced_passes: How many backward passes of a user's own loop have shared their gradients.
    """

    is_warm = moves = True
    synced_passes = 0
    is_sharded = False
    """Whether a rank holds only a part of the module, so that all ranks have to run it together."""
    hides_shards = False
    """Whether the strategy chose the shards, so that a user's code expects whole tensors in a state dict."""
    pipeline: Any = None
    """This rank's stage, if the module is cut into a pipeline. It then trains only inside `in_pieces`."""
    host_state: Hashable = None
    _is_own_wrapper = False

    def __init__(self, module: Any, strategy: Strategy) -> None:
        self.module = self.wrapper = module
        self.strategy = strategy
        self.replaced_steps: Mapping[str, Callable[..., Any]] = {}
        self.syncs = True
        self._recomputed: list[nn.Module] = []

    @property
    def is_connected(self) -> bool:
        """Whether a Trainer runs the module, rather than a loop of the user's."""
        return self is self.strategy.placed

    # Stages

    def prepare(self, training: bool) -> None:
        """Take the module through the stages. A subclass supplies those that it needs; this order is everyone's."""
        with loading_planned(self.module, self.strategy):
            for stage in (self.convert, self.split, self.recompute, self.shard, self.fill):
                stage(training)

    def convert(self, training: bool) -> None:
        """Give the module its dtype and its kinds of layers."""
        self.module = self.wrapper = self.strategy.precision_plugin.convert_module(self.module)
        if training and self.strategy.sync_batchnorm and self.strategy.is_distributed:
            nn.SyncBatchNorm.convert_sync_batchnorm(self.module)

    def split(self, training: bool) -> None:
        """Divide the work on one batch between ranks."""

    def recompute(self, training: bool) -> None:
        """Make layers run again in the backward pass rather than keep their activations."""
        if training:
            self._recomputed += start_recomputing(self.module, self.strategy.activation_checkpointing_policy)

    def keep_activations(self) -> None:
        """Undo `recompute`."""
        stop_recomputing(self._recomputed)

    def shard(self, training: bool) -> None:
        """Bring the module to the device, and wrap or shard it for ranks that read different data."""
        self.to_device()
        self.wrapper = self.strategy.setup_module(self.module)

    def to_device(self) -> None:
        """Move the whole module. If that fails for want of values on one rank, all raise."""
        fill_whole(self.module, self.strategy)
        empty = None
        try:
            if self.is_connected:
                self.strategy.model_to_device()
            elif self.moves:
                self.strategy.module_to_device(self.module)
        except NotImplementedError:
            tensors = (*self.module.named_parameters(), *self.module.named_buffers())
            if not (empty := next((name for name, tensor in tensors if tensor.is_meta), None)):
                raise
        if empty := next(filter(None, self.strategy.all_gather_object(empty)), None):
            raise MisconfigurationException(
                f"{empty} is on the meta device, but {type(self.strategy).__name__} needs its values on every rank. "
                "Build the module on a real device, or use strategy='fsdp', which fills it layer by layer."
            )

    def fill(self, training: bool) -> None:
        """Give values to the tensors that have none yet, and the same ones to all ranks."""

    def release(self) -> None:
        """Take the wrapper and its hooks off. It must not need the other ranks."""
        self.wrapper = self.module

    # Forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module."""
        return self.run("__call__", torch.is_grad_enabled(), *args, **kwargs)

    def run(self, method: str, trains: bool, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the module, through its wrapper and in the precision's context."""
        strategy, replaced = self.strategy, self.replaced_steps
        step = replaced[method] if method in replaced else getattr(self.module, method)
        if strategy.synced_gathers.waiting and self is strategy.placed:
            strategy.synced_gathers.waiting.clear()  # an earlier step has left them
        with strategy.precision_plugin.forward_context():
            if self.wrapper is self.module and not self._is_own_wrapper:
                output = step(*args, **kwargs)
            elif self is strategy.placed:
                output = strategy.enter_wrapper(partial(step, **kwargs) if kwargs else step, *args)
            else:
                output = self.enter(step, *args, **kwargs)
        return strategy.precision_plugin.convert_output(output)

    def enter(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapper so that it runs `step` where it would run the module's `forward`."""
        if step == self.module.__call__:
            return self.wrapper(*args, **kwargs)
        forward = self.module.forward

        def detour(*inputs: Any, **named: Any) -> Any:
            vars(self.module)["forward"] = forward  # the step itself may call it
            return step(*inputs, **named)

        with replacing(vars(self.module), forward=detour):
            return self.wrapper(*args, **kwargs)

    def in_pieces(self, batch: Any, count: int) -> AbstractContextManager[Any]:
        """The context in which `Strategy.forward_backward` is called for each of a batch's micro-batches."""
        return nullcontext()

    def skip_forward(self) -> None:
        """Stand in for a forward pass where there is no batch, but gradients still have to be synced."""

    def retry_obstacle(self) -> str | None:
        """Why one rank cannot break off a pass under `no_sync` and run it again, or `None` if it can."""
        return None if self.wrapper is self.module else f"it wraps the module in a {type(self.wrapper).__name__}"

    def evaluating(self) -> AbstractContextManager[Any]:
        """The context of a whole validation, test or prediction pass."""
        return nullcontext()

    def blocks_to_compile(self) -> list[nn.Module]:
        """The submodules to compile one by one. With none, each step is compiled whole."""
        return []

    # Gradients

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """The context in which a forward and backward pass keep their gradients in this process."""
        before, self.syncs = self.syncs, False
        try:
            yield
        finally:
            self.syncs = before

    def join_backward(self, loss: Tensor | None, sends_flags: bool = False) -> Tensor | None:
        """What to call backward on, so that this rank takes part in gradient sync even without a loss."""
        if sends_flags:
            self.strategy.step_flags.start_all_reduce()
        return self.join_gathers(loss)

    def loss_for_sync(self) -> Tensor | None:
        """After passes under `no_sync`: a loss of zero whose backward pass syncs their gradients, if one is needed."""
        return None

    def join_gathers(self, loss: Tensor | None) -> Tensor | None:
        """The loss, made to reach each `all_gather(sync_grads=True)` that another rank's loss reaches."""
        gathers = self.strategy.synced_gathers
        if not gathers.waiting:
            return loss
        missed = gathers.missed_by(loss)
        if self is not self.strategy.placed or not runs_own_backward(self.module):  # no other pass will come
            gathers.waiting.clear()
        return loss if missed is None else missed if loss is None else loss + missed

    def finish_backward(self) -> None:
        """After the backward pass that syncs."""
        self.strategy.sync_gradients(self.module)

    def sync_late(self) -> None:
        """Share the gradients of passes that did not go through the strategy, as after a plain `loss.backward()`."""
        if self.strategy.is_distributed:
            self.finish_backward()

    def gradient_norm(self, parameters: Iterable[Tensor], norm_type: float = 2.0) -> Tensor:
        """The joint norm of the parameters' gradients, wherever their parts are."""
        return nn.utils.get_total_norm(gradient_entries(parameters), norm_type)

    def clip_gradients(self, optimizer: Optimizer, clip_val: float, algorithm: str = "norm") -> None:
        """Clip the optimizer's unscaled gradients by `"norm"` or by `"value"`."""
        self.strategy.precision_plugin.clip_gradients(optimizer, clip_val, algorithm)

    # State

    def state_dict(self) -> dict[str, Any]:
        """The whole module's state, with no wrapper prefixes. Every process calls it; rank zero's result counts."""
        return clean_state_dict(self.module)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load what `state_dict` returned under any strategy. Returns the missing and the unexpected keys."""
        return load_clean_state_dict(self.module, state_dict, strict)

    @property
    def gradient_layout(self) -> str:
        """Names how gradients lie on the ranks. `load_gradients` takes only those of the same layout."""
        return "whole"

    def get_gradients(self) -> dict[int, Tensor]:
        """This process's gradients, by the parameter's position in the module."""
        return {index: p.grad for index, p in enumerate(self.module.parameters()) if p.grad is not None}

    def load_gradients(self, gradients: Mapping[int, Tensor]) -> None:
        """Load what `get_gradients` returned in the same rank of the same set-up."""
        for index, parameter in enumerate(self.module.parameters()):
            parameter.grad = gradients[index].to(parameter, copy=True) if index in gradients else None


class Front(nn.Module):
    """A placed model as a module, for callers of `Strategy.setup_module`."""

    stands_for_module = True

    def __init__(self, placed: PlacedModel) -> None:
        super().__init__()
        self.module, self.placed = placed.module, placed

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.placed(*args, **kwargs)


def unwrapped(module: Any) -> Any:
    """The user's module inside the wrappers of torch and of Fulmen."""
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    while isinstance(module, wrappers) or hasattr(type(module), "stands_for_module"):
        module = module.module
    return module


def call_or_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The `forward` of a wrapper through which any method is entered: the first argument may be that method."""
    return args[0](*args[1:], **kwargs) if args and callable(args[0]) else module(*args, **kwargs)
