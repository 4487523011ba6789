"""Hugging Face's `peft`: LoRA on an output layer, and on the stacked weights of experts. Nothing here imports it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def is_lora_linear(module: nn.Module) -> bool:
    """Whether it adds LoRA to a linear layer that is not quantized."""
    return type(module).__name__ == "Linear" and type(module).__module__ == "peft.tuners.lora.layer"


def active_lora(layer: Any) -> list[tuple[nn.Module, nn.Module, nn.Module, float]] | None:
    """For each adapter that adds `B(A(dropout(x))) * scale`, those four. `None` if the layer does anything else."""
    if layer.disable_adapters or layer.merged:
        return None
    adapters = [name for name in layer.active_adapters if name in layer.lora_A]
    if any(name in layer.lora_variant or layer.lora_B[name].bias is not None for name in adapters):
        return None
    return [
        (layer.lora_dropout[name], layer.lora_A[name], layer.lora_B[name], layer.scaling[name]) for name in adapters
    ]


def is_parameter_wrapper(module: nn.Module) -> bool:
    """Whether it adds LoRA to one parameter of a layer. For several, such wrappers are nested."""
    return type(module).__name__ == "ParamWrapper" and type(module).__module__.startswith("peft.")


def innermost_layer(module: Any) -> nn.Module:
    """The layer inside those wrappers, or else the module."""
    while is_parameter_wrapper(module):
        module = module.base_layer
    layer: nn.Module = module
    return layer


def has_inputs_first(wrapper: Any) -> bool:
    """Whether the stacked weight has the shape `(experts, inputs, outputs)`, as peft takes it."""
    return not getattr(wrapper, "_did_swap_in_out_features", False)


def stacked_update(b: Tensor, a: Tensor, count: int, experts: range, inputs_first: bool) -> Tensor:
    """The product of LoRA's matrices for some of `count` experts, before its scale."""
    a = a.unflatten(0, (count, -1))[experts.start : experts.stop]
    b = b.unflatten(1, (-1, count))[..., experts.start : experts.stop]
    update = torch.einsum("ore,eri->eoi", b, a)
    return update.mT if inputs_first else update


def expert_updates(module: Any, experts: range) -> Iterator[tuple[str, Tensor]]:
    """The name of each stacked weight that the active adapters change, and what they add for these experts."""
    while is_parameter_wrapper(module):
        for adapter in module.active_adapters:
            if adapter in module.lora_A and not module.disable_adapters and not module.merged:
                b = module.lora_B[adapter].weight
                a = module.lora_A[adapter].weight
                update = stacked_update(b, a, module.num_experts, experts, has_inputs_first(module))
                yield module.parameter_name, update * module.scaling[adapter]
        module = module.base_layer
