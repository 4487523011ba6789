"""Which part of each weight a rank holds under tensor and pipeline parallelism."""

from typing import Any

from torch import Tensor, nn

from ..distributed.ranks import Ranks
from ..distributed.topology import CONTEXT, PIPELINE, TENSOR
from ..errors import MisconfigurationException
from ..integrations.dtensor import is_sharded
from ..integrations.fsdp.units import is_unit
from ..utils.elsewhere import Elsewhere
from ..utils.libraries import require_libraries
from ..utils.shards import broadcast_part, gather_whole, held_by
from ..weights.meta_init import direct_tensors
from ..weights.plan import planned_for
from .blocks import cut_into_stages, find_blocks
from .checks.same_batch import SameBatch
from .context.sequence import SequenceSplit
from .fsdp.units import repeated_blocks
from .pipeline.stage import Pipeline
from .plan import ParallelPlan
from .tensor.layers import shard, split_layers
from .tensor.styles import read_plan, split_dimension

Slot = tuple[nn.Module, str]
"""A layer, and the name of one of its own parameters or buffers."""


class ModelSplit:
    """The `WeightCuts` of a split model. It stays with the module for as long as that is split.

    Attributes:
        pipeline: This rank's stage, under pipeline parallelism.
        sequence: This rank's part of the sequence, under context parallelism.
        group: Keeps the ranks that work on one batch alike.
        holders: For a parameter or buffer that not all stages hold, those that do.
        units: The submodules that FSDP is to gather as one.
    """

    def __init__(self, module: nn.Module, plan: ParallelPlan, ranks: Ranks) -> None:
        split = plan.model_parallel
        assert split is not None
        require_libraries(module, "Splitting a model")
        self._module = module
        self._topology = ranks.topology
        self._device = ranks.device
        self._mesh = ranks.weight_mesh
        self._blocks = find_blocks(module, split.blocks) if split.needs_blocks else {}
        self._styles = read_plan(module, split.styles, split.size(TENSOR)) if split.size(TENSOR) > 1 else {}
        self._hooks: list[Any] = []
        self.group = SameBatch(ranks.group_along((PIPELINE, CONTEXT, TENSOR), "gloo", "peers"), ranks.device)

        self.sequence: SequenceSplit | None = None
        if split.size(CONTEXT) > 1:
            self.sequence = SequenceSplit(self._blocks, ranks.group_along((CONTEXT,)), split.size(PIPELINE) > 1)

        self.pipeline: Pipeline | None = None
        self.holders: dict[Slot, tuple[int, ...]] = {}
        self._absent: set[nn.Module] = set()
        if split.size(PIPELINE) > 1:
            stages = cut_into_stages(module, self._blocks, split.size(PIPELINE), split.pipeline_cuts)
            self.pipeline = Pipeline(module, stages, ranks)
            for block in self._blocks:
                if not self.pipeline.runs(block):
                    self._absent.update(block.modules())
            for layer in module.modules():
                for _, name, tensor in direct_tensors(layer):
                    if len(stages.holders[tensor]) < split.size(PIPELINE):
                        self.holders[layer, name] = stages.holders[tensor]

        self.units = set() if plan.fsdp is None else self._choose_units()
        _check_is_whole(module)
        self._note_ties()

    def _choose_units(self) -> set[nn.Module]:
        units = (repeated_blocks(self._module) | set(self._blocks)) - self._absent
        if len(self._blocks) > 1:  # a block is gathered as one
            units -= {inner for block in self._blocks for inner in block.modules() if inner is not block}
        return units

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
        return [block for block in self._blocks if block not in self._absent]

    def split_layers(self) -> None:
        """Give the layers that this rank runs the `forward` for their rows or columns."""
        boundaries = self.units | set(self._blocks)
        group = self._mesh.get_group(TENSOR)
        split_layers(self._module, self._styles, boundaries, group, lambda layer: layer not in self._absent)

    # What `ShardedWeights` calls

    def cut_layer(self, path: str, layer: nn.Module) -> None:
        """Leave the layer with this rank's parts of rank zero's values, on the device."""
        for holder, name, tensor in direct_tensors(layer):
            original = self._tensor_at.pop((layer, name))
            self._places_left[original] -= 1
            if self._places_left[original]:
                continue
            del self._places_left[original]
            tensor.data = tensor.data.to(self._device).contiguous()
            if name not in planned_for(layer):
                broadcast_part(tensor, self._device)
            part = self._part_of(tensor, layer, name, f"{path}.{name}".lstrip("."))
            if part is not tensor and holder is layer._parameters:
                part = nn.Parameter(part, tensor.requires_grad)
                tensor.data = tensor.new_empty(0, device="cpu")  # or the whole model would pile up on the device
            for entries, key in self._places.pop(original):
                entries[key] = part

    def _part_of(self, tensor: Tensor, layer: nn.Module, name: str, path: str) -> Tensor:
        holders = self.holders.get((layer, name))
        if holders is not None and self._topology.index(PIPELINE) not in holders:
            return Elsewhere(tensor.shape, tensor.dtype, tensor.device, path)
        dimension = split_dimension(self._styles.get(layer), name)
        if dimension is not None:
            return shard(tensor, dimension, self._mesh[TENSOR])
        return tensor if holders is None else tensor.detach()

    def absent_parameters(self) -> list[Slot]:
        """Those of other stages."""
        stage = self._topology.index(PIPELINE)
        absent = [slot for slot, holders in self.holders.items() if stage not in holders]
        return [(layer, name) for layer, name in absent if name in layer._parameters]

    def attach(self) -> None:
        """After sharding, so that these hooks are outside of FSDP's."""
        self.mark_holders()
        for layer in dict.fromkeys(layer for layer, _ in self.holders):
            self._hooks.append(layer._register_state_dict_hook(self._mark_state))
        if self.pipeline is not None:
            self._hooks += self.pipeline.attach()
        if self.sequence is not None:
            self._hooks += self.sequence.attach()

    def mark_holders(self) -> None:
        """Note on each tensor that only some stages hold where it can be had. Moving a shard drops the note."""
        for slot in self.holders:
            held_by(self._source(slot), getattr(*slot))

    def _source(self, slot: Slot) -> int:
        return self._topology.first_rank(PIPELINE, self.holders[slot][0])

    def _mark_state(self, layer: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for _, name, _ in direct_tensors(layer):
            if (layer, name) in self.holders and prefix + name in state:
                held_by(self._source((layer, name)), state[prefix + name])

    def detach(self) -> None:
        """Before the parameters are gathered: do so for the buffers, and take the hooks off."""
        self.mark_holders()
        buffers = [(layer, name) for layer, name in self.holders if name in layer._buffers]
        gathered: dict[Tensor, Tensor] = {}
        for layer, name in buffers:
            part = getattr(layer, name)
            if part not in gathered:
                gathered[part] = gather_whole(part).to("cpu", copy=True)
        for layer, name in buffers:
            layer._buffers[name] = gathered[getattr(layer, name)]
        for hook in self._hooks:
            hook.remove()


def _check_is_whole(module: nn.Module) -> None:
    if any(map(is_sharded, module.parameters())) or any(map(is_unit, module.modules())):
        raise MisconfigurationException(
            "The module is sharded already, so it cannot be split into stages or along the sequence. Remove "
            "fully_shard and parallelize_module from configure_model: the strategy applies both."
        )
