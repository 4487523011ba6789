"""`fulmen export`: the folder of `save_weights`, from a checkpoint and without the code that trained it."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CheckpointError, MisconfigurationException
from ...integrations.dispatch import new_wrapper_tensor
from ...integrations.dtensor import Region
from ...integrations.weight_conversions import empty_model
from ...plugins.io import serialization
from ...plugins.io.sharded_checkpoint import StoredTensor, reading_lazily
from ...plugins.io.weight_files import find_weights
from ...utils import storage
from ...utils.messages import nearest
from ...utils.storage import Path
from ...weights.adapters import is_peft_model
from ...weights.checksums import Checksum, checksums
from ...weights.converted import Weight, in_models_terms, read_whole
from ...weights.layout import Layout, has_config, layout_of, named_tensors, without_repeats
from ...weights.merging import Changes
from ...weights.saving import DEFAULT_FILE_SIZE, write_weights
from ...weights.state_dicts import clean_name
from ...weights.writers import Writers
from ..state.format import OWN_KEY, checked
from ..state.trained_only import BASE_KEY, refuse_other_base

LAYOUTS_KEY = "layouts"
"""Below `OWN_KEY`, what `layouts_in` returns."""


def layouts_in(module: nn.Module) -> dict[str, dict[str, Any]]:
    """For each outermost Hugging Face model by its name: its `"plain"` and `"merged"` layouts, or why there is none."""
    layouts: dict[str, dict[str, Any]] = {}
    for path, model in _models_with_configs(module):
        tensors = named_tensors(model)
        of_model = layouts.setdefault(clean_name(path), {})
        for kind in ("plain", "merged") if is_peft_model(model) else ("plain",):
            try:
                of_model[kind] = vars(layout_of(model, tensors, merge=kind == "merged"))
            except Exception as error:  # a checkpoint must not fail for the sake of an export
                of_model[kind] = str(error)
    return layouts


def _models_with_configs(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    if has_config(module) and hasattr(module, "save_pretrained"):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _models_with_configs(child, f"{path}.{name}".lstrip("."))


def export(
    path: Path,
    output: Path,
    module: str | None = None,
    *,
    dtype: torch.dtype | None = None,
    max_file_size: float | str = DEFAULT_FILE_SIZE,
    merge: bool = False,
    base: str | None = None,
    config: Path | None = None,
    weights_only: bool | None = None,
) -> Layout:
    """Write the weights of a submodule. By default that is the one Hugging Face model, and without any, everything."""
    path = storage.absolute(path)
    with reading_lazily(verifies=False):  # each shard is verified as it is read
        checkpoint = serialization.load(path, "cpu", weights_only)
    if not isinstance(checkpoint, Mapping):
        raise CheckpointError(f"{path} holds a {type(checkpoint).__name__}, where a checkpoint is a dict.")
    is_trainers = isinstance(checkpoint.get("state_dict"), Mapping)
    state = _flat(checked(checkpoint, path)["state_dict"] if is_trainers else checkpoint)
    own = checkpoint.get(OWN_KEY, {})
    layouts = own.get(LAYOUTS_KEY, {})
    left_out = own.get(BASE_KEY, {})
    if module is None and (len(layouts) > 1 or not (layouts or is_trainers or state.keys() == checkpoint.keys())):
        raise MisconfigurationException(f"{path} holds {list(layouts or checkpoint)[:20]}. Choose one with --module.")
    module = next(iter(layouts), "") if module is None else module
    prefix = f"{module}." if module else ""
    tensors, left_out = (
        {key.removeprefix(prefix): value for key, value in each.items() if key.startswith(prefix)}
        for each in (_with_ties(state), left_out)
    )
    if not tensors and not left_out:
        owners = {key.rsplit(".", depth)[0] for key in state for depth in range(1, key.count(".") + 1)}
        raise MisconfigurationException(f"{path} holds no weights below {module!r}.{nearest(module, owners)}")
    if merge and "merged" not in layouts.get(module, {}):
        raise MisconfigurationException(f"--merge is for a peft model, but {path} records none as {module!r}.")
    if isinstance(saved := layouts.get(module, {}).get("merged" if merge else "plain"), str):
        raise MisconfigurationException(saved)
    names = without_repeats({key: key for key in tensors}, tensors, Changes()) | {key: key for key in left_out}
    layout = Layout(**saved) if saved else Layout(names)
    if config is not None:
        if layout.texts:
            raise MisconfigurationException(f"{path} holds the model's config already. Remove --config.")
        layout.texts["config.json"] = _config_text(config)
    lacking = {name: key for name, key in layout.names.items() if key not in tensors}
    if base is not None and not lacking:
        raise MisconfigurationException(f"{path} holds all that is exported, so --base has no effect. Remove it.")
    model = empty_model(layout.texts["config.json"]) if "config.json" in layout.texts else None
    if lacking:
        tensors |= _from_base(path, base, lacking, left_out, model)
    bases = [] if base is None else [os.path.realpath(base)]
    write_weights(layout, tensors, output, dtype, max_file_size, Writers(), model, bases)
    return layout


def _config_text(path: Path) -> str:
    text: str = storage.get_filesystem(path).read_text(storage.absolute(path), encoding="utf-8", errors="replace")
    with suppress(ValueError):
        if isinstance(json.loads(text), dict):
            return text
    raise MisconfigurationException(f"{path} holds no JSON object. Give --config the model's config.json.")


def _flat(state: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in state.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {clean_name(f"{prefix}{key}"): value}
    return flat


def _with_ties(state: dict[str, Any]) -> dict[str, Any]:
    """Tensors that are the same memory become one object."""
    first: dict[Any, Tensor] = {}

    def tied(value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or not value.numel():
            return value
        return first.setdefault((value.data_ptr(), value.shape, value.stride(), value.dtype), value)

    return {key: tied(value) for key, value in state.items()}


def _from_base(
    path: str, base: str | None, names: dict[str, str], left_out: dict[str, Checksum], model: nn.Module | None
) -> dict[str, Tensor]:
    if unknown := [key for key in names.values() if key not in left_out]:
        raise CheckpointError(f"{path} lacks {unknown[:8]}, which on_save_checkpoint may have removed.")
    if base is None:
        raise MisconfigurationException(
            f"{path} holds only what was trained, and lacks {next(iter(names))}. Name its base with --base."
        )
    stored = in_models_terms(model, find_weights(base))
    expected = {key: left_out[key] for key in names.values()}
    found = {
        key: _BaseTensor(stored[name], getattr(torch, expected[key][0]))
        for name, key in names.items()
        if name in stored
    }
    sums = {key: checksums({key: tensor.read()})[key] for key, tensor in found.items()}
    refuse_other_base(path, expected, sums, base)
    return dict(found)


class _BaseTensor(StoredTensor):
    """A frozen weight that is still in its safetensors file."""

    @staticmethod
    def __new__(cls, stored: Weight, dtype: torch.dtype) -> "_BaseTensor":
        return new_wrapper_tensor(cls, stored.shape, dtype, torch.device("cpu"))

    def __init__(self, stored: Weight, dtype: torch.dtype) -> None:
        self._stored = stored
        self._whole = None

    def read(self, region: Region | None = None) -> Tensor:
        whole = read_whole(self._stored, self.dtype)
        return whole[region] if region else whole
