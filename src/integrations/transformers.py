"""Hugging Face's `transformers`: what its models declare about themselves, and patches of attention and saving.

Nothing here imports it. A module of any other kind declares nothing.
"""

import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import nn

from .replacing import replacing


def declared_tensor_parallel_plan(model: nn.Module) -> dict[str, str]:
    """The style for each pattern of layer names."""
    if not hasattr(type(model), "get_input_embeddings"):
        return {}
    of_instance = getattr(model, "_tp_plan", None)
    if not of_instance:
        return {}
    # Some versions replace the class's plan, which has the output layer, by the base model's.
    of_class = getattr(type(model), "_tp_plan", None) or {}
    return {**of_class, **of_instance}


def outdated_key_patterns(model: nn.Module) -> Collection[str]:
    """Regular expressions for the tensors that older files hold and that the model no longer has."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def layer_initialiser(model: nn.Module) -> Callable[[nn.Module], None] | None:
    """The method with which a pretrained model initialises any one of its layers."""
    if not hasattr(model, "save_pretrained"):
        return None
    return getattr(model, "_init_weights", None)


def wrapping_eager_attention(block: nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """If the block uses eager attention: the context in which `wrapper(attend, layer, query, ...)` runs in its place.

    A layer asks a registry for its attention function in every call, and offers its own eager one as the default.
    """
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not any(map(_uses_eager_attention, block.children())):
        return nullcontext()
    registry = library.ALL_ATTENTION_FUNCTIONS
    look_up = registry.get_interface

    def get_interface(name: str, default: Callable[..., Any]) -> Any:
        if name == "eager":
            return partial(wrapper, default)
        return look_up(name, default)

    return replacing(vars(registry), get_interface=get_interface)


def _uses_eager_attention(layer: nn.Module) -> bool:
    config = getattr(layer, "config", None)
    return getattr(config, "_attn_implementation", None) == "eager"


def with_query_heads_per_key(layer: nn.Module, count: int) -> AbstractContextManager[None]:
    """The context in which eager attention repeats each head of keys and values so many times."""
    return replacing(vars(layer), num_key_value_groups=count)


def has_save_pretrained(module: nn.Module) -> bool:
    """Whether its class has that method, as the models of transformers, peft and diffusers do."""
    return callable(getattr(type(module), "save_pretrained", None))


def wrapping_save_pretrained(model: nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """The context in which `wrapper(save_pretrained, ...)` runs in the place of that method."""
    return replacing(vars(model), save_pretrained=partial(wrapper, model.save_pretrained))
