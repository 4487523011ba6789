"""How transformers renames and fuses tensors between a model and its files. It is imported only for its own models."""

import copy
import importlib.util
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


def is_pretrained_model(module: object) -> bool:
    """Whether it is a `PreTrainedModel` of a version that has these conversions."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, kind) and "transformers.core_model_loading" in sys.modules


class _ModelShapes:
    """All that a conversion asks of its model. Unlike the model, it stays the same when that is wrapped or sharded."""

    def __init__(self, model: Any) -> None:
        self.config = model.config
        self._tensors = {name: (each.shape, each.dtype) for name, each in model.state_dict(keep_vars=True).items()}

    def get_parameter(self, name: str) -> Tensor:
        shape, dtype = self._tensors[name]
        return torch.empty(shape, dtype=dtype, device="meta")

    def __deepcopy__(self, memo: Any) -> "_ModelShapes":
        return self


@dataclass
class Conversion(Generic[T]):
    """Makes some of a model's tensors from some of a file's.

    Attributes:
        name: That of the first tensor which it makes.
        sources: For each of its patterns, what has matched it, in the order of the experts.
    """

    name: str
    converter: Any
    model: _ModelShapes
    sources: dict[str, list[T]] = field(default_factory=dict)

    def run(self, tensors: Mapping[str, list[Tensor]]) -> dict[str, Tensor]:
        """The results by name, from a tensor for each of `sources`."""
        converter = copy.deepcopy(self.converter)
        for pattern, of_pattern in tensors.items():
            for tensor in of_pattern:
                converter.add_tensor(self.name, pattern, pattern, tensor)
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


def match_with_model(model: Any, stored: Mapping[str, T]) -> tuple[list[tuple[str, T]], list[Conversion[T]]]:
    """A file's tensors that keep their values, by the model's names, and the conversions of the others.

    As after `from_pretrained`, the model remembers the conversions, and `save_pretrained` reverts them.
    """
    from transformers import core_model_loading as library
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, library.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, library.WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    own = model.state_dict(keep_vars=True)
    shapes = _ModelShapes(model)

    renamed = []
    conversions: dict[str, Conversion[T]] = {}
    for key in sorted(stored, key=library.dot_natural_key):
        name, pattern = library.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own:  # the file may have the model's own names
            name, pattern = library.rename_source_key(key, [], [], model.base_model_prefix, own)
        if pattern is None:
            renamed.append((name, stored[key]))
        else:
            conversion = conversions.setdefault(name, Conversion(name, converter_of[pattern], shapes))
            conversion.sources.setdefault(pattern, []).append(stored[key])
    model._weight_conversions = [each for each in transforms if not hasattr(each, "was_used") or each.was_used()]
    return renamed, list(conversions.values())


def as_in_files(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What `save_pretrained` makes of these tensors of the model."""
    from transformers.core_model_loading import revert_weight_conversion

    converted: dict[str, Tensor] = revert_weight_conversion(model, dict(tensors))  # type: ignore[arg-type]
    return converted


def empty_model(config_text: str) -> nn.Module | None:
    """The model that a `config.json` describes, on the meta device, if transformers is installed and has its class."""
    entries = json.loads(config_text)
    if not entries.get("architectures") or importlib.util.find_spec("transformers") is None:
        return None
    import transformers

    kind = getattr(transformers, entries["architectures"][0], None)
    if kind is None:
        return None
    entries.pop("quantization_config", None)
    with torch.device("meta"):
        model: nn.Module = kind(kind.config_class.from_dict(entries))
    return model if is_pretrained_model(model) else None
