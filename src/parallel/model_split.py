"""Which part of each weight a rank holds under tensor, pipeline and expert parallelism."""

import itertools
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..distributed.ranks import Ranks
from ..distributed.topology import CONTEXT, EXPERT, PIPELINE, TENSOR
from ..errors import MisconfigurationException
from ..integrations.dtensor import is_sharded
from ..integrations.fsdp.units import is_unit
from ..integrations.modules import after_state_dict, buffer_dict, parameter_dict
from ..utils.libraries import require_libraries
from ..utils.messages import rank_zero_info
from ..utils.placeholder import Placeholder
from ..utils.shards import broadcast_part, gather_whole, held_by
from ..weights.meta_init import direct_tensors
from ..weights.plan import planned_for
from .blocks import Blocks, find_blocks_within, find_lists, frozen_lists, largest_and_counterpart
from .checks.same_batch import SameBatch
from .collectives import shard
from .context.sequence import SequenceSplits
from .experts.split import ExpertSplit
from .fsdp.units import repeated_blocks
from .pipeline.cuts import Stages, cut_into_stages
from .pipeline.stage import Pipeline
from .plan import ParallelPlan
from .tensor.layers import split_layers
from .tensor.plans import read_plan, styles_of_layers
from .tensor.styles import Plan, split_dimension

Slot = tuple[nn.Module, str]
"""A layer, and the name of one of its own parameters or buffers."""


