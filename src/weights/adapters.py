"""Models that `peft` has wrapped. It is imported only where the user's program has done so already."""

import copy
import json
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..errors import MisconfigurationException
from ..integrations.modules import submodule_dict
from .sources import was_resized

BASE_PREFIX = "base_model.model."
_known_names: WeakKeyDictionary[nn.Module, tuple[Any, dict[str, str]]] = WeakKeyDictionary()


def is_peft_model(module: nn.Module) -> bool:
    """Whether the module is what `get_peft_model` returns."""
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel)


def active_adapter(model: Any) -> str:
    """Its name."""
    if len(names := model.active_adapters) != 1:
        raise MisconfigurationException(f"The adapters {names} are active together. Choose one with set_adapter.")
    return str(names[0])


def names_in_file(model: Any, tensors: Mapping[str, Any]) -> dict[str, str]:
    """For each name in the active adapter's file, the key in the model's state dict.

    It also has what was trained beside the adapter, and embeddings that have been resized. peft loads those too.
    """
    names = _own_names(model, tensors)
    kept = {id(tensors[key]) for key in names.values()}
    for key, tensor in tensors.items():
        is_trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad
        if is_trained and id(tensor) not in kept and not _is_of_adapter(key):
            names[key] = key
            kept.add(id(tensor))
    return names


def tensors_for_file(model: Any, tensors: Mapping[str, Any], in_file: Collection[str]) -> dict[str, Any]:
    """By their names in a file: the adapter's tensors, and those others of the model that the file has."""
    needed = _ask_for_names(model, tensors, with_embeddings=False)
    known = {key: key for key in tensors}
    if hasattr(model.get_base_model(), "get_input_embeddings"):
        known |= _ask_for_names(model, tensors, with_embeddings=True)
    known |= needed
    return {name: tensors[known[name]] for name in (*needed, *in_file) if name in known}


def _is_of_adapter(key: str) -> bool:
    return any(part in key for part in (".lora_", ".modules_to_save.", ".trainable_tokens_"))


def _own_names(model: Any, tensors: Mapping[str, Any]) -> dict[str, str]:
    # Each checkpoint asks, and peft takes longer to answer than the checkpoint to write.
    question = (list(tensors), active_adapter(model), config_text(model))
    if model not in _known_names or _known_names[model][0] != question:
        _known_names[model] = question, _ask_for_names(model, tensors, _needs_embeddings(model))
    return dict(_known_names[model][1])


def _needs_embeddings(model: Any) -> bool:
    """As peft decides it, but without asking the hub."""
    base = model.get_base_model()
    if not hasattr(base, "get_input_embeddings"):
        return False
    config = model.active_peft_config
    targets = getattr(config, "target_modules", None) or ()
    is_target = not isinstance(targets, str) and any(name in targets for name in ("embed_tokens", "lm_head"))
    return (is_target and not getattr(config, "trainable_token_indices", None)) or was_resized(base)


def _ask_for_names(model: Any, tensors: Mapping[str, Any], with_embeddings: bool) -> dict[str, str]:
    if model.active_peft_config.is_prompt_learning:
        raise MisconfigurationException("peft computes the file of a prompt adapter. Use its save_pretrained.")
    # Placeholders, as peft would gather the real ones.
    empty = {key: torch.empty(each.shape, device="meta") for key, each in tensors.items() if isinstance(each, Tensor)}
    keys = {id(each): key for key, each in empty.items()}
    peft = sys.modules["peft"]
    chosen = peft.get_peft_model_state_dict(model, dict(empty), active_adapter(model), False, with_embeddings)
    if computed := next((name for name, each in chosen.items() if id(each) not in keys), None):
        raise MisconfigurationException(f"peft computes {computed} when it saves. Use its save_pretrained.")
    return {name: keys[id(each)] for name, each in chosen.items()}


def config_text(model: Any) -> str:
    """The contents of `adapter_config.json`."""
    config = copy.deepcopy(model.peft_config[active_adapter(model)])
    config.inference_mode = True
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return json.dumps(json.loads(Path(folder, "adapter_config.json").read_text()), indent=2)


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
