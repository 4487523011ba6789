"""Guessing a tensor-parallel plan from the shapes and names of the layers.

A wrong guess costs time and nothing else: a pair that does not give the full layers' result gathers its features.
"""

import re
from collections.abc import Collection

from torch import nn

from ...integrations.modules import parameter_dict
from .features import head_size_of
from .styles import (
    COLUMNS,
    COLUMNS_GATHERED,
    ON_PARTS,
    ROWS,
    VOCABULARY,
    Plan,
    base_of,
    can_split,
    features_of,
    is_embedding,
    is_linear,
)

# The shapes alone do not tell the square matrices of attention apart.
_OPENS = re.compile(r"^(w|to_|add_)?[qkv]{1,3}(_|$)|query|key|value|gate|^up|^in_|c_attn")
_CLOSES = re.compile(r"^w?o(_|$)|out|down|^c?_?proj$|^dense$|^fc2$")
_OF_POSITIONS = re.compile(r"pos|^rel|^wpe$")

_SMALLEST_SHARE = 1 / 16
"""A layer without a partner has to gather its output, which pays only if it is that large beside the largest."""


def infer_plan(root: nn.Module, known: Plan, boundaries: set[nn.Module], excluded: Collection[nn.Module]) -> Plan:
    """Styles for the layers that `known` leaves open."""
    plan: Plan = {}
    singles: list[nn.Module] = []

    def visit(module: nn.Module, name: str) -> dict[nn.Module, str]:
        """Pairs the linear layers inside the module, and returns the rest with their names."""
        if module in known or module in excluded or module in plan:
            return {}
        if is_linear(base_of(module)):
            return {module: name} if can_split(module, COLUMNS) else {}
        if base_of(module) is not module:  # peft has wrapped a layer of another kind
            return {}
        if can_split(module, COLUMNS_GATHERED) or (is_embedding(module) and _only_looks_up(module, name)):
            singles.append(module)

        unpaired: dict[nn.Module, str] = {}
        for child_name, child in module.named_children():
            # A layer in a list goes by the list's name.
            unpaired |= visit(child, name if child_name.isdigit() else child_name)
        if module is not root and type(module).forward is not nn.Module.forward:
            plan.update(_pairs_in(module, unpaired))
        unpaired = {layer: layer_name for layer, layer_name in unpaired.items() if layer not in plan}
        if module is root or not boundaries.isdisjoint((module, *module.children())):
            singles.extend(unpaired)
            return {}
        return unpaired

    visit(root, "")
    sizes = [_size(each) for each in (*known, *plan, *singles) if not is_embedding(base_of(each))]
    for module in singles:
        if _size(module) >= _SMALLEST_SHARE * max(sizes, default=0):
            plan[module] = VOCABULARY if is_embedding(module) else COLUMNS_GATHERED
    return plan


def _only_looks_up(table: nn.Module, name: str) -> bool:
    """A table of positions is often read whole, and a subclass may take a mask or a length."""
    return type(table).forward is nn.Embedding.forward and not _OF_POSITIONS.search(name)


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in parameter_dict(base_of(module)).values() if each is not None)


def _pairs_in(owner: nn.Module, layers: dict[nn.Module, str]) -> Plan:
    """In the order of their definition: some layers that lead from the model's width, and one that leads back to it."""
    if len(layers) < 2:
        return {}
    width, _ = features_of(next(iter(layers)))
    plan: Plan = {}
    waiting: dict[nn.Module, str] = {}
    inner_width = None
    for layer, name in layers.items():
        inputs, outputs = features_of(layer)
        if outputs != width or not _closes(layer, name, waiting):
            waiting[layer] = name
            continue
        partners = [each for each, own_name in waiting.items() if _leads_to(each, own_name, width, inputs)]
        if partners or inputs == inner_width:  # joint attention has an output layer for each of its sequences
            plan |= dict.fromkeys(partners, COLUMNS)
            plan[layer] = ROWS
            inner_width = inputs
            waiting = {}
    for layer in waiting:
        if features_of(layer) == (width, inner_width):  # as the third matrix of a gated MLP
            plan[layer] = COLUMNS

    head_size = head_size_of([owner], inner_width) if inner_width else None
    if head_size != width:
        for child in owner.children():
            if [each.shape for each in child.parameters()][:1] == [(head_size,)]:  # a norm of queries or keys
                plan[child] = ON_PARTS
    return plan


def _closes(layer: nn.Module, name: str, before: dict[nn.Module, str]) -> bool:
    if _OPENS.search(name):
        return False
    inputs, outputs = features_of(layer)
    follows_attention = len(before) >= 3 or any(features_of(each)[1] > outputs for each in before)
    return inputs != outputs or bool(_CLOSES.search(name)) or follows_attention


def _leads_to(layer: nn.Module, name: str, width: int, inner_width: int) -> bool:
    inputs, outputs = features_of(layer)
    if _OPENS.search(name) and name != "gate":  # which may be a router
        return True
    return inputs == width and outputs % inner_width == 0
