"""The transform for the flags `fused_loss` and `skip_padding`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from ..distributed.topology import CONTEXT, PIPELINE, TENSOR
from ..utils.libraries import require_libraries
from ..utils.messages import rank_zero_info
from .fused_loss.heads import FusedHeads, find_heads
from .fused_loss.recipe import Groups
from .host_reads import HostReads
from .padded_positions import PaddedPositions
from .padding.blocks import run_block
from .padding.skipper import PaddingSkipper
from .padding.stacks import find_stacks
from .transform import Call, Placement, Transform


class LanguageModel(Transform):
    """It comes before all that wraps a block's `forward`, so that only its own code sees packed tokens."""

    stage = "convert"

    def __init__(self, model: Placement) -> None:
        super().__init__(model)
        self._heads: dict[nn.Module, str] = {}
        self._groups = Groups()
        self._skipper: PaddingSkipper | None = None
        self._wrapped: dict[nn.Module, Any] = {}
        self._pipelined_batch = -1
        self._is_running = False

    def apply(self, training: bool) -> None:
        plan = self.model.plan
        require_libraries(self.model.module, "fused_loss or skip_padding")
        if plan.replica_devices is not None and len(plan.replica_devices) > 1:
            rank_zero_info("Under 'dp', the replicas compute all logits and all positions. 'ddp' does not.")
            return
        if plan.language_model.fused_loss:
            self._find_heads()
        if plan.language_model.skip_padding:
            self._wrap_blocks()

    def _group_along(self, *dimensions: str, purpose: str | None = None) -> ProcessGroup | None:
        """With a purpose, it is a group of its own over gloo."""
        ranks = self.model.ranks
        if self.model.plan.model_parallel is None or all(ranks.topology.size(each) == 1 for each in dimensions):
            return None
        if purpose is None:
            return ranks.group_along(dimensions)  # type: ignore[no-any-return]
        return ranks.group_along(dimensions, "gloo", purpose)  # type: ignore[no-any-return]

    def _find_heads(self) -> None:
        model = self.model
        self._heads = find_heads(model.module)
        if not model.is_left_sharded:  # another library may have given a layer something more to do
            self._heads = {head: name for head, name in self._heads.items() if "forward" not in vars(head)}
        if not self._heads:
            rank_zero_info(
                f"fused_loss changes nothing in {type(model.module).__name__}: it has no nn.Linear with an output for "
                "each word of an embedding."
            )
        if model.split_of_model is not None:
            host = self._group_along(CONTEXT, TENSOR, purpose="logits")
            self._groups = Groups(self._group_along(TENSOR), self._group_along(CONTEXT), host)

    def _wrap_blocks(self) -> None:
        model = self.model
        stacks = find_stacks(model.module)
        obstacle = self._obstacle_to_skipping() if stacks else "it has no Hugging Face model that takes a padding mask"
        if obstacle is not None:
            rank_zero_info(f"skip_padding changes nothing in {type(model.module).__name__}: {obstacle}.")
            return
        if not model.is_left_sharded:
            for block in (block for stack in stacks for block in stack.blocks):
                if model.sharded is None:  # else the wrapper lasts as long as the sharding does
                    self._wrapped[block] = vars(block).get("forward")
                vars(block)["forward"] = partial(run_block, block, block.forward)
        shared: frozenset[nn.Module] = frozenset()
        if model.split_of_model is not None:
            shared = model.split_of_model.experts.exchanging_modules
        group = self._group_along(PIPELINE, TENSOR, purpose="padding")
        self._skipper = PaddingSkipper(model.module, stacks, model.padding_findings, group, shared)

    def _obstacle_to_skipping(self) -> str | None:
        model = self.model
        split = model.plan.model_parallel
        if model.plan.language_model.fixed_shapes:
            return "cuda_graph needs the same shapes in every step"
        if split is not None and split.size(CONTEXT) > 1:
            return "under context parallelism, all ranks wait for the part of the sequence with the least padding"
        if model.is_left_sharded and model.sharded is not None and not model.sharded.plan.language_model.skip_padding:
            return "it is still sharded from a run without that flag"
        return None

    @cached_property
    def _fused(self) -> FusedHeads:
        """Made at the first call, when the module has been sharded."""
        pipeline = self.model.pipeline
        elsewhere: set[nn.Module] = set()
        if pipeline is not None:
            for layer in self.model.module.modules():
                if not pipeline.runs(layer):
                    elsewhere.update(layer.modules())
        return FusedHeads(self.model.module, self._heads, elsewhere, self._groups, self._padded)

    def _padded(self) -> PaddedPositions | None:
        return None if self._skipper is None else self._skipper.padded

    def around_call(self, call: Call) -> AbstractContextManager[Any]:
        if call.method != "predict_step" and not self._is_running:  # predictions are all kept anyway
            skips = self._begin_step(call.method)
            call.function = partial(self._run, call.function, call.given, skips)
        return nullcontext()

    def _begin_step(self, method: str) -> bool:
        """Whether padding may be skipped in this call."""
        if self._skipper is None:
            return False
        pipeline = self.model.pipeline
        if pipeline is not None:
            if not pipeline.is_under_way or pipeline.takes_turns:  # all stages then get all values
                return False
            if self._pipelined_batch == self.model.ranks.pipeline.batches:  # the stages meet only as a batch begins
                return True
            self._pipelined_batch = self.model.ranks.pipeline.batches
        self._skipper.begin_step(method)
        return True

    def _run(self, function: Callable[..., Any], batch: object, skips: bool, /, *args: Any, **kwargs: Any) -> Any:
        host_reads = HostReads(batch, may_wait=not self.model.plan.language_model.fixed_shapes)
        with ExitStack() as stack:
            self._is_running = True
            stack.callback(setattr, self, "_is_running", False)
            if skips and self._skipper is not None:
                stack.enter_context(self._skipper.skipping(host_reads))
            if self._heads:
                stack.enter_context(self._fused.fusing(host_reads))
            return function(*args, **kwargs)

    def release(self) -> None:
        for block, forward in self._wrapped.items():
            vars(block).pop("forward", None)
            if forward is not None:
                vars(block)["forward"] = forward
        self._wrapped = {}
