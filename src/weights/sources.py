"""What a Hugging Face model takes from its source beside the weights, and remembers of it."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from ..errors import CheckpointError
from ..plugins.io.weight_files import StoredWeight, file_beside

_FOLDER = "_source_folder"
_VOCABULARY = "_source_vocabulary"
# Other settings of an adapter show in the names or shapes of its tensors.
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora", "fan_in_fan_out", "trainable_token_indices")


def note_source(module: nn.Module, weight: StoredWeight) -> None:
    """`weight` is any of the source's."""
    vars(module)[_FOLDER] = os.path.dirname(weight.file)
    vars(module)[_VOCABULARY] = _vocabulary(vars(module).get("config"))


def source_folders(module: nn.Module) -> set[str]:
    """Those that the module or its parts were loaded from, by `load_weights` or by `from_pretrained`."""
    named = [vars(each).get(key) for each in module.modules() for key in (_FOLDER, "name_or_path")]
    return {os.path.realpath(each) for each in named if isinstance(each, str) and os.path.isdir(each)}


def was_resized(model: Any) -> bool:
    """Whether the model has another number of tokens than its source."""
    original = vars(model).get(_VOCABULARY)
    if original is None and getattr(model, "name_or_path", None):
        with suppress(OSError, ValueError):  # the folder may be gone
            original = _vocabulary(type(model.config).from_pretrained(model.name_or_path, local_files_only=True))
    return original is not None and original != _vocabulary(model.config)


def _vocabulary(config: Any) -> int | None:
    if not hasattr(config, "get_text_config"):
        return None
    return getattr(config.get_text_config(), "vocab_size", None)


def take_generation_config(model: Any, weight: StoredWeight) -> None:
    """Give the model the source's stop tokens and sampling settings. What the user has changed stays."""
    own = vars(model).get("generation_config")
    if not hasattr(own, "from_model_config"):
        return
    path = file_beside(weight, "generation_config.json")
    if path is None:
        return
    kind = type(model.generation_config)
    default = kind.from_model_config(model.config).to_dict()
    changed = {key: value for key, value in model.generation_config.to_dict().items() if default.get(key) != value}
    model.generation_config = kind.from_dict(_read_json(path) | changed)


def check_adapter_config(config: Any, weight: StoredWeight) -> None:
    """Raise if the adapter's tensors would have another effect in this model than in the one that saved them."""
    path = file_beside(weight, "adapter_config.json")
    if path is None:
        return
    saved = _read_json(path)
    for key in _SCALING:
        own = json.loads(json.dumps(getattr(config, key, None)))
        if key in saved and (saved[key] or None) != (own or None):
            raise CheckpointError(
                f"{path} has {key}={saved[key]!r}, but the model's adapter has {own!r}, so the weights would have "
                "another effect. Build it with that value, or with LoraConfig.from_pretrained."
            )


def _read_json(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            entries = json.load(file)
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(entries, Mapping):
        raise CheckpointError(f"{path} holds no JSON object.")
    return dict(entries)
