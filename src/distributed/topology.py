"""Which ranks work together on what."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

PIPELINE = "pipeline_parallel"
DATA = "data_parallel"
CONTEXT = "context_parallel"
TENSOR = "tensor_parallel"

# For the weights of experts, the data-parallel and context-parallel ranks are divided into these two dimensions.
EXPERT_COPIES = "expert_copies"
EXPERT = "expert_parallel"


@dataclass(frozen=True)
class Topology:
    """The ranks as a grid with named dimensions, as in torch's `DeviceMesh`.

    Attributes:
        rank: This process.
        sizes: The length of each dimension, outermost first. One that is left out has the length 1.
    """

    rank: int
    sizes: Mapping[str, int]

    def size(self, dimension: str) -> int:
        """How many ranks a line along the dimension has."""
        return self.sizes.get(dimension, 1)

    def index(self, dimension: str) -> int:
        """This rank's place along the dimension."""
        return self.rank // self._stride(dimension) % self.size(dimension)

    def ranks_along(self, dimension: str) -> list[int]:
        """This rank and those that differ from it only in the dimension."""
        stride = self._stride(dimension)
        return [self.rank + (place - self.index(dimension)) * stride for place in range(self.size(dimension))]

    @property
    def data_ranks(self) -> list[int]:
        """The first rank that reads each part of the data. Their losses and metrics make up the whole."""
        return Topology(0, self.sizes).ranks_along(DATA)

    @property
    def model_parallel_ranks(self) -> list[int]:
        """The ranks that read the same batches as this one, and so need the same random numbers."""
        return self._spanned(self.first_model_parallel_rank, [name for name in self.sizes if name != DATA])

    @property
    def first_model_parallel_rank(self) -> int:
        """The first of `model_parallel_ranks`."""
        return self.first_rank(DATA, self.index(DATA))

    def of_experts(self, size: int) -> "Topology":
        """The same ranks, in groups of `size` that hold one copy of the experts."""
        copies = self.size(DATA) * self.size(CONTEXT) // size
        sizes = {PIPELINE: self.size(PIPELINE), EXPERT_COPIES: copies, EXPERT: size, TENSOR: self.size(TENSOR)}
        return Topology(self.rank, sizes)

    def first_rank(self, dimension: str, index: int) -> int:
        """The first rank that has this place along the dimension."""
        return index * self._stride(dimension)

    def groups_along(self, dimensions: Collection[str]) -> list[list[int]]:
        """All ranks, in groups whose members differ only in these dimensions."""
        inside = [name for name in self.sizes if name in dimensions]
        firsts = self._spanned(0, [name for name in self.sizes if name not in dimensions])
        offsets = self._spanned(0, inside)
        return [[first + offset for offset in offsets] for first in firsts]

    def _spanned(self, first: int, dimensions: list[str]) -> list[int]:
        """The ranks that are reached from `first` along these dimensions, which are outermost first."""
        ranks = [first]
        for name in dimensions:
            stride = self._stride(name)
            ranks = [rank + place * stride for rank in ranks for place in range(self.size(name))]
        return ranks

    def _stride(self, dimension: str) -> int:
        names = list(self.sizes)
        if dimension in names:
            return math.prod(self.sizes[name] for name in names[names.index(dimension) + 1 :])
        return 1
