"""Finding submodules by name, and the lists of a model's repeated blocks."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from torch import nn

from ..errors import MisconfigurationException
from ..integrations.modules import submodule_dict
from ..integrations.transformers import has_save_pretrained
from ..utils.messages import nearest
from ..weights.state_dicts import clean_name

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_SMALLEST_SHARE = 0.02
"""Beside the largest list. A smaller one, as of several heads, gains little from being cut."""

Blocks = dict[nn.Module, str]
"""The items of one list, in the order in which they run, with their names."""


def submodules_by_name(root: nn.Module) -> dict[str, nn.Module]:
    """By the names that a user writes, which lack the prefixes of wrappers. The outermost comes first."""
    modules: dict[str, nn.Module] = {}
    for path, module in root.named_modules():
        if path:
            modules.setdefault(clean_name(path), module)
    return modules


def matching(root: nn.Module, pattern: str, must_match_for: str | None = None) -> list[nn.Module]:
    """The submodules whose names match. A `*` stands for one part of a name.

    Args:
        must_match_for: The argument to name in an error, if there are none.
    """
    modules = {clean_name(name): module for name, module in root.named_modules(remove_duplicate=False)}
    parts = pattern.split(".")
    names = [name for name in modules if name.count(".") + 1 == len(parts)]
    names = [name for name in names if all(map(fnmatchcase, name.split("."), parts))]
    if must_match_for is not None and not names:
        raise MisconfigurationException(
            f"{pattern!r} in {must_match_for} matches no submodule of {type(root).__name__}."
            f"{nearest(pattern, modules)} A * stands for one part of a name."
        )
    return [modules[name] for name in names]


def is_within(name: str, outer: str) -> bool:
    """Whether a submodule's name is `outer`, or that of something inside it."""
    return name == outer or name.startswith(f"{outer}.")


def named_blocks(root: nn.Module, name: str) -> Blocks:
    """The items of the named list, or the one named module."""
    modules = submodules_by_name(root)
    if name not in modules:
        raise MisconfigurationException(
            f"blocks={name!r} is no submodule of {type(root).__name__}.{nearest(name, modules)}"
        )
    return _blocks_of(modules[name], name)


def find_lists(root: nn.Module, names: Sequence[str] | None, excluded: Collection[str] = ()) -> list[Blocks]:
    """The named lists; or else the largest and the model's other lists, in the order in which they seem to run.

    Args:
        excluded: The submodules that have plans of their own, whose lists are passed over.
    """
    if names is not None:
        return [named_blocks(root, name) for name in names]
    candidates = {}
    for path, module in submodules_by_name(root).items():
        if not any(is_within(path, other) or is_within(other, path) for other in excluded):
            candidates[path] = module
    largest = _largest_list(candidates)
    if largest is None and excluded:
        raise MisconfigurationException(
            f"{type(root).__name__} has no repeated blocks outside of {', '.join(excluded)}. Leave the model that is "
            "trained out of submodule_plans: the strategy's own blocks and pipeline_cuts are its plan."
        )
    if largest is None:
        raise _no_blocks(type(root).__name__)
    chosen = _with_companions(candidates, largest)
    return [_blocks_of(candidates[name], name) for name in sorted(chosen, key=_turn_of)]


def _with_companions(modules: dict[str, nn.Module], largest: str) -> list[str]:
    """The large lists of blocks that are trained, or that share a pretrained model with the largest."""
    pretrained = [name for name, module in modules.items() if has_save_pretrained(module) and is_within(largest, name)]
    # A block must lie in only one of the lists.
    taken = set(modules[largest].modules())
    # A list with a frozen copy stays whole, as that copy, an average of its weights, is updated from them.
    frozen = [each for each in modules.values() if isinstance(each, _LISTS) and not _is_trained(each)]
    frozen_shapes = [_shapes(each) for each in frozen]
    chosen = []
    for name, module in modules.items():
        if name == largest:
            chosen.append(name)
        elif isinstance(module, nn.ModuleList | nn.Sequential) and taken.isdisjoint(module.modules()):
            items = [item for _, item in _items(module)]
            has_blocks = len(set(items)) == len(items) > 1 and all(map(_is_block, items))
            if _is_trained(module):
                belongs = _shapes(module) not in frozen_shapes
            else:
                belongs = any(is_within(name, outer) for outer in pretrained)
            if has_blocks and belongs and size_of(module) >= _SMALLEST_SHARE * size_of(modules[largest]):
                taken.update(module.modules())
                chosen.append(name)
    return chosen


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(parameter.shape) for parameter in module.parameters()]


