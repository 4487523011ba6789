"""Finding the models that take a padding mask, and their blocks."""

import inspect
from dataclasses import dataclass

from torch import nn

from ...integrations.transformers import is_of_transformers, is_pretrained_model
from ..blocks import size_of, submodules_by_name


@dataclass(eq=False)
class Stack:
    """A model without its head.

    Attributes:
        blocks: By their names, in the order in which they run.
    """

    name: str
    model: nn.Module
    blocks: dict[nn.Module, str]


def pretrained_models(root: nn.Module) -> dict[nn.Module, str]:
    """Those of transformers, also the ones inside others."""
    modules = {type(root).__name__: root, **submodules_by_name(root)}
    return {module: name for name, module in modules.items() if is_pretrained_model(module)}


def find_stacks(root: nn.Module) -> list[Stack]:
    """Each has the largest list of blocks that lies in no other model inside it."""
    models = pretrained_models(root)
    names = {module: name for name, module in submodules_by_name(root).items()}
    stacks = []
    for model, name in models.items():
        if "attention_mask" not in inspect.signature(model.forward).parameters:
            continue
        inner_models = [each for each in model.modules() if each is not model and each in models]
        of_others = {module for each in inner_models for module in each.modules()}
        lists = [each for each in model.modules() if each not in of_others and _is_list_of_blocks(each)]
        if lists:
            blocks = max(lists, key=size_of)
            stacks.append(Stack(name, model, {block: names[block] for block in blocks.children()}))
    return stacks


def _is_list_of_blocks(module: nn.Module) -> bool:
    if not isinstance(module, nn.ModuleList) or not len(module):
        return False
    return all(is_of_transformers(block) and any(block.children()) for block in module)
