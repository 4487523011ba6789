"""Hugging Face's `peft`: LoRA on the stacked weights of experts. Nothing here imports it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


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
