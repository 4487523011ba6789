"""A source's tensors under the names and in the shapes that a model has, as `from_pretrained` makes them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..errors import CheckpointError
from ..integrations.diffusers import is_diffusers_model, with_current_names
from ..integrations.dtensor import Region
from ..integrations.weight_conversions import Conversion, is_pretrained_model, match_with_model
from ..plugins.io.weight_files import StoredWeight, copy_weight


@dataclass(frozen=True)
class ConvertedWeight:
    """One that is computed from several of the files' tensors, or is a part of one.

    Attributes:
        is_stacked: Whether each of its slices, an expert's, comes from tensors of its own, so that no others are read.
    """

    name: str
    shape: tuple[int, ...]
    conversion: Conversion[StoredWeight]
    is_stacked: bool

    @property
    def sources(self) -> list[StoredWeight]:
        return [each for of_pattern in self.conversion.sources.values() for each in of_pattern]

    @property
    def file(self) -> str:
        return self.sources[0].file

    @property
    def is_float(self) -> bool:
        return self.sources[0].is_float

    def read_into(self, target: Tensor, region: Region | None = None) -> None:
        """Copy a region, by default everything, converting dtype and device."""
        region = region or tuple(slice(0, size) for size in self.shape)
        if not self.is_stacked:
            copy_weight(self.name, self._compute(slice(None))[region], target)
            return
        for place, expert in enumerate(range(region[0].start, region[0].stop)):
            values = self._compute(slice(expert, expert + 1))
            copy_weight(self.name, values[0][region[1:]], target[place])

    def _compute(self, experts: slice) -> Tensor:
        return _run(self.conversion, experts, StoredWeight.read)[self.name]


Weight = StoredWeight | ConvertedWeight


def in_models_terms(model: nn.Module | None, stored: Mapping[str, StoredWeight]) -> dict[str, Weight]:
    """For a model of transformers or diffusers. Any other module takes them as they are."""
    if is_diffusers_model(model):
        return dict(with_current_names(model, stored))
    if not is_pretrained_model(model):
        return dict(stored)
    renamed, conversions = match_with_model(model, stored)
    weights: dict[str, Weight] = {}
    for name, each in renamed:
        if weights.setdefault(name, each) is not each:
            raise CheckpointError(f"{each.file} has both {weights[name].name} and {each.name} for the model's {name}.")
    for conversion in conversions:
        weights |= _results_of(conversion)
    return weights


def _results_of(conversion: Conversion[StoredWeight]) -> dict[str, ConvertedWeight]:
    def shapes(experts: slice) -> dict[str, tuple[int, ...]]:
        results = _run(conversion, experts, lambda each: torch.empty(each.shape, device="meta"))
        return {name: tuple(tensor.shape) for name, tensor in results.items()}

    counts = {len(of_pattern) for of_pattern in conversion.sources.values()}
    try:
        full = shapes(slice(None))
    except (RuntimeError, ValueError, IndexError) as error:
        first = next(iter(conversion.sources.values()))[0]
        raise CheckpointError(
            f"{first.name} and the other parts of {conversion.name} in {first.file} do not fit together: {error}"
        ) from error
    is_stacked = len(counts) == 1 and counts != {1} and all(shape[:1] == tuple(counts) for shape in full.values())
    if is_stacked:
        is_stacked = shapes(slice(1)) == {name: (1, *shape[1:]) for name, shape in full.items()}
    return {name: ConvertedWeight(name, shape, conversion, is_stacked) for name, shape in full.items()}


def _run(
    conversion: Conversion[StoredWeight], experts: slice, read: Callable[[StoredWeight], Tensor]
) -> dict[str, Tensor]:
    return conversion.run({pattern: list(map(read, each[experts])) for pattern, each in conversion.sources.items()})


def files_weights(weight: Weight) -> list[StoredWeight]:
    """Those that it is read from."""
    if isinstance(weight, ConvertedWeight):
        return weight.sources
    return [weight]


def from_other_files(weight: Weight, others: Mapping[str, StoredWeight]) -> Weight:
    """The same weight of another revision."""

    def other(stored: StoredWeight) -> StoredWeight:
        if stored.name not in others or others[stored.name].shape != stored.shape:
            raise CheckpointError(
                f"The ranks have found different revisions of the model, whose {stored.name} differs in shape or name. "
                "Pass load_weights a revision."
            )
        return others[stored.name]

    if isinstance(weight, StoredWeight):
        return other(weight)
    sources = {pattern: list(map(other, each)) for pattern, each in weight.conversion.sources.items()}
    return replace(weight, conversion=replace(weight.conversion, sources=sources))


def read_whole(weight: Weight, dtype: torch.dtype) -> Tensor:
    """On the host."""
    values = torch.empty(weight.shape, dtype=dtype, device="cpu")
    weight.read_into(values)
    return values
