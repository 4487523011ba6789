"""Hugging Face's `transformers`: what its models declare about themselves, and patches of attention and saving.

Nothing here imports it. A module of any other kind declares nothing.
"""

import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .modules import parameter_dict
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


def is_of_transformers(module: nn.Module) -> bool:
    """Whether the library defines its class."""
    return any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__)


def is_pretrained_model(module: nn.Module) -> bool:
    """Whether it is one of the library's models, rather than a layer."""
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def declared_output_layer(module: Any) -> nn.Module | None:
    """That of a language model."""
    if not is_pretrained_model(module):
        return None
    try:
        layer: nn.Module | None = module.get_output_embeddings()
    except (NotImplementedError, AttributeError):
        return None
    return layer


def attention_kind(module: nn.Module) -> str | None:
    """Such as `"sdpa"` or `"eager"`, for a model or an attention layer."""
    return getattr(getattr(module, "config", None), "_attn_implementation", None)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether it computes what `nn.Linear` does. Falcon has a class of its own for that."""
    return type(layer).forward is nn.Linear.forward or (
        type(layer).__name__ == "FalconLinear" and is_of_transformers(layer)
    )


def is_transposed_linear(layer: nn.Module) -> bool:
    """Whether it is GPT-2's `Conv1D`, a linear layer whose weight has the shape `(inputs, outputs)`."""
    return type(layer) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_packed_experts(layer: nn.Module) -> bool:
    """Whether it stacks the weights of experts, and has one of the library's two ways of being called."""
    return is_of_transformers(layer) and ("has_gate" in vars(layer) or runs_every_expert(layer))


def runs_every_expert(layer: nn.Module) -> bool:
    """Llama 4 gives each expert all tokens, and no indices."""
    return type(layer).__name__ == "Llama4TextExperts"


def collected_outputs() -> dict[str, list[Any]]:
    """What the running model's hooks have recorded for its caller so far, such as its routers' logits."""
    for name in ("transformers.utils.output_capturing", "transformers.utils.generic"):
        collector = getattr(sys.modules.get(name), "_active_collector", None)
        if collector is not None:
            return {key: items for key, items in (collector.get() or {}).items() if isinstance(items, list)}
    return {}


def mark_cache_as_filled(cache: Any, block: nn.Module, hidden: Tensor) -> None:
    """For a block that runs elsewhere. A model reads its position from one layer's cache, which would stay empty."""
    index = next((each.layer_idx for each in block.modules() if hasattr(each, "layer_idx")), None)
    if not isinstance(index, int):
        return
    cache = getattr(cache, "self_attention_cache", cache)
    layers = getattr(cache, "layers", ())
    if index < len(layers) and not hasattr(layers[index], "update"):  # it has a recurrent state, and no keys
        return
    zeros = hidden.new_zeros(len(hidden), 1, hidden.size(1), 1)
    cache.update(zeros, zeros, index)


def outdated_key_patterns(model: nn.Module) -> Collection[str]:
    """Regular expressions for the tensors that older files hold and that the model no longer has."""
    patterns = list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
    if is_of_transformers(model):
        patterns += [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"]
    return patterns


def unsaved_keys(model: nn.Module) -> Collection[str]:
    """Those of its state dict that `save_pretrained` leaves out."""
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def tied_copies(model: nn.Module) -> Collection[str]:
    """Of the names of a tied weight, those that `save_pretrained` leaves out."""
    return getattr(model, "all_tied_weights_keys", None) or ()


def code_files(model: Any, config: Any) -> dict[str, str]:
    """The text of the Python files of a model that has brought its own code. `config` gets their names."""
    if not getattr(model, "_auto_class", None):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        for owner in (model, config):
            if getattr(owner, "_auto_class", None):
                sys.modules["transformers.dynamic_module_utils"].custom_object_save(owner, folder, config=config)
        return {file.name: file.read_text(encoding="utf-8") for file in Path(folder).glob("*.py")}


def layer_initialiser(model: nn.Module) -> Callable[[nn.Module], None] | None:
    """The method with which a pretrained model initialises any one of its layers."""
    if not hasattr(model, "save_pretrained"):
        return None
    return getattr(model, "_init_weights", None)


def wrapping_attention(wrapper: Callable[..., Any], kind: str | None = None) -> AbstractContextManager[None]:
    """The context in which `wrapper(attend, layer, query, ...)` runs in the place of attention, of one kind or of all.

    A layer asks a registry for its attention function in every call, and offers its own eager one as the default.
    """
    registry = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    look_up = registry.get_interface

    def get_interface(name: str, default: Callable[..., Any]) -> Any:
        attend = look_up(name, default)
        if kind is None or name == kind:
            return partial(wrapper, attend)
        return attend

    return replacing(vars(registry), get_interface=get_interface)


def wrapping_eager_attention(block: nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """The same for eager attention, if the block uses it."""
    if "transformers.modeling_utils" not in sys.modules or "eager" not in map(attention_kind, block.children()):
        return nullcontext()
    return wrapping_attention(wrapper, "eager")


def checkpoints_itself(block: nn.Module) -> bool:
    """Whether the library's own gradient checkpointing is on for it."""
    return bool(getattr(block, "gradient_checkpointing", False)) and "_gradient_checkpointing_func" in vars(block)


@contextmanager
def also_when_recomputed(block: nn.Module, context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Enter `context()`, and have the library's checkpointing enter it anew when it runs the block again.

    Some versions checkpoint the block's call, with its hooks, and others the `forward` of its class.
    """
    if not checkpoints_itself(block):
        with context():
            yield
        return
    checkpoint = vars(block)["_gradient_checkpointing_func"]

    def checkpointed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        contexts: list[AbstractContextManager[Any]] = [nullcontext()]  # the first run is inside it already

        def run(*args: Any, **kwargs: Any) -> Any:
            with contexts.pop() if contexts else context():
                return function(*args, **kwargs)

        return checkpoint(run, *args, **kwargs)

    with context(), replacing(vars(block), _gradient_checkpointing_func=checkpointed):
        yield


@contextmanager
def with_own_heads(layer: nn.Module, heads: slice, queries_per_key: int) -> Iterator[None]:
    """The context in which eager attention works on only these heads. Some have a learned sink each."""
    parameters = parameter_dict(layer)
    sinks = {"sinks": parameters["sinks"][heads]} if "sinks" in parameters else {}
    with replacing(vars(layer), num_key_value_groups=queries_per_key), replacing(parameters, **sinks):
        yield


def has_save_pretrained(module: nn.Module) -> bool:
    """Whether its class has that method, as the models of transformers, peft and diffusers do."""
    return callable(getattr(type(module), "save_pretrained", None))


def wrapping_save_pretrained(model: nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """The context in which `wrapper(save_pretrained, ...)` runs in the place of that method."""
    return replacing(vars(model), save_pretrained=partial(wrapper, model.save_pretrained))
