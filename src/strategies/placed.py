"""A module as a strategy runs it. This base class is for one whose tensors are whole, on one device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import MisconfigurationException
from ..utils.replacing import replacing
from ..utils.shards import gradient_entries
from .sharded.recomputing import start_recomputing, stop_recomputing
from .state_dicts import clean_state_dict, load_clean_state_dict
from .weights.placing import fill_whole, loading_planned

if TYPE_CHECKING:
    from .strategy import Strategy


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
    """

    is_warm = True
    host_state: Hashable = None
    _is_own_wrapper = False

    def __init__(self, module: Any, strategy: Strategy) -> None:
        self.module = self.wrapper = module
        self.strategy = strategy
        self.replaced_steps: Mapping[str, Callable[..., Any]] = {}
        self.syncs = True
        self._recomputed: list[nn.Module] = []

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
            if self is self.strategy.placed:
                self.strategy.model_to_device()
            else:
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

    def __call__(self, *args: Any) -> Any:
        """Call the module."""
        return self.run("__call__", torch.is_grad_enabled(), *args)

    def run(self, method: str, trains: bool, *args: Any) -> Any:
        """Call a method of the module, through its wrapper and in the precision's context."""
        strategy, step = self.strategy, self.replaced_steps.get(method) or getattr(self.module, method)
        if strategy.synced_gathers.waiting and self is strategy.placed:
            strategy.synced_gathers.waiting.clear()  # an earlier step has left them
        with strategy.precision_plugin.forward_context():
            if self.wrapper is self.module and not self._is_own_wrapper:
                output = step(*args)
            else:
                output = (strategy.enter_wrapper if self is strategy.placed else self.enter)(step, *args)
        return strategy.precision_plugin.convert_output(output)

    def enter(self, step: Callable[..., Any], *args: Any) -> Any:
        """Call the wrapper so that it runs `step` where it would run the module's `forward`."""
        if step == self.module.__call__:
            return self.wrapper(*args)
        forward = self.module.forward

        def detour(*inputs: Any) -> Any:
            vars(self.module)["forward"] = forward  # the step itself may call it
            return step(*inputs)

        with replacing(vars(self.module), forward=detour):
            return self.wrapper(*args)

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

    def gradient_norm(self, parameters: Iterable[Tensor]) -> Tensor:
        """The joint 2-norm of the parameters' gradients, wherever their parts are."""
        return nn.utils.get_total_norm(gradient_entries(parameters))

    def clip_gradients(self, optimizer: Optimizer, clip_val: float, algorithm: str = "norm") -> None:
        """Clip the optimizer's unscaled gradients by `"norm"` or by `"value"`."""
        self.strategy.precision_plugin.clip_gradients(optimizer, clip_val, algorithm)

    # State

    def state_dict(self) -> dict[str, Any]:
        """The whole module's state, with no wrapper prefixes. Every process calls it; rank zero's result counts."""
        return clean_state_dict(self.module)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Load what `state_dict` returned under any strategy."""
        load_clean_state_dict(self.module, state_dict, strict)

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
