"""Which layers tensor parallelism splits, and how: the plans of the user and of Hugging Face models."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ...errors import MisconfigurationException
from ...integrations.modules import parameter_dict, submodule_dict
from ...integrations.transformers import declared_tensor_parallel_plan
from ...utils.messages import nearest, unknown_choice
from ...weights.state_dicts import clean_name

COLUMNS = "colwise"
COLUMNS_GATHERED = "colwise_gather_output"
ROWS = "rowwise"
ROWS_SCATTERED = "rowwise_split_input"
VOCABULARY = "embedding_rowwise"
ON_PARTS = "replicated_with_grad_allreduce"
WHOLE = "replicate"
STYLES = (COLUMNS, COLUMNS_GATHERED, ROWS, ROWS_SCATTERED, VOCABULARY, ON_PARTS, WHOLE)
_OLDER_NAMES = {"colwise_rep": COLUMNS_GATHERED, "rowwise_rep": ROWS_SCATTERED}  # in models with their own code

Plan = dict[nn.Module, str]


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


def read_plan(root: nn.Module, given: Mapping[str, str] | None, size: int) -> Plan:
    """The style of each layer that is split `size` ways. The user's plans outrank those that libraries bring."""
    names = {module: clean_name(name) for name, module in root.named_modules()}
    plan: Plan = {}
    for model in names:
        plan |= _of_library(model)
    own = [(model, getattr(model, "tensor_parallel_plan", None)) for model in reversed(names)]
    for model, patterns in [*own, (root, given)]:
        if patterns is not None:
            check_plan(patterns)
            plan |= dict(_matches(model, patterns, must_match=True))
    plan = {layer: kind for module, style in plan.items() for layer, kind in _layers(module, style, names[module])}
    if not plan:
        raise MisconfigurationException(
            f"No parameter is sharded, as {type(root).__name__} has no plan for tensor parallelism. Give it one, as in "
            "tensor_parallel_plan = {'blocks.*.up': 'colwise', 'blocks.*.down': 'rowwise'}; or call "
            "parallelize_module in configure_model, with self.device_mesh['tensor_parallel']."
        )
    _check_sizes(root, plan, names, size)
    _check_ties(plan, names)
    return plan


def split_dimension(style: str | None, name: str) -> int | None:
    """Along which a layer's parameter of this name is cut, if it is."""
    if style in (COLUMNS, COLUMNS_GATHERED, VOCABULARY):
        return 0 if name in ("weight", "bias") else None
    if style in (ROWS, ROWS_SCATTERED) and name == "weight":
        return 1
    return None


def _of_library(model: nn.Module) -> Plan:
    patterns = declared_tensor_parallel_plan(model)
    if not patterns:
        return {}
    styles = {pattern: _OLDER_NAMES.get(style, style) for pattern, style in patterns.items()}
    plan = {layer: style for layer, style in _matches(model, styles) if style in STYLES}
    # A pair of which one half cannot be split, as with packed experts, stays whole.
    for parent in model.modules():
        if len({plan.get(child) for child in parent.children()} & {COLUMNS, ROWS}) == 1:
            plan = {layer: style for layer, style in plan.items() if layer not in set(parent.children())}
    try:
        table = model.get_input_embeddings()  # type: ignore[operator]
    except NotImplementedError:
        return plan
    if isinstance(table, nn.Embedding) and _can_split(table):
        plan[table] = VOCABULARY
    return plan


def _matches(model: nn.Module, plan: Mapping[str, str], must_match: bool = False) -> Iterator[tuple[nn.Module, str]]:
    layers = {clean_name(name): layer for name, layer in model.named_modules(remove_duplicate=False)}
    for pattern, style in plan.items():
        parts = pattern.split(".")
        found = [name for name in layers if name.count(".") + 1 == len(parts)]
        found = [name for name in found if all(map(fnmatchcase, name.split("."), parts))]
        if must_match and not found:
            raise MisconfigurationException(
                f"{pattern!r} in tensor_parallel_plan matches no submodule of {type(model).__name__}."
                f"{nearest(pattern, layers)} A * stands for one part of a name."
            )
        yield from ((layers[name], style) for name in found)


def _layers(module: nn.Module, style: str, name: str) -> Iterator[tuple[nn.Module, str]]:
    """The plain layers that make up one of a plan, which `peft` may have wrapped."""
    parts = submodule_dict(module)
    if style == WHOLE:
        return
    if style == ON_PARTS:
        yield from ((each, style) for each in module.modules() if parameter_dict(each))
    elif "modules_to_save" in parts:
        for each in (parts["original_module"], *parts["modules_to_save"].values()):
            yield from _layers(each, style, name)
    elif _is_plain_lora(module):
        # Of B(A(x)), the matrix that meets the split features is split.
        halves = parts["lora_B" if style in (COLUMNS, COLUMNS_GATHERED) else "lora_A"]
        for each in (parts["base_layer"], *halves.children()):
            yield from _layers(each, style, name)
    elif isinstance(module, nn.Embedding) and style in (ROWS, VOCABULARY) and _can_split(module):
        yield module, VOCABULARY
    elif type(module).forward is nn.Linear.forward and "weight" in parameter_dict(module) and style != VOCABULARY:
        yield module, style
    else:
        raise MisconfigurationException(
            f"{name} is a {type(module).__name__}, which cannot be split {style!r}. Tensor parallelism splits an "
            "nn.Linear, with or without plain LoRA, and the rows of a dense nn.Embedding. Give it and the layers that "
            "pair with it the style 'replicate' in tensor_parallel_plan."
        )


def _is_plain_lora(module: nn.Module) -> bool:
    return bool(submodule_dict(module).get("lora_A")) and not getattr(module, "lora_variant", None)


def _can_split(table: nn.Embedding) -> bool:
    return not (table.sparse or table.max_norm or table.scale_grad_by_freq) and "weight" in parameter_dict(table)


def _check_sizes(root: nn.Module, plan: Plan, names: dict[nn.Module, str], size: int) -> None:
    head_sizes = {inner: getattr(each, "head_dim", None) for each in root.modules() for inner in each.children()}
    for layer, style in plan.items():
        if style not in (COLUMNS, ROWS):
            continue
        features: Any = layer.out_features if style == COLUMNS else layer.in_features
        head = head_sizes.get(layer)
        if type(head) is int and not features % head:
            count = features // head
            what = "heads"
        else:
            count = features
            what = "features"
        if count % size:
            raise MisconfigurationException(
                f"{names[layer]} has {count} {what}, which do not divide between {size} tensor-parallel ranks. Choose "
                f"a tensor_parallel_size that divides {count}, or give the layer and those that pair with it the "
                f"styles {COLUMNS_GATHERED!r} and {ROWS_SCATTERED!r} in tensor_parallel_plan."
            )


def _check_ties(plan: Plan, names: dict[nn.Module, str]) -> None:
    first: dict[nn.Parameter, tuple[str, int | None]] = {}
    for layer, path in names.items():
        for name, parameter in layer.named_parameters(recurse=False):
            own = f"{path}.{name}", split_dimension(plan.get(layer), name)
            if (other := first.setdefault(parameter, own))[1] != own[1]:
                raise MisconfigurationException(
                    f"{other[0]} and {own[0]} are one tensor, but tensor_parallel_plan does not split them alike. Give "
                    f"an embedding the style {ROWS!r} and its output layer {COLUMNS_GATHERED!r}, or both {WHOLE!r}."
                )
