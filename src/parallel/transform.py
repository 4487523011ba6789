"""What a transform is, and what it works on."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

from torch import Tensor, nn

from ..distributed.ranks import Ranks
from ..errors import MisconfigurationException
from ..integrations.fsdp.units import reshard_unit
from ..plugins.precision import Precision
from ..weights.placing import fill_whole
from .fsdp.sharded_weights import ShardedWeights
from .model_split import ModelSplit
from .padding.findings import Findings
from .pipeline.stage import Pipeline
from .plan import ParallelPlan
from .wrappers import runs_own_backward

Stage = Literal["convert", "split", "recompute", "shard", "fill"]


class Placer(Protocol):
    """All that a model knows of its strategy: the plan, and the methods that users may override."""

    ranks: Ranks
    precision_plugin: Precision

    @property
    def plan(self) -> ParallelPlan: ...
    def module_to_device(self, module: nn.Module) -> None: ...
    def model_to_device(self) -> None: ...
    def setup_module(self, module: nn.Module) -> nn.Module: ...
    def sync_gradients(self, module: nn.Module) -> None: ...


class Placement:
    """A module, and how far the transforms have come with it.

    Attributes:
        wrapper: What the module is entered through, or else the module.
        is_connected: Whether a Trainer runs the module, rather than a loop of the user's.
        moves: Whether it is brought to the device, or stays where the user has put it.
        syncs: Whether a backward pass shares its gradients with other ranks. It is false inside `no_sync`.
        sharded: The weights, while Fulmen has sharded or split them.
        split_of_model: How they are split, under tensor, pipeline or context parallelism.
        is_left_sharded: Whether an earlier run has left the module so. It is then taken as it is.
        units: The submodules that FSDP gathers as one.
        padding_findings: What `skip_padding` has learnt of the module and its steps.
    """

    moves = True

    def __init__(self, module: Any, strategy: Placer) -> None:
        self.module = module
        self.wrapper = module
        self.strategy = strategy
        self.is_connected = False
        self.syncs = True
        self.sharded: ShardedWeights | None = None
        self.split_of_model: ModelSplit | None = None
        self.is_left_sharded = False
        self.units: tuple[Any, ...] = ()
        self.padding_findings = Findings()

    @cached_property
    def plan(self) -> ParallelPlan:
        """How the module is to lie on its ranks."""
        return self.strategy.plan

    @property
    def ranks(self) -> Ranks:
        """This process among the others."""
        return self.strategy.ranks

    @property
    def placing_ranks(self) -> Ranks:
        """Those that place this module together."""
        subgroup = self.plan.subgroup
        if subgroup is None:
            return self.ranks
        return self.ranks.gathering_within(subgroup)

    @property
    def pipeline(self) -> Pipeline | None:
        """This rank's stage, if the module is cut into a pipeline."""
        if self.split_of_model is None:
            return None
        return self.split_of_model.pipeline

    def to_device(self) -> None:
        """Move the whole module. If that fails for want of values on one rank, all raise."""
        fill_whole(self.module, self.placing_ranks)
        error = None
        try:
            if self.is_connected:
                self.strategy.model_to_device()
            elif self.moves:
                self.strategy.module_to_device(self.module)
        except NotImplementedError:
            tensors = (*self.module.named_parameters(), *self.module.named_buffers())
            empty = next((name for name, tensor in tensors if tensor.is_meta), None)
            if empty is None:
                raise
            error = MisconfigurationException(
                f"{empty} is on the meta device, but {type(self.strategy).__name__} needs its values on every rank. "
                "Build the module on a real device, or use strategy='fsdp', which fills it layer by layer."
            )
        self.placing_ranks.raise_together(error)

    def reshard(self) -> None:
        """Free the gathered parameters, so that `parameters()` gives the sharded ones."""
        for unit in self.units:
            reshard_unit(unit)


@dataclass(slots=True)
class Call:
    """One call of a method of the module. Transforms may wrap its function and change its arguments.

    Attributes:
        trains: Whether a backward pass may follow.
        given: The arguments as the caller has passed them.
        enters_wrapper: Whether the function goes through the module's wrapper, or needs none.
    """

    method: str
    trains: bool
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    given: Any
    enters_wrapper: bool = False
    output: Any = None


