"""A module as a strategy runs it: its transforms, its forward pass, its gradients and its state."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..distributed.stalls.watchdog import Watchdog
from ..integrations.dtensor import local_part
from ..integrations.fsdp.units import is_unit
from ..integrations.replacing import replacing
from ..utils.shards import as_part_of, gradient_entries, lay_out_gradients, scale_to_norm
from ..weights.placing import loading_planned
from ..weights.state_dicts import clean_state_dict, load_clean_state_dict
from . import sharded_state
from .by_hand import is_split_by_hand
from .sharded_sync import ShardedSync
from .transform import Call, GradientSync, Placement, Placer, Stage, Transform
from .transforms import transforms_for


class ParallelModel(Placement):
    """One module on its device, with its wrapper or shards. `Strategy.place` makes one; call it as the module.

    Attributes:
        replaced_steps: What `run` calls in place of the module's methods, such as their compiled versions.
        own_backward: The module's `backward` hook, where a strategy's `backward` has to call it.
        for_saving: Turns a shard into what this rank saves of it.
        clipped_norm: The gradients' norm before they were last clipped by it.
    """

    def __init__(self, module: Any, strategy: Placer) -> None:
        super().__init__(module, strategy)
        self.replaced_steps: Mapping[str, Callable[..., Any]] = {}
        self.own_backward: Callable[..., Any] | None = None
        self.for_saving: Callable[[Tensor], Tensor] = lambda tensor: tensor
        self.clipped_norm: Tensor | None = None
        self._transforms: list[Transform] = []
        self._around_calls: list[Transform] = []

    @cached_property
    def sync(self) -> GradientSync:
        """How its gradients are shared. `prepare` sets it."""
        if self.plan.is_sharded:
            return ShardedSync(self)
        return GradientSync(self)

    @property
    def hides_shards(self) -> bool:
        """Whether the strategy chose the shards, so that a user's code expects full tensors in a state dict."""
        split = self.plan.model_parallel
        return self.plan.is_sharded and (split is None or not is_split_by_hand(self.module, split))

    # Stages

    def prepare(self, training: bool) -> None:
        """Apply the plan's transforms, stage by stage. A subclass may supply stages of its own."""
        self._transforms = [kind(self) for kind in transforms_for(self)]
        for transform in self._transforms:
            if isinstance(transform, GradientSync):
                self.sync = transform
        with loading_planned(self.module, self.placing_ranks):
            for stage in (self.convert, self.split, self.recompute, self.shard, self.fill):
                stage(training)
        self._around_calls = [each for each in self._transforms if type(each).around_call is not Transform.around_call]

    def convert(self, training: bool) -> None:
        """Give the module its dtype and its kinds of layers."""
        self._apply("convert", training)

    def split(self, training: bool) -> None:
        """Divide the work on one batch between ranks."""
        self._apply("split", training)

    def recompute(self, training: bool) -> None:
        """Make layers run again in the backward pass rather than keep their activations."""
        self._apply("recompute", training)

    def shard(self, training: bool) -> None:
        """Bring the module to the device, and wrap or shard it for ranks that read different data."""
        self._apply("shard", training)

    def fill(self, training: bool) -> None:
        """Give values to the tensors that have none yet, and the same ones to all ranks."""
        self._apply("fill", training)

    def _apply(self, stage: Stage, training: bool) -> None:
        for transform in self._transforms:
            if transform.stage == stage:
                transform.apply(training)

    def undo(self) -> None:
        """At the end of a run that has not failed, give back the module as it came. Every rank has to call this."""
        for transform in reversed(self._transforms):
            transform.undo()

    def release(self) -> None:
        """Take the wrapper and the hooks off. It does not need the other ranks."""
        for transform in reversed(self._transforms):
            transform.release()
        self.wrapper = self.module
        self.clipped_norm = None

    # Forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module."""
        return self.run("__call__", torch.is_grad_enabled(), *args, **kwargs)

    def run(self, method: str, trains: bool, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the module, through its transforms and in the precision's context."""
        if not torch.compiler.is_compiling():
            Watchdog.calls += 1
        precision = self.strategy.precision_plugin
        if method in self.replaced_steps:
            function = self.replaced_steps[method]
        else:
            function = getattr(self.module, method)
        waiting_gathers = self.strategy.ranks.synced_gathers.waiting
        if waiting_gathers and self.is_connected:
            waiting_gathers.clear()  # an earlier step has left them
        if not self._around_calls and self.wrapper is self.module:
            with precision.forward_context():
                output = function(*args, **kwargs)
            return precision.convert_output(output)

        call = Call(method, trains, function, args, kwargs, given=(args, kwargs))
        with ExitStack() as stack:
            for transform in self._around_calls:
                stack.enter_context(transform.around_call(call))
            if not call.enters_wrapper and (self.wrapper is not self.module or is_unit(self.module)):
                self._detour(call, stack)
            with precision.forward_context():
                output = call.function(*call.args, **call.kwargs)
            call.output = precision.convert_output(output)
        return call.output

    def _detour(self, call: Call, stack: ExitStack) -> None:
        """A user's wrapper calls only the module's `forward`, so for this call that has to be the step."""
        if call.function != self.module.__call__:
            step = call.function
            forward = self.module.forward
            if self.is_connected and call.kwargs:
                step = partial(step, **call.kwargs)
                call.kwargs = {}

            def run_step(*args: Any, **kwargs: Any) -> Any:
                vars(self.module)["forward"] = forward  # the step itself may call it
                return step(*args, **kwargs)

            stack.enter_context(replacing(vars(self.module), forward=run_step))
        call.function = self.wrapper

    def blocks_to_compile(self) -> list[nn.Module]:
        """The submodules to compile one by one. With none, each step is compiled whole."""
        if self.split_of_model is not None and self.split_of_model.own_blocks:
            return self.split_of_model.own_blocks
        if self.plan.is_sharded:
            return _blocks_without_inner_units(self.module)
        return []

    # Gradients

    def no_sync(self) -> AbstractContextManager[Any]:
        """The context of passes whose gradients need no sync yet. FSDP reduces them all the same."""
        return self.sync.no_sync()

    def gradient_norm(self, parameters: Iterable[Tensor], norm_type: float = 2.0) -> Tensor:
        """The joint norm of the parameters' gradients, wherever their parts are."""
        if self.plan.is_sharded:
            return sharded_state.gradient_norm(parameters, norm_type, self.sync.count_copies, self.ranks.device)
        return nn.utils.get_total_norm(gradient_entries(parameters), norm_type)

    def clip_gradients(self, optimizer: Optimizer, clip_val: float, algorithm: str = "norm") -> None:
        """Clip the optimizer's unscaled gradients by `"norm"` or by `"value"`."""
        precision = self.strategy.precision_plugin
        if not self.plan.is_sharded:
            self._keep_norm(precision.clip_gradients(optimizer, clip_val, algorithm))
            return
        parameters = list(precision.main_params(optimizer))
        if algorithm == "value":
            for part in gradient_entries(parameters):
                part.clamp_(-clip_val, clip_val)
        else:
            norm = self.gradient_norm(parameters)
            scale_to_norm(parameters, clip_val, norm)
            self._keep_norm(norm)

    def _keep_norm(self, norm: object) -> None:
        """In one tensor for all steps, so that a replayed CUDA graph writes it too. A user's plugin may give none."""
        if not isinstance(norm, Tensor):
            return
        if self.clipped_norm is None or self.clipped_norm.device != norm.device:
            self.clipped_norm = norm.detach().clone()
        else:
            self.clipped_norm.copy_(norm)

    def get_gradients(self) -> dict[int, Tensor]:
        """This rank's gradients, by the parameter's position in the module."""
        gradients = {}
        lay_out_gradients(self.module.parameters())
        for index, parameter in enumerate(self.module.parameters()):
            if parameter.grad is not None:
                # A shard is copied, as it is a view of all that was reduced with it.
                gradients[index] = local_part(parameter.grad).clone() if self.plan.is_sharded else parameter.grad
        return gradients

    def load_gradients(self, gradients: Mapping[int, Tensor]) -> None:
        """Load what `get_gradients` returned on the same rank of the same set-up."""
        self.sync.before_loading(gradients)
        for index, parameter in enumerate(self.module.parameters()):
            if index in gradients:
                parameter.grad = as_part_of(parameter, gradients[index].to(local_part(parameter), copy=True))
            else:
                parameter.grad = None

    # State

    def state_dict(self) -> dict[str, Any]:
        """The whole module's state, with no wrapper prefixes. Every rank calls it; rank zero's result counts."""
        if not self.plan.is_sharded:
            return clean_state_dict(self.module)
        self.sync.check_ranks_agree()
        self.reshard()
        return sharded_state.state_dict(self.module, self.for_saving)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load what `state_dict` returned under any strategy. Returns the missing and the unexpected keys."""
        if self.plan.is_sharded:
            self.reshard()
            state_dict = sharded_state.local_shards(state_dict, self.module)
        return load_clean_state_dict(self.module, state_dict, strict)


class Front(nn.Module):
    """A placed model as a module, for callers of `Strategy.setup_module`."""

    stands_for_module = True

    def __init__(self, placed: ParallelModel) -> None:
        super().__init__()
        self.module = placed.module
        self.placed = placed

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.placed(*args, **kwargs)


def _blocks_without_inner_units(module: nn.Module) -> list[nn.Module]:
    """The outermost submodules with parameters that have no unit inside, whose gathering would break the graph."""
    blocks = []
    for child in module.children():
        has_units = any(is_unit(inner) for inner in child.modules() if inner is not child)
        if has_units or isinstance(child, nn.ModuleList | nn.ModuleDict):
            blocks += _blocks_without_inner_units(child)
        elif any(True for _ in child.parameters()):
            blocks.append(child)
    return blocks
