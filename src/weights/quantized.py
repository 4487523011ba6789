"""Exporting a model whose base is quantized, as for QLoRA."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations.bitsandbytes import dequantized_weight, is_scale_key, quantized_layers
from ..integrations.dispatch import new_wrapper_tensor
from ..integrations.dtensor import Region
from ..plugins.io.sharded_checkpoint import StoredTensor
from ..utils.shards import gather_whole, held_by, is_partial
from .state_dicts import clean_name


class _Dequantized(StoredTensor):
    """A layer's matrix, which is computed only when it is read. All ranks do so together."""

    @staticmethod
    def __new__(cls, layer: Any, dtype: torch.dtype) -> "_Dequantized":
        return new_wrapper_tensor(cls, (layer.out_features, layer.in_features), dtype, torch.device("cpu"))

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self._layer = layer
        self._stored = layer.weight
        self._whole = None
        if is_partial(self._stored):
            held_by(0, self)

    def read(self, region: Region | None = None) -> Tensor:
        stored = gather_whole(self._stored) if is_partial(self._stored) else self._stored.data
        matrix = dequantized_weight(self._layer, stored).to(self.dtype)
        return matrix[region] if region else matrix


def quantized_keys(module: nn.Module) -> set[str]:
    """Those of the state dict that hold quantized weights and their scales. No other dtype keeps their meaning."""
    keys = set()
    for path, layer in quantized_layers(module):
        keys |= {f"{clean_name(path)}.{name}" for name in layer.state_dict() if name == "weight" or is_scale_key(name)}
    return keys


def with_dense_weights(module: nn.Module, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The state dict that the module would have if it were not quantized."""
    quantized = quantized_keys(module)
    if not quantized:
        return dict(tensors)
    others = [each for key, each in tensors.items() if key not in quantized and ".lora_" not in key]
    dtype = max((each for each in others if each.is_floating_point()), key=Tensor.numel).dtype
    dense = {f"{clean_name(path)}.weight": _Dequantized(layer, dtype) for path, layer in quantized_layers(module)}
    return {key: dense.get(key, each) for key, each in tensors.items() if key in dense or key not in quantized}
