"""How a module is to lie on its ranks. A strategy turns its arguments into one of these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from ..distributed.topology import CONTEXT, DATA, PIPELINE, TENSOR
from .dtypes import Dtypes


@dataclass(frozen=True)
class DDPPlan:
    """Every rank holds the whole module.

    Attributes:
        subgroup: The ranks that train together, if the user has chosen only some.
        syncs_buffers: Whether all ranks evaluate with rank zero's buffers, such as batch statistics.
        shards_optimizer: Whether each rank keeps the optimizer's state of only some parameters (ZeRO stage 1).
        offloads_optimizer: Whether it steps those on the host, and keeps their state there.
    """

    subgroup: ProcessGroup | None = None
    syncs_buffers: bool = True
    shards_optimizer: bool = False
    offloads_optimizer: bool = False


@dataclass(frozen=True)
class FSDPPlan:
    """The weights are sharded over the ranks that would otherwise hold copies.

    Attributes:
        units: Chooses the submodules that are gathered as one. By default they are the repeated blocks.
        ignored: The submodules and parameters that stay whole.
        synchronises: Whether all ranks start from rank zero's values.
        initialise: Fills the tensors of a layer that was built on the meta device.
    """

    units: Any = None
    reshards_after_forward: bool = True
    offloads: bool = False
    pins_memory: bool = False
    ignored: tuple[Any, ...] = ()
    prefetches: bool = False
    synchronises: bool = True
    initialise: Callable[[nn.Module], Any] | None = None


@dataclass(frozen=True)
class SubmodulePlan:
    """A submodule, such as a frozen teacher, whose blocks are cut over the stages of the pipeline as well.

    Attributes:
        blocks: The full name of its list of blocks, by default its largest.
        pipeline_cuts: The full name of its first block on each stage after the first.
    """

    blocks: str | None = None
    pipeline_cuts: Sequence[str] | None = None


@dataclass(frozen=True)
class ModelParallelPlan:
    """Several ranks work on each batch together.

    Attributes:
        sizes: The length of each dimension, outermost first.
        styles: How tensor parallelism splits layers, by patterns of their names.
        blocks: The names of the lists of blocks, in the order in which they run. By default they are found.
        pipeline_cuts: The name of the first block of each stage after the first.
        expert_size: How many of the data-parallel ranks hold one copy of the experts together.
        experts: Patterns of the names of the experts. By default they are found.
        parallelize_fn: Splits and shards the module by hand.
        asks_for_own_split: The arguments that have no effect on a module that the user has split.
    """

    sizes: Mapping[str, int]
    styles: Mapping[str, str] | None = None
    blocks: Sequence[str] | None = None
    pipeline_cuts: Sequence[str] | None = None
    expert_size: int = 1
    experts: Sequence[str] | None = None
    parallelize_fn: Callable[[nn.Module, Any], nn.Module] | None = None
    asks_for_own_split: tuple[str, ...] = ()

    def size(self, dimension: str) -> int:
        return self.sizes.get(dimension, 1)

    @property
    def needs_blocks(self) -> bool:
        return self.size(PIPELINE) > 1 or self.size(CONTEXT) > 1

    @property
    def splits_anything(self) -> bool:
        return self.needs_blocks or self.size(TENSOR) > 1 or self.expert_size > 1

    @property
    def has_weight_copies(self) -> bool:
        """Whether several ranks need the same part of the weights."""
        return self.size(DATA) * self.size(CONTEXT) > 1


@dataclass(frozen=True)
class LanguageModelPlan:
    """The work that a language model is spared.

    Attributes:
        fused_loss: Whether its output layer runs together with the loss, in chunks.
        skip_padding: Whether its blocks run on the real tokens alone.
        fixed_shapes: Whether no shape may depend on a value, as in a CUDA graph.
    """

    fused_loss: bool = False
    skip_padding: bool = False
    fixed_shapes: bool = False


@dataclass(frozen=True)
class ParallelPlan:
    """Without any of its parts, the module is whole on one device.

    Attributes:
        recompute: Chooses the submodules that run again in the backward pass.
        sync_batchnorm: Whether batch statistics are shared between the ranks.
        replica_devices: Under `dp`, those over which one process splits each batch.
        dtypes: Those of sharded weights and their gradients.
        submodules: By their names, the submodules that have plans of their own. In all else they follow this one.
        saves_shards: Whether a checkpoint is a folder with a shard from each rank.
    """

    recompute: Any = None
    sync_batchnorm: bool = False
    replica_devices: tuple[torch.device, ...] | None = None
    ddp: DDPPlan | None = None
    fsdp: FSDPPlan | None = None
    model_parallel: ModelParallelPlan | None = None
    dtypes: Dtypes = field(default_factory=Dtypes)
    submodules: Mapping[str, SubmodulePlan] = field(default_factory=dict)
    saves_shards: bool = False
    language_model: LanguageModelPlan = field(default_factory=LanguageModelPlan)

    @property
    def is_sharded(self) -> bool:
        """Whether a rank holds only a part of the module, so that all ranks have to run it together."""
        return self.fsdp is not None or self.model_parallel is not None

    @property
    def subgroup(self) -> ProcessGroup | None:
        if self.ddp is None:
            return None
        return self.ddp.subgroup

    @property
    def offloads_optimizer(self) -> bool:
        return self.ddp is not None and self.ddp.offloads_optimizer

    @property
    def syncs_buffers(self) -> bool:
        return self.ddp is None or self.ddp.syncs_buffers

    @property
    def allows_inference_mode(self) -> bool:
        """Gathered parameters are refilled in place, and the threads of replicas would not inherit the mode."""
        return not self.is_sharded and self.replica_devices is None

    @property
    def allows_compiling(self) -> bool:
        """Replicas are new modules in each step."""
        return self.replica_devices is None

    @property
    def layout(self) -> str:
        """Names how the weights are split. Checkpoints hold it."""
        if self.model_parallel is None:
            return "fsdp"
        weights = "copied" if self.fsdp is None else "sharded"
        words = [str(self.model_parallel.sizes), weights, *sorted(self.submodules)]
        if self.model_parallel.expert_size > 1:
            words.append(f"experts over {self.model_parallel.expert_size}")
        return " ".join(words)
