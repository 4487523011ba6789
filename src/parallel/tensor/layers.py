"""Tensor parallelism: layers that compute with this rank's part of their weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ...integrations.dtensor import is_sharded, local_region
from ...integrations.modules import parameter_dict
from ...integrations.replacing import replacing
from ...integrations.transformers import is_transposed_linear
from ..collectives import gather, scatter, shard_sizes, sum_gradient, sum_parts
from .regions import Region, find_regions
from .styles import (
    COLUMNS,
    COLUMNS_GATHERED,
    ON_PARTS,
    ROWS,
    VOCABULARY,
    Plan,
    is_convolution,
    is_linear,
    plain_layers,
)
from .weight_reads import WeightReads


def split_layers(
    root: nn.Module, plan: Plan, boundaries: set[nn.Module], group: ProcessGroup, is_here: Callable[[nn.Module], bool]
) -> None:
    """Give the plan's layers a `forward` for their shards. Features are whole between any two `boundaries`."""
    regions = find_regions(root, plan, boundaries, group)
    for module, module_style in plan.items():
        for layer, style in plain_layers(module, module_style, "").items():
            if is_here(layer):
                split = _SplitLayer(layer, module, regions.get(module), group)
                vars(layer)["forward"] = split.forward_for(style)
    for region in dict.fromkeys(regions.values()):
        if is_here(region.owner):
            vars(region.owner)["forward"] = partial(region.run, region.owner.forward)
    for module in root.modules():
        is_callable = module is not root and type(module).forward is not nn.Module.forward
        if is_callable and is_here(module) and any(child in plan for child in module.children()):
            vars(module)["forward"] = partial(WeightReads(module).run, module.forward)


class _SplitLayer:
    """Each method is a `forward`. After the run, the weights are whole again and the layer's own is called.

    Args:
        planned: The module of the plan that the layer is, or is a part of.
    """

    def __init__(self, layer: nn.Module, planned: nn.Module, region: Region | None, group: ProcessGroup) -> None:
        self._layer: Any = layer
        self._forward = layer.forward
        self._planned = planned
        self._region = region
        self._group = group

    def forward_for(self, style: str) -> Callable[..., Any]:
        if style == ON_PARTS:
            return self._on_parts
        if style == VOCABULARY:
            return self._look_up
        if is_convolution(self._layer):
            return self._convolve
        if not is_linear(self._layer):
            return self._forward  # it reads its weights, which are then gathered
        if style in (COLUMNS, COLUMNS_GATHERED):
            return partial(self._columns, style == COLUMNS)
        return partial(self._rows, style == ROWS)

    def _matrix(self) -> tuple[Tensor, tuple[int, int]]:
        """This rank's part, and the full shape, as `nn.Linear` has them."""
        weight = self._layer.weight
        if is_transposed_linear(self._layer):
            return weight.to_local().T, (weight.size(1), weight.size(0))
        return weight.to_local(), (weight.size(0), weight.size(1))

    def _columns(self, is_paired: bool, /, input: Tensor) -> Tensor:
        if not is_sharded(self._layer.weight):
            return self._forward(input)  # type: ignore[no-any-return]
        input = _full(input)
        region = self._region
        matrix, (outputs, _) = self._matrix()
        bias = self._layer.bias
        entered = sum_gradient(input, self._group) if region is None else region.enter(input)
        part = F.linear(entered, matrix, None if bias is None else bias.to_local())
        if is_paired and region is not None and region.keeps_split:
            return region.own_features(self._planned, part)
        self._before_collective()
        return self._as_whole(gather(part, -1, shard_sizes(outputs, self._group.size()), self._group))

    def _rows(self, is_paired: bool, /, input: Tensor) -> Tensor:
        if not is_sharded(self._layer.weight):
            return self._forward(input)  # type: ignore[no-any-return]
        input = _full(input)
        region = self._region
        matrix, (_, inputs) = self._matrix()
        if is_paired and region is not None and region.keeps_split:
            part = region.features_for_weights(self._planned, input)
        else:
            if input.size(-1) != inputs:
                raise RuntimeError(f"A linear layer takes {inputs} features, but got the shape {tuple(input.shape)}.")
            part = scatter(input, -1, shard_sizes(inputs, self._group.size()), self._group)
        product = F.linear(part, matrix)
        self._before_collective()
        total = sum_parts(product, self._group)
        bias = self._layer.bias
        return self._as_whole(total if bias is None else total + bias.to(total.dtype))

    def _convolve(self, input: Tensor) -> Tensor:
        weight = self._layer.weight
        if not is_sharded(weight):
            return self._forward(input)  # type: ignore[no-any-return]
        own = {name: each.to_local() for name, each in parameter_dict(self._layer).items() if each is not None}
        with replacing(parameter_dict(self._layer), **own):
            part = self._forward(sum_gradient(input, self._group))
        channel_dimension = 1 - weight.ndim  # from the end, as the input may have no batch dimension
        self._before_collective()
        return self._as_whole(
            gather(part, channel_dimension, shard_sizes(len(weight), self._group.size()), self._group)
        )

    def _look_up(self, input: Tensor) -> Tensor:
        """Each rank looks up the rows that it has. The layer's own `forward` runs, as it may scale them."""
        layer = self._layer
        weight = layer.weight
        if not is_sharded(weight):
            return self._forward(input)  # type: ignore[no-any-return]
        rows = local_region(weight)[0]
        is_own = (input >= rows.start) & (input < rows.stop)
        is_invalid = (input < 0) | (input >= weight.size(0))  # which is to fail as in one process
        indices = (input - rows.start).where(is_own, is_invalid * -1)
        has_padding = layer.padding_idx is not None and rows.start <= layer.padding_idx < rows.stop
        with (
            replacing(parameter_dict(layer), weight=weight.to_local()),
            replacing(vars(layer), padding_idx=layer.padding_idx - rows.start if has_padding else None),
        ):
            own_rows = self._forward(indices) * is_own.unsqueeze(-1)
        self._before_collective()
        return sum_parts(own_rows, self._group)

    def _on_parts(self, *args: Any, **kwargs: Any) -> Any:
        """Each rank applies the same weights to its own heads, so their gradients add up."""
        if self._region is None or not self._region.keeps_split:
            return self._forward(*args, **kwargs)
        parameters = parameter_dict(self._layer)
        summed = {name: sum_gradient(each, self._group) for name, each in parameters.items() if each is not None}
        with replacing(parameters, **summed):
            return self._forward(*args, **kwargs)

    def _before_collective(self) -> None:
        if self._region is not None:
            self._region.before_collective()

    def _as_whole(self, output: Tensor) -> Tensor:
        if self._region is not None and self._region.dropout is not None:
            self._region.dropout.note(output, is_split=False)
        return output


def _full(input: Any) -> Tensor:
    """The input may be another layer's weight, such as a table."""
    tensor: Tensor = input.full_tensor() if is_sharded(input) else input
    return tensor
