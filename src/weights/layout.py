"""What a module's exported folder holds, as plain data, so that a checkpoint can keep it for `fulmen export`."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import MisconfigurationException
from ..integrations.bitsandbytes import quantized_layers
from ..integrations.compiler import COMPILED_CHILD
from ..integrations.diffusers import is_diffusers_model
from ..integrations.modules import submodule_dict
from ..integrations.transformers import code_files, tied_copies, unsaved_keys
from . import adapters
from .merging import Changes, merged_names, unmergeable
from .quantized import quantized_keys
from .state_dicts import clean_name

DIFFUSERS_STEM = "diffusion_pytorch_model"


@dataclass
class Layout:
    """The folder for one module.

    Attributes:
        names: For each tensor's name in the exported model, its key in the state dict. Tied weights stand once.
        texts: The other files by name.
        stem: What the names of the weights' files start with.
        updates: As in `Changes`.
        rows: The same.
    """

    names: dict[str, str]
    texts: dict[str, str] = field(default_factory=dict)
    stem: str = "model"
    updates: dict[str, tuple[str, str, float, bool]] = field(default_factory=dict)
    rows: dict[str, tuple[str, list[int]]] = field(default_factory=dict)

    @property
    def changes(self) -> Changes:
        return Changes(self.updates, self.rows)

    def texts_for(self, dtype: torch.dtype | None) -> dict[str, str]:
        """With the dtype that the weights were written in, which is the one that transformers then loads them in."""
        if dtype is None or "config.json" not in self.texts or self.stem == DIFFUSERS_STEM:
            return self.texts

        def with_dtype(entries: dict[str, Any]) -> dict[str, Any]:  # the parts of a model have configs of their own
            return entries | dict.fromkeys(entries.keys() & {"dtype", "torch_dtype"}, name)

        name = str(dtype).removeprefix("torch.")
        config = json.loads(self.texts["config.json"], object_hook=with_dtype)
        config |= {"dtype": name} if "transformers_version" in config else {}
        return self.texts | {"config.json": json.dumps(config, indent=2)}


def module_in(given: Any, function: str) -> nn.Module:
    """The module itself, out of a placed model or the wrappers of Fabric, DDP and `torch.compile`."""
    while True:
        is_wrapper = isinstance(given, nn.parallel.DistributedDataParallel | nn.DataParallel)
        is_ours = type(given).__module__.startswith(("fulmen.parallel.", "fulmen.fabric."))
        if is_wrapper or is_ours:
            inner = getattr(given, "module", None)
        elif isinstance(given, nn.Module):
            inner = submodule_dict(given).get(COMPILED_CHILD)
        else:
            inner = None
        if inner is None:
            break
        given = inner
    if not isinstance(given, nn.Module):
        raise MisconfigurationException(f"{function} takes a module first, but got a {type(given).__name__}.")
    return given


def named_tensors(module: nn.Module) -> dict[str, Any]:
    """The state dict, with the parameters themselves, so that tied ones are one object."""
    return {clean_name(key): value for key, value in module.state_dict(keep_vars=True).items()}


def has_config(module: nn.Module) -> bool:
    """Whether the module is a Hugging Face model, or a `peft` wrapper."""
    if adapters.is_peft_model(module) or is_diffusers_model(module):
        return True
    return hasattr(vars(module).get("config"), "to_json_string")


def layout_of(module: Any, tensors: Mapping[str, Any], merge: bool = False) -> Layout:
    """For a `peft` model that of its adapter, or with `merge` that of its base."""
    if not adapters.is_peft_model(module):
        if merge:
            raise MisconfigurationException(
                f"merge=True is for what get_peft_model returns, but this is a {type(module).__name__}."
            )
        return _of_model(module, {key: key for key in tensors}, tensors, Changes())
    if not merge:
        texts = {"adapter_config.json": adapters.config_text(module)}
        return Layout(adapters.names_in_file(module, tensors), texts, "adapter_model")
    if quantized_keys(module) and quantized_keys(module) <= tensors.keys():
        raise MisconfigurationException(
            "The base is quantized, which only save_weights can undo for a merge. Export the adapter by itself, or "
            "load the checkpoint and call save_weights with merge=True."
        )
    names, changes = merged_names(module, tensors)
    layout = _of_model(module.get_base_model(), names, tensors, changes)
    if any(quantized_layers(module)):
        config = json.loads(layout.texts.get("config.json", "{}"))
        if config.pop("quantization_config", None):
            layout.texts["config.json"] = json.dumps(config, indent=2)
    return layout


def _of_model(model: Any, names: Mapping[str, str], tensors: Mapping[str, Any], changes: Changes) -> Layout:
    if is_diffusers_model(model):
        texts = {"config.json": model.to_json_string()}
        return Layout(without_repeats(names, tensors, changes), texts, DIFFUSERS_STEM, changes.updates, changes.rows)

    copies = tied_copies(model)
    unsaved = [name for name in unsaved_keys(model) if name in names and not tensors[names[name]].requires_grad]
    # Of a tied weight's names, the library keeps the one that the others are tied to.
    ordered = {name: names[name] for name in sorted(names, key=copies.__contains__) if name not in unsaved}
    kept = without_repeats(ordered, tensors, changes)
    untied = [name for name in kept if name in copies]
    has_other_ties = len(copies) > 1  # which the config's one switch would undo as well
    if untied and has_other_ties and any(name != key for name, key in names.items()):
        raise unmergeable(untied[0], "is tied to another weight")
    kept = {name: key for name, key in names.items() if name in kept}
    return Layout(
        kept, _configs(model, is_untied=bool(untied) and not has_other_ties), updates=changes.updates, rows=changes.rows
    )


def without_repeats(names: Mapping[str, str], tensors: Mapping[str, Any], changes: Changes) -> dict[str, str]:
    """Only the first name of each tensor. An adapter may have made tied ones differ."""
    first: dict[Any, str] = {}
    for name, key in names.items():
        parts = [tensors[each] for each in (key, *changes.keys_for(key))]
        first.setdefault(tuple(map(id, parts)) if isinstance(tensors[key], Tensor) else key, name)
    return {name: names[name] for name in first.values()}


def _configs(module: Any, is_untied: bool) -> dict[str, str]:
    if not has_config(module):
        return {}
    config = copy.deepcopy(module.config)
    if hasattr(config, "architectures") and hasattr(module, "save_pretrained"):
        classes = (kind for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))
        config.architectures = [next(classes).__name__]
    if is_untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    texts = code_files(module, config)
    texts["config.json"] = config.to_json_string()
    if hasattr(generation := getattr(module, "generation_config", None), "to_json_string"):
        texts["generation_config.json"] = generation.to_json_string()  # type: ignore[union-attr]
    return texts
