"""The base of a `peft` model with its adapter added in, described as plain data."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import MisconfigurationException
from ..integrations.modules import submodule_dict
from ..integrations.peft import has_inputs_first, innermost_layer, is_parameter_wrapper, stacked_update
from .adapters import BASE_PREFIX, active_adapter
from .state_dicts import clean_name


@dataclass
class Changes:
    """What an adapter does to the weights of a state dict, by their keys.

    Attributes:
        updates: The LoRA that is added: the keys of B and A, the scale, and whether the product is transposed.
        rows: For trainable tokens, the key of the rows that replace some of the weight's, and their indices.
    """

    updates: dict[str, tuple[str, str, float, bool]] = field(default_factory=dict)
    rows: dict[str, tuple[str, list[int]]] = field(default_factory=dict)

    def keys_for(self, key: str) -> list[str]:
        """The other tensors that a weight's changes need."""
        return [*self.updates.get(key, ())[:2], *self.rows.get(key, ())[:1]]

    def apply(self, key: str, weight: Tensor, others: Mapping[str, Tensor]) -> Tensor:
        """The changed weight, on the host and in at least float32."""
        exact = torch.promote_types(weight.dtype, torch.float32)
        weight = weight.to("cpu", exact, copy=True)
        if key in self.rows:
            rows, indices = self.rows[key]
            weight[indices] = others[rows].to(weight)
        if key in self.updates:
            b, a, scale, is_transposed = self.updates[key]
            with torch.autocast("cpu", enabled=False):
                if weight.ndim == 3:
                    experts = range(len(weight))
                    update = stacked_update(others[b].to(weight), others[a].to(weight), len(weight), experts, False)
                else:
                    update = others[b].to(weight) @ others[a].to(weight)
            weight += (update.mT if is_transposed else update) * scale
        return weight


def merged_names(model: Any, tensors: Mapping[str, Any]) -> tuple[dict[str, str], Changes]:
    """The key of each of the base's names, and what the active adapter changes."""
    adapter = active_adapter(model)
    if model.peft_config[adapter].peft_type not in ("LORA", "TRAINABLE_TOKENS"):
        raise MisconfigurationException("Only LoRA can be merged. Save the adapter, and let peft merge that.")
    changes = Changes()
    in_order = sorted(tensors)
    for path, layer in model.named_modules(remove_duplicate=False):
        path = clean_name(path)
        if "base_layer" not in submodule_dict(layer) or not hasattr(layer, "adapter_layer_names"):
            continue
        if adapter in layer.merged_adapters:
            continue
        if hasattr(layer, "trainable_tokens_delta"):
            if adapter in layer.token_indices:
                rows = f"{path}.trainable_tokens_delta.{adapter}"
                changes.rows[f"{path}.base_layer.weight"] = rows, [int(each) for each in layer.token_indices[adapter]]
        else:
            start, stop = (bisect_left(in_order, path + end) for end in "./")  # "/" follows "."
            changes.updates |= _update_of(path, layer, adapter, {key: tensors[key] for key in in_order[start:stop]})

    names: dict[str, str] = {}
    wrappers = re.compile(rf"\.(base_layer|original_module|token_adapter|modules_to_save\.{re.escape(adapter)})(?=\.)")
    for key in sorted(tensors, key=lambda key: ".modules_to_save." in key or ".token_adapter." in key):  # these win
        is_of_other_adapter = ".modules_to_save." in key and f".modules_to_save.{adapter}." not in key
        if ".lora_" not in key and ".trainable_tokens_" not in key and not is_of_other_adapter:
            names[wrappers.sub("", key).removeprefix(BASE_PREFIX)] = key
    return names, changes


def _update_of(path: str, layer: Any, adapter: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    parts = [key for key in tensors if not key.startswith(f"{path}.base_layer.")]
    parts = sorted((key for key in parts if adapter in key.removeprefix(path).split(".")), reverse=True)
    if not parts:
        return {}
    is_embedding = parts == [f"{path}.lora_embedding_{letter}.{adapter}" for letter in "BA"]
    is_linear = parts == [f"{path}.lora_{letter}.{adapter}.weight" for letter in "BA"]
    weight = f"{path}.base_layer.weight"
    is_transposed = is_embedding or bool(layer.fan_in_fan_out)
    dimensions = [2]
    if is_parameter_wrapper(layer):
        weight = f"{path}.{_name_of(innermost_layer(layer), layer)}.{layer.parameter_name}"
        dimensions.append(3)
        is_transposed = layer.num_experts > 1 and has_inputs_first(layer)
    is_plain = (is_linear or is_embedding) and adapter not in getattr(layer, "lora_variant", ())
    if not is_plain or weight not in tensors or tensors[weight].ndim not in dimensions:
        raise unmergeable(path, "has no plain LoRA on a matrix")
    return {weight: (*parts, float(layer.scaling[adapter]), is_transposed)}


def _name_of(inner: nn.Module, outer: nn.Module) -> str:
    names: dict[nn.Module, str] = {module: name for name, module in outer.named_modules()}
    return names[inner]


def unmergeable(name: str, reason: str) -> MisconfigurationException:
    """For a layer or weight of this name."""
    return MisconfigurationException(
        f"{name.removeprefix(BASE_PREFIX)} {reason}, so the adapter cannot be merged into it. Save the adapter "
        "by itself."
    )
