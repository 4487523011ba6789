"""Models that `peft` has wrapped. It is imported only where the user's program has done so already."""

import copy
import json
import re
import sys
import tempfile
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..errors import MisconfigurationException
from ..integrations.modules import submodule_dict
from .state_dicts import clean_name

_BASE = "base_model.model."
_known_names: WeakKeyDictionary[nn.Module, tuple[Any, dict[str, str]]] = WeakKeyDictionary()


def is_peft_model(module: nn.Module) -> bool:
    """Whether the module is what `get_peft_model` returns."""
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel)


def _active(model: Any) -> str:
    if len(names := model.active_adapters) != 1:
        raise MisconfigurationException(f"The adapters {names} are active together. Choose one with set_adapter.")
    return str(names[0])


def names_in_file(model: Any, tensors: Mapping[str, Any]) -> dict[str, str]:
    """For each name in the active adapter's file, the key in the model's state dict."""
    if model.active_peft_config.is_prompt_learning:
        raise MisconfigurationException("peft computes the file of a prompt adapter. Use its save_pretrained.")
    # Each checkpoint asks, and peft takes longer to answer than the checkpoint to write.
    question = (list(tensors), _active(model), config_text(model))
    if model not in _known_names or _known_names[model][0] != question:
        _known_names[model] = question, _ask_for_names(model, tensors)
    return dict(_known_names[model][1])


def _ask_for_names(model: Any, tensors: Mapping[str, Any]) -> dict[str, str]:
    # Placeholders, as peft would gather the real ones.
    empty = {key: torch.empty(each.shape, device="meta") for key, each in tensors.items() if isinstance(each, Tensor)}
    keys = {id(each): key for key, each in empty.items()}
    chosen = sys.modules["peft"].get_peft_model_state_dict(model, dict(empty), _active(model), False, False)
    if computed := next((name for name, each in chosen.items() if id(each) not in keys), None):
        raise MisconfigurationException(f"peft computes {computed} when it saves. Use its save_pretrained.")
    return {name: keys[id(each)] for name, each in chosen.items()}


def config_text(model: Any) -> str:
    """The contents of `adapter_config.json`."""
    config = copy.deepcopy(model.peft_config[_active(model)])
    config.inference_mode = True
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return json.dumps(json.loads(Path(folder, "adapter_config.json").read_text()), indent=2)


def merged_names(
    model: Any, tensors: Mapping[str, Any]
) -> tuple[dict[str, str], dict[str, tuple[str, str, float, bool]]]:
    """The base model with the active LoRA added in.

    Returns:
        The key of each of the base's names; and for each key that changes, the keys of B and A, the scale, and whether
        the product is transposed.
    """
    adapter = _active(model)
    names: dict[str, str] = {}
    updates: dict[str, Any] = {}
    if model.peft_config[adapter].peft_type != "LORA":
        raise MisconfigurationException("Only LoRA can be merged. Save the adapter, and let peft merge that.")
    uses = Counter(map(id, tensors.values()))
    in_order = sorted(tensors)
    for path, layer in model.named_modules():
        if "base_layer" in submodule_dict(layer) and hasattr(layer, "adapter_layer_names"):
            start, stop = (bisect_left(in_order, clean_name(path) + end) for end in "./")  # "/" follows "."
            own = {key: tensors[key] for key in in_order[start:stop]}
            updates |= _update_of(clean_name(path), layer, adapter, own, uses)
    for key in sorted(tensors, key=lambda key: ".modules_to_save." in key):  # those replace their originals
        if ".lora_" not in key and (".modules_to_save." not in key or f".modules_to_save.{adapter}." in key):
            name = re.sub(rf"\.(base_layer|original_module|modules_to_save\.{re.escape(adapter)})(?=\.)", "", key)
            if name in names and uses[id(tensors[names[name]])] > 1:
                raise _unmergeable(name, "is tied to another weight")
            names[name] = key
    return {name.removeprefix(_BASE): key for name, key in names.items()}, updates


def _update_of(path: str, layer: Any, adapter: str, tensors: Mapping[str, Any], uses: Counter[int]) -> dict[str, Any]:
    weight = f"{path}.base_layer.weight"
    parts = [key for key in tensors if not key.startswith(f"{path}.base_layer.")]
    parts = sorted((key for key in parts if adapter in key.removeprefix(path).split(".")), reverse=True)
    if not parts or adapter in layer.merged_adapters:
        return {}
    is_embedding = parts == [f"{path}.lora_embedding_{letter}.{adapter}" for letter in "BA"]
    is_linear = parts == [f"{path}.lora_{letter}.{adapter}.weight" for letter in "BA"]
    is_plain = (is_linear or is_embedding) and adapter not in getattr(layer, "lora_variant", ())
    if not is_plain or weight not in tensors or tensors[weight].ndim != 2:
        raise _unmergeable(path, "has no plain LoRA on a matrix")
    if uses[id(tensors[weight])] > 1:
        raise _unmergeable(path, "is tied to another weight")
    return {weight: (*parts, float(layer.scaling[adapter]), is_embedding or bool(layer.fan_in_fan_out))}


def _unmergeable(name: str, reason: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"{name.removeprefix(_BASE)} {reason}, so the adapter cannot be merged into it. Save the adapter by itself."
    )


def empty_adapters(root: nn.Module) -> Iterator[tuple[list[nn.Module], Callable[[], None]]]:
    """For each adapter that peft has moved to the meta device: its modules, and what gives them first values.

    Their own `reset_parameters` would make LoRA's B random, where it has to be zero.
    """
    configs: dict[nn.Module, Any] = {}
    layer: Any
    if "peft" in sys.modules:
        for path, layer in root.named_modules():
            if found := vars(layer).get("peft_config"):
                configs |= dict.fromkeys(layer.modules(), found)
            if "adapter_layer_names" not in dir(type(layer)) or "base_layer" not in submodule_dict(layer):
                continue
            parts = [submodule_dict(layer)[name] for name in layer.adapter_layer_names if name in submodule_dict(layer)]
            empty = {name.split(".")[0] for part in parts for name, each in part.named_parameters() if each.is_meta}
            if empty:
                owners = [owner for part in parts for owner in part.modules()]
                yield (
                    owners,
                    _initialiser(path, layer, parts, {name: configs.get(layer, {}).get(name) for name in empty}),
                )


def _initialiser(path: str, layer: Any, parts: list[Any], configs: dict[str, Any]) -> Callable[[], None]:
    def initialise() -> None:
        for name, config in sorted(configs.items()):
            is_lora = getattr(config, "peft_type", None) == "LORA" and name not in getattr(layer, "lora_variant", ())
            if not is_lora or config.init_lora_weights not in (True, False, "gaussian"):
                raise MisconfigurationException(
                    f"The adapter of {path} is on the meta device, where only plain LoRA with init_lora_weights=True, "
                    "False or 'gaussian' can be initialised. Build the model without empty_init."
                )
            for inner in (part[name] for part in parts if name in part):
                if isinstance(inner, nn.Module):
                    inner.reset_parameters()  # type: ignore[operator]
                else:
                    nn.init.normal_(inner)
            layer.reset_lora_parameters(name, config.init_lora_weights)

    return initialise
