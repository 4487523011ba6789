"""Cutting a module's weights for tensor and pipeline parallelism, under FSDP or not, and making it whole again."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from ..distributed.topology import CONTEXT, DATA, PIPELINE, TENSOR, Topology
from ..errors import MisconfigurationException
from ..utils.elsewhere import Elsewhere
from ..utils.libraries import require_libraries
from ..utils.shards import broadcast_part, gather_whole, held_by, is_sharded
from ..weights.meta_init import direct_tensors
from ..weights.plan import planned_for
from .blocks import cut_into_stages, find_blocks
from .context.sequence import SequenceSplit
from .fsdp.lockstep import is_unit, own_modules
from .fsdp.options import ShardingOptions
from .fsdp.sharded_weights import ShardedModel
from .fsdp.units import repeated_blocks
from .pipeline.stage import Pipeline
from .tensor.layers import shard, split_layers
from .tensor.styles import read_plan, split_dimension


class SplitModule(ShardedModel):
    """A module while it is split. Its layers get their values, are cut and are sharded one after the other.

    Attributes:
        layout: The sizes of the dimensions, and whether FSDP shards.
        holders: For the name of a parameter or buffer that not all stages hold, those that do.
    """

    pipeline: Pipeline | None = None
    sequence: SequenceSplit | None = None

    def __init__(self, module: nn.Module, strategy: Any) -> None:
        require_libraries(module, "Splitting a model")
        self._topology: Topology = (topology := strategy.topology)
        self.layout = strategy.layout
        self._mesh, self.is_fully_sharded = strategy.weight_mesh, strategy.is_fully_sharded
        needs_blocks = topology.size(PIPELINE) > 1 or topology.size(CONTEXT) > 1
        self._blocks = blocks = find_blocks(module, strategy.blocks) if needs_blocks else {}
        self._plan = (
            read_plan(module, strategy.tensor_parallel_plan, size) if (size := topology.size(TENSOR)) > 1 else {}
        )
        if topology.size(CONTEXT) > 1:
            self.sequence = SequenceSplit(blocks, strategy.group_along((CONTEXT,)), topology.size(PIPELINE) > 1)
        self.holders: dict[tuple[nn.Module, str], tuple[int, ...]] = {}
        self._absent: set[nn.Module] = set()
        if (count := topology.size(PIPELINE)) > 1:
            stages = cut_into_stages(module, blocks, count, strategy.pipeline_cuts)
            self.pipeline = Pipeline(module, stages, strategy)
            self._absent = {each for block in blocks if not self.pipeline.runs(block) for each in block.modules()}
            for owner in module.modules():
                held = {(owner, name): stages.holders[tensor] for _, name, tensor in direct_tensors(owner)}
                self.holders |= {slot: holders for slot, holders in held.items() if len(holders) < count}
        self._units = (repeated_blocks(module) | set(blocks)) - self._absent if self.is_fully_sharded else set()
        self._units -= {inner for block in blocks if len(blocks) > 1 for inner in block.modules() if inner is not block}
        options = ShardingOptions(
            mesh=self._mesh[DATA],
            device=strategy.root_device,
            policy=lambda each: each in self._units,
            checkpointing_policy=strategy.activation_checkpointing_policy,
            reshards_after_forward=strategy.sharding_strategy == "FULL_SHARD",
            offloads=False,
            pins_memory=False,
            dtypes=strategy.dtypes,
            ignored=(),
            prefetches=False,
            synchronises=True,
            initialise=None,
        )
        super().__init__(module, options, strategy)
        self.root = self.root if self.is_fully_sharded else module
        self._slots: dict[Tensor, list[Any]] = {}
        for holder, name, tensor in (slot for each in module.modules() for slot in direct_tensors(each)):
            self._slots.setdefault(tensor, []).append((holder, name))
        self._slots_left = {tensor: len(slots) for tensor, slots in self._slots.items()}
        self._ties = {(each, name): tensor for each in module.modules() for _, name, tensor in direct_tensors(each)}
        self._materialise = partial(self._prepare_layer, self._materialise)
        self._hooks: list[Any] = []

    def wrap_layers(self) -> None:
        """Give the layers that this rank runs the `forward` for their parts."""
        if self._plan:
            boundaries = self._units | set(self._blocks)
            group = self._mesh.get_group(TENSOR)
            split_layers(self.module, self._plan, boundaries, group, lambda layer: layer not in self._absent)
        for block in self.own_blocks if self.sequence else ():
            self.sequence.wrap(block)  # type: ignore[union-attr]

    @property
    def own_blocks(self) -> list[nn.Module]:
        """Those that this rank runs, under pipeline or context parallelism."""
        return [block for block in self._blocks if block not in self._absent]

    def shard(self) -> None:
        super().shard()
        self.mark_holders()
        for owner in dict.fromkeys(owner for owner, _ in self.holders):
            self._hooks.append(owner._register_state_dict_hook(self._mark_state))
        for part in (self.pipeline, self.sequence):
            self._hooks += part.attach() if part else []

    def _prepare_layer(self, materialise: Any, path: str, layer: nn.Module) -> None:
        materialise(path, layer)
        for holder, name, tensor in direct_tensors(layer):
            self._slots_left[tie := self._ties.pop((layer, name))] -= 1
            if self._slots_left[tie]:
                continue  # a tied tensor is cut once all its owners have had it
            del self._slots_left[tie]
            tensor.data = tensor.data.to(self.options.device).contiguous()
            if name not in planned_for(layer):
                broadcast_part(tensor, self.options.device)
            part = self._part_of(tensor, layer, name, f"{path}.{name}".lstrip("."))
            if part is not tensor and holder is layer._parameters:
                part = nn.Parameter(part, tensor.requires_grad)
                tensor.data = tensor.new_empty(0, device="cpu")  # or the whole model would pile up on the device
            for entries, key in self._slots.pop(tie):
                entries[key] = part

    def _part_of(self, tensor: Tensor, layer: nn.Module, name: str, path: str) -> Tensor:
        holders = self.holders.get((layer, name))
        if holders is not None and self._topology.index(PIPELINE) not in holders:
            return Elsewhere(tensor.shape, tensor.dtype, tensor.device, path)
        if (dimension := split_dimension(self._plan.get(layer), name)) is not None:
            return shard(tensor, dimension, self._mesh[TENSOR])
        return tensor if holders is None else tensor.detach()

    def _ignored_slots(self) -> list[tuple[nn.Module, str]]:
        stage = self._topology.index(PIPELINE)
        absent = [slot for slot, holders in self.holders.items() if stage not in holders]
        return super()._ignored_slots() + [(owner, name) for owner, name in absent if name in owner._parameters]

    def _bring_in(self, unit: nn.Module) -> list[Tensor]:
        return [parameter for owner in own_modules(unit) for parameter in owner.parameters(recurse=False)]

    def _source(self, slot: tuple[nn.Module, str]) -> int:
        return self._topology.first_rank(PIPELINE, self.holders[slot][0])

    def mark_holders(self) -> None:
        """Note on each tensor that only some stages hold where it can be had. Moving a shard drops the note."""
        for slot in self.holders:
            held_by(self._source(slot), getattr(*slot))

    def _mark_state(self, owner: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for _, name, _ in direct_tensors(owner):
            if (owner, name) in self.holders and prefix + name in state:
                held_by(self._source((owner, name)), state[prefix + name])

    def make_whole(self) -> None:
        self.mark_holders()
        wholes: dict[Tensor, Tensor] = {}
        buffers = [(owner, name) for owner, name in self.holders if name in owner._buffers]
        for owner, name in buffers:
            if (part := getattr(owner, name)) not in wholes:
                wholes[part] = gather_whole(part).to("cpu", copy=True)
        for owner, name in buffers:
            owner._buffers[name] = wholes[getattr(owner, name)]
        for hook in self._hooks:
            hook.remove()
        super().make_whole()

    @staticmethod
    def _check(module: nn.Module) -> None:
        ShardedModel._check(module)
        if any(map(is_sharded, module.parameters())) or any(map(is_unit, module.modules())):
            raise MisconfigurationException(
                "The module is sharded already, so it cannot be split into stages or along the sequence. Remove "
                "fully_shard and parallelize_module from configure_model: the strategy applies both."
            )
