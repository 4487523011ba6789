"""The gradients of a model that the strategy has split: those that FSDP does not reduce are summed here."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from ..distributed.topology import CONTEXT, DATA, PIPELINE, TENSOR
from ..integrations.dtensor import local_part
from ..utils.placeholder import is_on_this_rank
from ..utils.random_state import mix
from ..utils.shards import broadcast_part, count_parts, lay_out_gradients
from .experts.split import ExpertSplit
from .sharded_sync import ShardedSync
from .sparse import sparse_parameters
from .summing import add_up
from .transform import GradientSync, Placement

Stages = tuple[int, ...] | None
"""The stages of a pipeline that hold a parameter, or `None` for all."""


class SplitSync(ShardedSync):
    """Averages over ranks that hold copies of the weights, and sums over the stages that share a parameter."""

    def __init__(self, model: Placement) -> None:
        super().__init__(model)
        self._holders: dict[Tensor, tuple[int, ...]] = {}
        self._groups_of_stages: dict[Stages, Any] = {}
        self._sparse: set[Tensor] = set()
        self._copies: Any = None
        self._experts: ExpertSplit | None = None
        self._of_experts: set[Tensor] = set()
        self._on_one_rank: set[Tensor] = set()
        self._is_summed = False
        self._layout = "split"

    def apply(self, training: bool) -> None:
        model = self.model
        ranks = self.model.ranks
        split = self.model.split_of_model
        assert split is not None
        stage_group = ranks.group_along((DATA, CONTEXT, TENSOR), "gloo", "flags")
        self._copies = ranks.weight_mesh.get_group(DATA)
        self._sparse = set(sparse_parameters(model.module))
        self._holders = {getattr(*slot): stages for slot, stages in split.holders.items()}
        if model.pipeline is not None:
            shared: set[Stages] = {None, *(stages for stages in self._holders.values() if len(stages) > 1)}
            for stages in sorted(shared, key=str):  # all ranks make the groups in one order
                self._groups_of_stages[stages] = ranks.group_along((PIPELINE,), among=stages)
        sizes = ranks.all_gather_object(mix([local_part(each).numel() for each in model.module.parameters()]))
        self._layout = f"split {model.plan.layout} {mix(sizes)}"
        data_group = None if model.plan.fsdp is None else self._copies
        self._experts = split.experts
        self._of_experts = {each for layer in split.experts.outside_fsdp for each in layer.parameters(recurse=False)}
        self._on_one_rank = {each for layer in split.experts.owners for each in layer.parameters(recurse=False)}
        self._watch(data_group, model.wrapper, None if model.pipeline is None else stage_group, self._of_experts)
        dispatch = split.experts.dispatch
        if dispatch is not None and self._lockstep is not None:
            dispatch.note_output = self._lockstep.note_output
            dispatch.is_muted = self._lockstep.is_muted
            if self._order is not None:
                dispatch.before_exchange = self._order.before_exchange
            self._hooks.callback(dispatch.release)

    def undo(self) -> None:
        super().undo()
        # These hold shards, whose memory is to be given back.
        self._holders = {}
        self._sparse = set()
        self._of_experts = set()
        self._on_one_rank = set()
        self._experts = None

    def _sync_buffers(self) -> None:
        assert self._experts is not None
        for layer in self.model.module.modules():
            group = self._experts.copies if layer in self._experts.owners else self._copies
            if group.size() > 1:
                for buffer in filter(is_on_this_rank, layer.buffers(recurse=False)):
                    broadcast_part(buffer, self.model.ranks.device, group)

    def in_micro_batches(self, batch: Any, count: int) -> AbstractContextManager[Any]:
        pipeline = self.model.pipeline
        ranks = self.model.ranks
        if pipeline is None:
            return nullcontext()
        assert self.model.split_of_model is not None
        self.model.split_of_model.group.begin("in_micro_batches", True, batch)
        if self._is_summed:  # every stage has the sum so far, which must count only once
            for parameter, stages in self._shared_parameters():
                first_stage = 0 if stages is None else stages[0]
                if ranks.topology.index(PIPELINE) != first_stage:
                    parameter.grad = None
        self._is_summed = False
        return pipeline.batch(count, ranks)

    @contextmanager
    def without_reducing(self) -> Iterator[None]:
        """The context of a backward pass that gives no parameter a gradient, so that FSDP sends no zeros for them."""
        for unit in self.model.units:
            unit.set_requires_gradient_sync(False, recurse=False)
        try:
            yield
        finally:
            for unit in self.model.units:
                unit.set_requires_gradient_sync(True, recurse=False)
            self.model.reshard()

    def join_backward(self, loss: Tensor | None, sends_flags: bool = False) -> Tensor | None:
        split = self.model.split_of_model
        pipeline = self.model.pipeline
        if loss is not None and split is not None and split.sequence is not None and pipeline is None:
            split.sequence.check_loss(loss)
        due = None if pipeline is None else pipeline.due
        if self._lockstep is None or pipeline is None or due is None or due.loss is None or loss is not None:
            return super().join_backward(loss, sends_flags)
        # The last stage had no loss, but the ranks that this one is sharded with wait for its gradients.
        GradientSync.join_backward(self, None, sends_flags)
        return self._lockstep.join(due.loss, pipeline.is_last, lambda: None, is_muted=True)

    def finish_backward(self) -> None:
        super().finish_backward()
        model = self.model
        ranks = self.model.ranks
        if self._lockstep is None:
            lay_out_gradients(model.module.parameters())
        averages = self._lockstep is None and self._copies.size() > 1
        assert self._experts is not None
        expert_copies = self._experts.copies
        averages_experts = expert_copies is not None and expert_copies.size() > 1
        if self._is_summed or not (averages or averages_experts or model.pipeline):
            return
        # A parameter that no rank has used keeps its gradient of `None`.
        parameters = list(model.module.parameters())
        counts = ranks.sum_on_host(*(each.grad is not None for each in parameters))
        used = {each: None for each, count in zip(parameters, counts, strict=True) if count and is_on_this_rank(each)}
        if averages:
            add_up(list(used), self._sparse, self._copies, ranks.device, averages=True)
        if averages_experts:
            of_experts = [each for each in used if each in self._of_experts]
            add_up(of_experts, self._sparse, expert_copies, ranks.device, averages=True)
        shared = self._shared_parameters()
        for stages, group in self._groups_of_stages.items():
            alike = [parameter for parameter, of_parameter in shared if of_parameter == stages and parameter in used]
            if alike:
                add_up(alike, self._sparse, group, ranks.device, averages=False)
        self._is_summed = model.pipeline is not None

    def _shared_parameters(self) -> list[tuple[Tensor, Stages]]:
        """Those that this stage holds together with others."""
        own = [(each, self._holders.get(each)) for each in self.model.module.parameters() if is_on_this_rank(each)]
        return [(parameter, stages) for parameter, stages in own if stages in self._groups_of_stages]

    def count_copies(self, parameter: Tensor) -> float:
        ranks = self.model.ranks
        stages = ranks.topology.size(PIPELINE)
        holders = len(self._holders.get(parameter, range(stages)))
        copies = ranks.size // stages * holders // count_parts(parameter)
        if parameter in self._on_one_rank:
            assert self.model.plan.model_parallel is not None
            copies //= self.model.plan.model_parallel.expert_size
        return float(copies)

    @property
    def layout(self) -> str:
        return self._layout

    def before_loading(self, gradients: Mapping[int, Tensor]) -> None:
        self._is_summed = False