class ModelSplit:
    """The `WeightCuts` of a split model. It stays with the module for as long as that is split.

    Attributes:
        pipeline: This rank's stage, under pipeline parallelism.
        sequence: This rank's part of the sequence, under context parallelism.
        experts: Those that are divided between ranks.
        group: Keeps the ranks that work on one batch alike.
        holders: For a parameter or buffer that not all stages hold, those that do.
        units: The submodules that FSDP is to gather as one.
    """

    def __init__(self, module: nn.Module, plan: ParallelPlan, ranks: Ranks) -> None:
        split = plan.model_parallel
        assert split is not None
        require_libraries(module, "Splitting a model")
        _check_is_whole(module)
        self._module = module
        self._topology = ranks.topology
        self._device = ranks.device
        self._mesh = ranks.weight_mesh
        self._hooks: list[RemovableHandle] = []

        lists: list[Blocks] = []
        of_submodules: dict[str, Blocks] = {}
        if split.needs_blocks:
            # Those of the submodules come first, so that a wrong name is reported as such.
            for name, own_plan in plan.submodules.items():
                of_submodules[name] = find_blocks_within(module, name, own_plan.blocks)
            lists = find_lists(module, split.blocks, excluded=plan.submodules)
            _check_are_apart([*lists, *of_submodules.values()])
        self._blocks = [block for blocks in (*lists, *of_submodules.values()) for block in blocks]

        self.experts = ExpertSplit(module, plan, ranks)
        self._expert_topology = ranks.topology.of_experts(split.expert_size)
        self.group = SameBatch(ranks.group_along((PIPELINE, CONTEXT, TENSOR), "gloo", "model parallel"), ranks.device)

        stage_count = split.size(PIPELINE)
        self.sequence: SequenceSplits | None = None
        if split.size(CONTEXT) > 1:
            sequences = lists if split.blocks is not None else largest_and_counterpart(lists)
            self.sequence = SequenceSplits(sequences, ranks.group_along((CONTEXT,)), stage_count > 1)

        self.pipeline: Pipeline | None = None
        self.holders: dict[Slot, tuple[int, ...]] = {}
        self._of_other_stages: set[nn.Module] = set()
        if stage_count > 1:
            own = cut_into_stages(module, lists, stage_count, split.pipeline_cuts)
            others = []
            for name, blocks in of_submodules.items():
                others += cut_into_stages(module, [blocks], stage_count, plan.submodules[name].pipeline_cuts)
            self._make_pipeline(Stages(module, own, others), ranks)

        self.units: set[nn.Module] = set()
        if plan.fsdp is not None:
            self.units = self._choose_units()
        self._plan: Plan = {}
        if split.size(TENSOR) > 1:
            packed = self.experts.packed_modules
            self._plan = read_plan(module, split.styles, split.size(TENSOR), self._boundaries(), packed)
            _check_splits_something(module, self._plan, self.experts)
        self._styles = styles_of_layers(module, self._plan)
        self._sources = self._first_holders()
        self._note_ties()

    def _make_pipeline(self, stages: Stages, ranks: Ranks) -> None:
        self.pipeline = Pipeline(self._module, stages, ranks)
        for block in self._blocks:
            if not self.pipeline.runs(block):
                self._of_other_stages.update(block.modules())
        for layer in self._module.modules():
            for _, name, tensor in direct_tensors(layer):
                if len(stages.holders[tensor]) < stages.count:
                    self.holders[layer, name] = stages.holders[tensor]
        for name in frozen_lists(self._module, cut=self._blocks):
            rank_zero_info(
                f"Every stage of the pipeline holds all of {name}, which is frozen. If the step runs it once, name its "
                "model in ModelParallelStrategy's submodule_plans, and each stage holds only its share."
            )

    def _choose_units(self) -> set[nn.Module]:
        units = (repeated_blocks(self._module) | set(self._blocks)) - self._of_other_stages - self.experts.outside_fsdp
        if len(self._blocks) > 1:  # a block is gathered as one
            units -= {inner for block in self._blocks for inner in block.modules() if inner is not block}
        return units

    def _first_holders(self) -> dict[Slot, int]:
        """For each tensor that not all ranks hold a part of: the first rank that does."""
        sources = {}
        for layer in self._module.modules():
            for _, name, _ in direct_tensors(layer):
                if (layer, name) in self.holders or layer in self.experts.owners:
                    stage = self.holders.get((layer, name), (0,))[0]
                    offset = self._expert_topology.first_rank(EXPERT, self.experts.owners.get(layer, 0))
                    sources[layer, name] = self._topology.first_rank(PIPELINE, stage) + offset
        return sources

    def _note_ties(self) -> None:
        """A tensor that several layers share is cut once, after all of them have had it."""
        self._tensor_at: dict[Slot, Tensor] = {}
        self._places: dict[Tensor, list[tuple[dict[str, Any], str]]] = {}
        for layer in self._module.modules():
            for holder, name, tensor in direct_tensors(layer):
                self._tensor_at[layer, name] = tensor
                self._places.setdefault(tensor, []).append((holder, name))
        self._places_left = {tensor: len(places) for tensor, places in self._places.items()}

    @property
    def own_blocks(self) -> list[nn.Module]:
        """Those that this rank runs, under pipeline or context parallelism."""
        return [block for block in self._blocks if block not in self._of_other_stages]

    def _boundaries(self) -> set[nn.Module]:
        """The modules that get and return full tensors under tensor parallelism. They are the same on all stages."""
        inside_blocks = {inner for block in self._blocks for inner in block.modules()}
        return (repeated_blocks(self._module) - inside_blocks) | set(self._blocks)

    def _is_on_this_stage(self, layer: nn.Module) -> bool:
        return layer not in self._of_other_stages

    def split_layers(self) -> None:
        """Give the layers that this rank runs the `forward` for their rows or columns."""
        group = self._mesh.get_group(TENSOR)
        split_layers(self._module, self._plan, self._boundaries(), group, self._is_on_this_stage)

    def split_experts(self) -> None:
        """Give the experts that this rank runs the `forward` for its share of them."""
        self.experts.wrap(self._is_on_this_stage)

    def split_sequence(self) -> None:
        """Give the model's blocks on this rank the `forward` for a part of the sequence. A submodule's see it whole."""
        assert self.sequence is not None
        self.sequence.wrap(self._is_on_this_stage)

    # What `ShardedWeights` calls

    def cut_layer(self, path: str, layer: nn.Module) -> None:
        """Leave the layer with this rank's parts of rank zero's values, on the device."""
        for holder, name, tensor in direct_tensors(layer):
            original = self._tensor_at.pop((layer, name))
            self._places_left[original] -= 1
            if self._places_left[original]:  # a layer that shares it is still to come
                continue
            del self._places_left[original]
            tensor.data = tensor.data.to(self._device).contiguous()
            if name not in planned_for(layer):  # else each rank reads its own part from the weights' files
                broadcast_part(tensor, self._device)
            part = self._part_of(tensor, layer, name, f"{path}.{name}".lstrip("."))
            if part is not tensor and holder is parameter_dict(layer):
                part = nn.Parameter(part, tensor.requires_grad)
                tensor.data = tensor.new_empty(0, device="cpu")  # or the whole model would pile up on the device
            for entries, key in self._places.pop(original):
                entries[key] = part

    def _part_of(self, tensor: Tensor, layer: nn.Module, name: str, path: str) -> Tensor:
        if self._is_on_other_rank((layer, name)):
            return Placeholder(tensor.shape, tensor.dtype, tensor.device, path)
        own_experts = self.experts.part_of(tensor, layer, name)
        if own_experts is not None:
            return own_experts
        dimension = split_dimension(layer, self._styles.get(layer), name)
        if dimension is not None:
            return shard(tensor, dimension, self._mesh[TENSOR])
        if (layer, name) in self._sources:
            return tensor.detach()  # a new object, to take the note of which ranks hold it
        return tensor

    def _is_on_other_rank(self, slot: Slot) -> bool:
        is_on_other_stage = slot in self.holders and self._topology.index(PIPELINE) not in self.holders[slot]
        return is_on_other_stage or self.experts.is_on_other_rank(slot[0])

    def parameters_outside_fsdp(self) -> list[Slot]:
        """Those of other stages, and under expert parallelism those of the experts."""
        slots = [(layer, name) for layer in self._module.modules() for name, _ in layer.named_parameters(recurse=False)]
        return [slot for slot in slots if self._is_on_other_rank(slot) or slot[0] in self.experts.outside_fsdp]

    def attach(self) -> None:
        """After sharding, so that these hooks are outside of FSDP's."""
        self.mark_holders()
        for layer in dict.fromkeys(layer for layer, _ in self._sources):
            self._hooks.append(after_state_dict(layer, self._mark_state))
        if self.pipeline is not None:
            self._hooks += self.pipeline.attach()
        if self.sequence is not None:
            self._hooks += self.sequence.attach()

    def mark_holders(self) -> None:
        """Note on each tensor that only some ranks hold where it can be had. Moving a shard drops the note."""
        for slot, source in self._sources.items():
            held_by(source, getattr(*slot))

    def _mark_state(self, layer: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for _, name, _ in direct_tensors(layer):
            if (layer, name) in self._sources and prefix + name in state:
                held_by(self._sources[layer, name], state[prefix + name])

    def detach(self) -> None:
        """Before the parameters are gathered: do so for the buffers, and take the hooks off."""
        self.mark_holders()
        buffers = [(layer, name) for layer, name in self._sources if name in buffer_dict(layer)]
        gathered: dict[Tensor, Tensor] = {}
        for layer, name in buffers:
            part = getattr(layer, name)
            if part not in gathered:
                gathered[part] = gather_whole(part).to("cpu", copy=True)
        for layer, name in buffers:
            buffer_dict(layer)[name] = gathered[getattr(layer, name)]
        for hook in self._hooks:
            hook.remove()


def _check_are_apart(lists: list[Blocks]) -> None:
    """A block can have only one turn in a step, so it cannot also be a part of another list."""
    for blocks, others in itertools.permutations(lists, 2):
        for other, other_name in others.items():
            for layer in other.modules():
                if layer in blocks:
                    raise MisconfigurationException(
                        f"{blocks[layer]} is also a part of {other_name}, but a submodule with a plan of its own needs "
                        "blocks of its own. Give it a copy of them, or leave it out of submodule_plans."
                    )


def _check_splits_something(module: nn.Module, plan: Plan, experts: ExpertSplit) -> None:
    if not plan and not experts.packed_modules:
        raise MisconfigurationException(
            f"No parameter is sharded, as {type(module).__name__} has no layers that tensor parallelism splits: linear "
            "ones, convolutions or embeddings. Use strategy='fsdp', or call parallelize_module in configure_model, "
            "with self.device_mesh['tensor_parallel']."
        )


def _check_is_whole(module: nn.Module) -> None:
    if any(map(is_sharded, module.parameters())) or any(map(is_unit, module.modules())):
        raise MisconfigurationException(
            "The module is sharded already, so it cannot be split into stages or along the sequence. Remove "
            "fully_shard and parallelize_module from configure_model: the strategy applies both."
        )
