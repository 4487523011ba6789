"""Which layers tensor parallelism splits: the user's plans, those of Hugging Face models, and what is inferred."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from ...errors import MisconfigurationException
from ...integrations.transformers import declared_tensor_parallel_plan
from ...weights.state_dicts import clean_name
from ..blocks import matching
from ..collectives import shard_sizes
from .inference import infer_plan
from .styles import (
    COLUMNS,
    COLUMNS_GATHERED,
    ON_PARTS,
    ROWS,
    ROWS_SCATTERED,
    VOCABULARY,
    WHOLE,
    Plan,
    can_split,
    check_plan,
    is_embedding,
    plain_layers,
    split_dimension,
)

# transformers gathers around the layers that it cannot keep split, such as fused ones. Fulmen tries them first.
_OF_TRANSFORMERS = {
    **dict.fromkeys((COLUMNS, COLUMNS_GATHERED, "colwise_rep", "packed_colwise"), COLUMNS),
    **dict.fromkeys((ROWS, ROWS_SCATTERED, "rowwise_rep"), ROWS),
    ON_PARTS: ON_PARTS,
}


def read_plan(
    root: nn.Module,
    given: Mapping[str, str] | None,
    size: int,
    boundaries: set[nn.Module],
    excluded: Collection[nn.Module],
) -> Plan:
    """The style of each module that is split. One that `peft` has wrapped stands for its parts.

    Args:
        size: Between how many ranks.
        boundaries: The modules whose inputs and outputs have to be full tensors.
        excluded: The modules that are split in another way.
    """
    of_user = _of_user(root, given)
    decided = {inner for module in (*of_user, *excluded) for inner in module.modules()}
    plan: Plan = {}
    for model in root.modules():
        plan |= {module: style for module, style in _of_library(model).items() if module not in decided}
    plan |= of_user
    plan |= infer_plan(root, plan, boundaries, excluded)
    plan = {module: style for module, style in plan.items() if module in of_user or _reaches_all(module, style, size)}
    _untie(root, plan, fixed=of_user)
    return {module: style for module, style in plan.items() if style != WHOLE}


def styles_of_layers(root: nn.Module, plan: Plan) -> Plan:
    """The plan for the plain layers that hold the weights."""
    layers: Plan = {}
    for name, module in root.named_modules():
        if module in plan:
            layers |= plain_layers(module, plan[module], clean_name(name))
    return layers


def _of_user(root: nn.Module, given: Mapping[str, str] | None) -> Plan:
    """An outer module's plan outranks an inner one's, and the strategy's outranks all."""
    plans = [(model, getattr(model, "tensor_parallel_plan", None)) for model in reversed(list(root.modules()))]
    plan: Plan = {}
    for model, patterns in [*plans, (root, given)]:
        if patterns is not None:
            check_plan(patterns)
            for pattern, style in patterns.items():
                plan |= dict.fromkeys(matching(model, pattern, must_match_for="tensor_parallel_plan"), style)
    return plan


def _of_library(model: nn.Module) -> Plan:
    plan: Plan = {}
    for pattern, declared in declared_tensor_parallel_plan(model).items():
        style = _OF_TRANSFORMERS.get(declared)
        if style is not None:
            for module in matching(model, pattern):
                if style == ON_PARTS or can_split(module, style):
                    plan[module] = style
    if hasattr(type(model), "get_input_embeddings"):
        try:
            table = model.get_input_embeddings()  # type: ignore[operator]
        except (NotImplementedError, AttributeError):
            return plan
        if is_embedding(table):
            plan[table] = VOCABULARY
    return plan


def _reaches_all(module: nn.Module, style: str, size: int) -> bool:
    """Whether every rank would get a part of each weight. FSDP cannot shard an empty one."""
    for layer, layer_style in plain_layers(module, style, "").items():
        for name, parameter in layer.named_parameters(recurse=False):
            dimension = split_dimension(layer, layer_style, name)
            if dimension is not None and not all(shard_sizes(parameter.size(dimension), size)):
                return False
    return True


def _untie(root: nn.Module, plan: Plan, fixed: Plan) -> None:
    """A tensor that several layers share is cut alike for all of them, or else stays whole."""
    names = {module: clean_name(name) for name, module in root.named_modules()}
    users: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for layer in names:
        for name, parameter in layer.named_parameters(recurse=False):
            users[parameter].append((layer, name))
    tied = [slots for slots in users.values() if len(slots) > 1]

    while True:
        styles = styles_of_layers(root, plan)
        unlike = [slots for slots in tied if len({split_dimension(at, styles.get(at), key) for at, key in slots}) > 1]
        if not unlike:
            return
        layers = {layer for layer, _ in unlike[0]}
        dropped = [module for module in plan if module not in fixed and not layers.isdisjoint(module.modules())]
        if not dropped:
            by_dimension = {split_dimension(at, styles.get(at), key): f"{names[at]}.{key}" for at, key in unlike[0]}
            first, second, *_ = by_dimension.values()
            raise MisconfigurationException(
                f"{first} and {second} are one tensor, but tensor_parallel_plan does not split them alike. Give an "
                f"embedding the style {ROWS!r} and its output layer {COLUMNS_GATHERED!r}, or both {WHOLE!r}."
            )
        for module in dropped:
            del plan[module]
