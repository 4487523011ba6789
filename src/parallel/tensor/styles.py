"""The ways in which tensor parallelism splits a layer, and the layers that it can split."""

from collections.abc import Iterator, Mapping

from torch import nn

from ...errors import MisconfigurationException
from ...integrations.modules import parameter_dict, submodule_dict
from ...integrations.transformers import is_plain_linear, is_transposed_linear
from ...utils.messages import unknown_choice

COLUMNS = "colwise"
COLUMNS_GATHERED = "colwise_gather_output"
ROWS = "rowwise"
ROWS_SCATTERED = "rowwise_split_input"
VOCABULARY = "embedding_rowwise"
ON_PARTS = "replicated_with_grad_allreduce"
WHOLE = "replicate"
STYLES = (COLUMNS, COLUMNS_GATHERED, ROWS, ROWS_SCATTERED, VOCABULARY, ON_PARTS, WHOLE)

Plan = dict[nn.Module, str]
"""The style of each layer."""


def check_plan(plan: object) -> None:
    """Raise unless it maps patterns to styles."""
    if not isinstance(plan, Mapping) or not all(isinstance(pattern, str) for pattern in plan):
        raise MisconfigurationException(
            f"tensor_parallel_plan={plan!r} is not valid. Give a dict such as "
            "{'blocks.*.up': 'colwise', 'blocks.*.down': 'rowwise'}."
        )
    for pattern, style in plan.items():
        if style not in STYLES:
            raise unknown_choice(f"tensor_parallel_plan[{pattern!r}]", style, STYLES)


def split_dimension(layer: nn.Module, style: str | None, name: str) -> int | None:
    """Along which a layer's parameter of this name is cut, if it is."""
    output_dimension = 1 if is_transposed_linear(layer) else 0
    if style in (COLUMNS, COLUMNS_GATHERED, VOCABULARY):
        return {"weight": output_dimension, "in_proj_weight": 0, "bias": 0}.get(name)
    if style in (ROWS, ROWS_SCATTERED) and name == "weight":
        return 1 - output_dimension
    return None


def is_linear(layer: nn.Module) -> bool:
    """Whether it only multiplies by a dense matrix of its own, and adds a bias."""
    return (is_plain_linear(layer) or is_transposed_linear(layer)) and _has_dense_weight(layer)


def is_convolution(layer: nn.Module) -> bool:
    """Whether it is one of torch's, in which each output channel reads all input channels."""
    is_plain = type(layer).forward in (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)
    return is_plain and vars(layer)["groups"] == 1 and _has_dense_weight(layer)


def is_embedding(layer: nn.Module) -> bool:
    """Whether it is a table whose rows can lie on different ranks."""
    if not isinstance(layer, nn.Embedding):
        return False
    return not (layer.sparse or layer.max_norm or layer.scale_grad_by_freq) and _has_dense_weight(layer)


def _has_dense_weight(layer: nn.Module) -> bool:
    """A quantized weight is of another class, and a normalized one is no parameter."""
    return type(parameter_dict(layer).get("weight")) is nn.Parameter


def base_of(module: nn.Module) -> nn.Module:
    """The layer that `peft` has wrapped, or else the module."""
    parts = submodule_dict(module)
    base: nn.Module = parts.get("base_layer") or parts.get("original_module") or module
    return base


def features_of(module: nn.Module) -> tuple[int, int]:
    """The inputs and outputs of a linear layer, which `peft` may have wrapped."""
    base = base_of(module)
    outputs, inputs = parameter_dict(base)["weight"].shape
    if is_transposed_linear(base):
        return outputs, inputs
    return inputs, outputs


def can_split(module: nn.Module, style: str) -> bool:
    """Whether all that makes up the module can have this style."""
    return all(_takes(layer, style) for layer in _parts(module, style))


def plain_layers(module: nn.Module, style: str, name: str) -> Plan:
    """Those that make up a module of a plan, with their styles."""
    if style == WHOLE:
        return {}
    if style == ON_PARTS:
        return {layer: style for layer in module.modules() if parameter_dict(layer)}
    if not can_split(module, style):
        raise MisconfigurationException(
            f"{name} is a {type(module).__name__}, which cannot be split {style!r}. Tensor parallelism splits an "
            "nn.Linear, with or without plain LoRA, and the rows of a dense nn.Embedding. Give it the style "
            "'replicate' in tensor_parallel_plan."
        )
    return {layer: VOCABULARY if is_embedding(layer) else style for layer in _parts(module, style)}


def _parts(module: nn.Module, style: str) -> Iterator[nn.Module]:
    parts = submodule_dict(module)
    if "modules_to_save" in parts:
        yield from (parts["original_module"], *parts["modules_to_save"].values())
    elif parts.get("lora_A") and not getattr(module, "lora_variant", None) and is_linear(parts["base_layer"]):
        # Of B(A(x)), the matrix that meets the split features is split.
        halves = parts["lora_B" if style in (COLUMNS, COLUMNS_GATHERED) else "lora_A"]
        yield from (parts["base_layer"], *halves.children())
    else:
        yield module


def _takes(layer: nn.Module, style: str) -> bool:
    if is_embedding(layer):
        return style in (ROWS, VOCABULARY)
    if is_convolution(layer) or isinstance(layer, nn.MultiheadAttention):
        return style == COLUMNS_GATHERED
    return is_linear(layer) and style != VOCABULARY
