"""Hugging Face's `diffusers`. Nothing here imports it."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def is_diffusers_model(module: object) -> bool:
    """Whether it is a `ModelMixin`."""
    return isinstance(module, getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ()))


def with_current_names(model: Any, stored: Mapping[str, T]) -> dict[str, T]:
    """Older files have other names for the layers of attention."""
    renamed = dict(stored)
    if hasattr(model, "_fix_state_dict_keys_on_load"):
        model._fix_state_dict_keys_on_load(renamed)
    return renamed