class Transform:
    """One concern of a placed module. It knows no other transform.

    Attributes:
        stage: When it is applied.
    """

    stage: Stage

    def __init__(self, model: Placement) -> None:
        self.model = model

    def apply(self, training: bool) -> None:
        """Change the module. All ranks do so together."""

    def around_call(self, call: Call) -> AbstractContextManager[Any]:
        """The context of a call. Earlier transforms have theirs outside it, but wrap `call.function` further in."""
        return nullcontext()

    def release(self) -> None:
        """Take wrappers and hooks off. It must not need the other ranks, which may have failed."""

    def undo(self) -> None:
        """At the end of a run that has not failed, before `release`. All ranks do so together."""


class GradientSync:
    """How the ranks share a model's gradients. Each model has one; this one leaves it to the strategy.

    Attributes:
        is_warm: Whether it is past what it does only in its first steps.
        host_state: What one training step leaves on the host for the next. A replayed CUDA graph sets it.
        synced_passes: How many backward passes of a user's own loop have shared their gradients.
    """

    is_warm = True
    host_state: Hashable = None
    synced_passes = 0

    def __init__(self, model: Placement) -> None:
        self.model = model

    def skip_forward(self) -> None:
        """Stand in for a forward pass where there is no batch, but gradients still have to be synced."""

    def retry_obstacle(self) -> str | None:
        """Why one rank cannot break off a pass under `no_sync` and run it again, or `None` if it can."""
        if self.model.wrapper is self.model.module:
            return None
        return f"it wraps the module in a {type(self.model.wrapper).__name__}"

    def evaluating(self) -> AbstractContextManager[Any]:
        """The context of a whole validation, test or prediction pass."""
        return nullcontext()

    def in_micro_batches(self, batch: Any, count: int) -> AbstractContextManager[Any]:
        """The context of the passes of a batch's micro-batches."""
        return nullcontext()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """The context of passes whose gradients need no sync yet. FSDP reduces them all the same."""
        before = self.model.syncs
        self.model.syncs = False
        try:
            yield
        finally:
            self.model.syncs = before

    def join_backward(self, loss: Tensor | None, sends_flags: bool = False) -> Tensor | None:
        """What to call backward on, so that this rank takes part in gradient sync even without a loss."""
        if sends_flags:
            self.model.ranks.step_flags.start_all_reduce()
        return self.join_gathers(loss)

    def join_gathers(self, loss: Tensor | None) -> Tensor | None:
        """The loss, made to reach each `all_gather(sync_grads=True)` that another rank's loss reaches."""
        gathers = self.model.ranks.synced_gathers
        if not gathers.waiting:
            return loss
        missed = gathers.missed_by(loss)
        if not (self.model.is_connected and runs_own_backward(self.model.module)):  # no other pass will come
            gathers.waiting.clear()
        if missed is None:
            return loss
        return missed if loss is None else loss + missed

    def loss_for_sync(self) -> Tensor | None:
        """After passes under `no_sync`: a loss of zero whose backward pass syncs their gradients, if one is needed."""
        return None

    def finish_backward(self) -> None:
        """After the backward pass that syncs."""
        self.model.strategy.sync_gradients(self.model.module)

    def forget_gradients(self) -> None:
        """The window's gradients so far have been cleared, between a forward pass and its backward pass."""

    def sync_late(self) -> None:
        """Share the gradients of passes that did not go through the strategy, as after a plain `loss.backward()`."""
        if self.model.ranks.is_distributed:
            self.finish_backward()

    def check_ranks_agree(self) -> None:
        """Before the weights are saved."""

    def count_copies(self, parameter: Tensor) -> float:
        """How many ranks hold each of a parameter's numbers."""
        return float(self.model.ranks.size)

    @property
    def layout(self) -> str:
        """Names how gradients lie on the ranks. Saved ones can be loaded as they are only in the same layout."""
        return "whole"

    def before_loading(self, gradients: Mapping[int, Tensor]) -> None:
        """Before the gradients of an unfinished accumulation window are put back."""