def _is_block(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and any(map(size_of, module.children()))


def _turn_of(name: str) -> tuple[bool, ...]:
    """Lists run in the order of their definition, but for what these usual names tell."""
    is_tower = any(word in name for word in ("vision", "visual", "image", "audio"))
    return "decoder" in name, not is_tower, "up_blocks" in name


def largest_and_counterpart(lists: list[Blocks]) -> list[Blocks]:
    """The largest of the lists and, if it is an encoder's or a decoder's, the other of those two."""

    def name_of(blocks: Blocks) -> str:
        return next(iter(blocks.values())).rpartition(".")[0].replace("decoder", "encoder")

    largest = max(lists, key=lambda blocks: (any(map(_is_trained, blocks)), sum(map(size_of, blocks))))
    return [blocks for blocks in lists if name_of(blocks) == name_of(largest)]


def find_blocks_within(root: nn.Module, submodule: str, name: str | None) -> Blocks:
    """The named list of a submodule that has a plan of its own, or else its largest."""
    modules = submodules_by_name(root)
    if submodule not in modules:
        raise MisconfigurationException(
            f"submodule_plans names {submodule!r}, which is no submodule of {type(root).__name__}."
            f"{nearest(submodule, modules)}"
        )
    if name is None:
        name = _largest_list({path: module for path, module in modules.items() if is_within(path, submodule)})
    if name is None:
        raise _no_blocks(submodule)
    return named_blocks(root, name)


def frozen_lists(root: nn.Module, cut: Collection[nn.Module]) -> list[str]:
    """The names of the outermost frozen lists of repeated blocks that have nothing of the blocks in `cut`."""
    taken = {layer for block in cut for layer in block.modules()}
    names: list[str] = []
    for name, module in submodules_by_name(root).items():
        if not isinstance(module, _LISTS) or not _has_repeats(module) or _is_trained(module):
            continue
        if taken.isdisjoint(module.modules()) and not any(is_within(name, outer) for outer in names):
            names.append(name)
    return names


def _no_blocks(owner: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"{owner} has no repeated blocks to split. Put them into an nn.ModuleList or an nn.Sequential, in the order "
        "in which they run."
    )


def _largest_list(modules: dict[str, nn.Module]) -> str | None:
    """Repeated blocks that are trained come first, so that a student is chosen and not its larger teacher."""

    def priority(name: str) -> tuple[bool, int]:
        container = modules[name]
        is_repeated = not isinstance(container, nn.ModuleDict) and _has_repeats(container)
        return is_repeated and _is_trained(container), size_of(container)

    lists = [name for name, module in modules.items() if isinstance(module, _LISTS) and _items(module)]
    largest = max(lists, key=priority, default=None)
    if largest is None:
        return None
    # The blocks of a U-Net are of several classes, and have lists inside that run in turn.
    for name in lists:
        outer = modules[name]
        if isinstance(outer, nn.ModuleList) and is_within(largest, name) and any(map(_has_several_lists, outer)):
            return name
    return largest


def _has_several_lists(block: nn.Module | None) -> bool:
    return block is not None and sum(isinstance(child, nn.ModuleList) for child in block.children()) > 1


def _blocks_of(container: nn.Module, name: str) -> Blocks:
    items = _items(container)
    if not isinstance(container, _LISTS) or not items:
        return {container: name}
    blocks = {block: f"{name}.{key}" for key, block in items}
    if len(blocks) < len(items):
        raise MisconfigurationException(
            f"{name} holds one block several times, so that it would run twice in a step. Use strategy='fsdp'."
        )
    return blocks


def _items(container: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(key, each) for key, each in submodule_dict(container).items() if each is not None and size_of(each)]


def size_of(module: nn.Module) -> int:
    """The numbers in its parameters."""
    return sum(parameter.numel() for parameter in module.parameters())


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _has_repeats(container: nn.Module) -> bool:
    kinds = [type(each) for _, each in _items(container) if any(True for _ in each.children())]
    return len(set(kinds)) < len(kinds)
