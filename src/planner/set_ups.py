"""The set-ups that could run a model, in the order in which they are preferred."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..strategies import FSDPStrategy, ModelParallelStrategy, Strategy
from .profile import Profile

_SIMPLEST_FIRST = ("auto", "ddp", "ddp_sharded", "fsdp")
_LARGEST_SIZE = 64


@dataclass(frozen=True)
class Layout:
    """How a model lies on the devices.

    Attributes:
        base: What the ranks that read different data do with the weights, as a strategy's name.
        is_hybrid: Whether they are sharded only within a node.
    """

    devices: int
    per_node: int
    base: str
    is_hybrid: bool = False
    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    experts: int = 1

    @property
    def group(self) -> int:
        """The ranks that work on one batch."""
        return self.tensor * self.context * self.pipeline

    @property
    def data(self) -> int:
        return self.devices // self.group

    @property
    def shards(self) -> int:
        """Into how many FSDP cuts a rank's part of the weights."""
        if self.base != "fsdp":
            return 1
        return self.per_node if self.is_hybrid else self.data * self.context

    @property
    def sizes(self) -> dict[str, int]:
        """The arguments of `ModelParallelStrategy` that are not 1."""
        sizes = {"tensor": self.tensor, "context": self.context, "pipeline": self.pipeline, "expert": self.experts}
        return {f"{name}_parallel_size": size for name, size in sizes.items() if size > 1}

    @property
    def complexity(self) -> tuple[int, int, bool]:
        """A pipeline asks the most of a step."""
        return _SIMPLEST_FIRST.index(self.base), len(self.sizes), self.pipeline > 1

    @property
    def family(self) -> tuple[Any, ...]:
        """Layouts of one family differ only in their sizes."""
        return self.base, self.is_hybrid, *self.sizes

    def strategy(self) -> str | Strategy:
        """A name, or a new object."""
        name = self._name()
        if name is not None:
            return name
        if self.is_hybrid:
            return FSDPStrategy(sharding_strategy="HYBRID_SHARD")
        return ModelParallelStrategy(**self._arguments())

    def __str__(self) -> str:
        """As it is written in Python."""
        name = self._name()
        if name is not None:
            return f'"{name}"'
        if self.is_hybrid:
            return 'FSDPStrategy(sharding_strategy="HYBRID_SHARD")'
        return f"ModelParallelStrategy({', '.join(f'{name}={size}' for name, size in self._arguments().items())})"

    def _name(self) -> str | None:
        if not self.sizes:
            return None if self.is_hybrid else self.base
        if list(self.sizes.values()) == [self.devices]:
            return next(iter(self.sizes)).removesuffix("_size")
        return None

    def _arguments(self) -> dict[str, Any]:
        return {"data_parallel_size": self.data // self.experts, "tensor_parallel_size": 1, **self.sizes}


@dataclass(frozen=True)
class SetUp:
    """A layout, and what is done to need less memory under it.

    Attributes:
        micro_batch: Its samples, or `None` for the whole batch.
    """

    layout: Layout
    recomputes: bool
    micro_batch: int | None
    fuses: bool

    def micro_batches(self, profile: Profile) -> int:
        if self.micro_batch is None:
            return 1
        return math.ceil(profile.samples / self.micro_batch)


def layouts(profile: Profile, devices: int, per_node: int) -> Iterator[Layout]:
    """Tensor parallelism stays within a node."""
    if devices == 1:
        yield Layout(1, 1, "auto")
        return
    for base in _SIMPLEST_FIRST[1:]:
        yield Layout(devices, per_node, base)
    if devices > per_node > 1:
        yield Layout(devices, per_node, "fsdp", is_hybrid=True)
    # The global batch is kept by accumulating, which only automatic optimization does.
    if not profile.blocks or not profile.is_automatic:
        return

    sizes = [size for size in range(1, _LARGEST_SIZE + 1) if devices % size == 0]
    for tensor, context, pipeline, experts in itertools.product(sizes, repeat=4):
        layout = Layout(devices, per_node, "fsdp", False, tensor, context, pipeline, experts)
        if not layout.sizes or devices % (layout.group * experts) or per_node % tensor:
            continue
        has_heads = not profile.heads or tensor * context <= profile.heads
        has_positions = context == 1 or 2 * context <= profile.positions
        has_experts = experts == 1 or (profile.expert_count > 0 and profile.expert_count % experts == 0)
        if has_heads and has_positions and has_experts and pipeline <= profile.blocks:
            yield layout


def set_ups(profile: Profile, layout: Layout, given: Mapping[str, Any]) -> Iterator[SetUp]:
    """`given` are the user's flags, which stay as they are."""
    recomputing = [False, True] if profile.blocks else [False]
    if "activation_checkpointing" in given:
        recomputing = [bool(given["activation_checkpointing"])]
    fusing = [False, True] if profile.logits else [False]
    if "fused_loss" in given:
        fusing = [given["fused_loss"]]

    micro_batches: list[int | None] = [None]
    if "micro_batch_size" in given:
        micro_batches = [given["micro_batch_size"]]
    elif profile.may_cut:
        counts = [2**power for power in range(1, math.ceil(math.log2(profile.samples)) + 1)]
        micro_batches += sorted({math.ceil(profile.samples / count) for count in counts}, reverse=True)
    if layout.pipeline > 1 and "micro_batch_size" not in given:
        # With fewer than two for each stage, most of them would be idle. If that is all there is, it has to do.
        enough = [each for each in micro_batches if each and profile.samples >= 2 * layout.pipeline * each]
        micro_batches = [*enough] or micro_batches[-1:]
    for recomputes, micro_batch, fuses in itertools.product(recomputing, micro_batches, fusing):
        yield SetUp(layout, recomputes, micro_batch, fuses)
