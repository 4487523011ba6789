"""The repeated blocks of a model, and which stage of a pipeline holds what."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ..errors import MisconfigurationException
from ..integrations.modules import submodule_dict
from ..utils.messages import nearest
from ..weights.state_dicts import clean_name

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

Blocks = dict[nn.Module, str]
"""The items of one list, in the order in which they run, with their names."""


def submodules_by_name(root: nn.Module) -> dict[str, nn.Module]:
    """By the names that a user writes, which lack the prefixes of wrappers. The outermost comes first."""
    modules: dict[str, nn.Module] = {}
    for path, module in root.named_modules():
        if path:
            modules.setdefault(clean_name(path), module)
    return modules


def is_within(name: str, outer: str) -> bool:
    """Whether a submodule's name is `outer`, or that of something inside it."""
    return name == outer or name.startswith(f"{outer}.")


def find_blocks(root: nn.Module, name: str | None, excluded: Collection[str] = ()) -> Blocks:
    """The items of the named list, or the one named module. Without a name, those of the largest list.

    Args:
        excluded: The submodules that have plans of their own, whose lists are passed over.
    """
    modules = submodules_by_name(root)
    if name is not None:
        if name not in modules:
            raise MisconfigurationException(
                f"blocks={name!r} is no submodule of {type(root).__name__}.{nearest(name, modules)}"
            )
        return _blocks_of(modules[name], name)

    candidates = {}
    for path, module in modules.items():
        if not any(is_within(path, other) or is_within(other, path) for other in excluded):
            candidates[path] = module
    name = _largest_list(candidates)
    if name is not None:
        return _blocks_of(modules[name], name)
    if excluded:
        raise MisconfigurationException(
            f"{type(root).__name__} has no repeated blocks outside of {', '.join(excluded)}. Leave the model that is "
            "trained out of submodule_plans: the strategy's own blocks and pipeline_cuts are its plan."
        )
    raise _no_blocks(type(root).__name__)


def find_blocks_within(root: nn.Module, submodule: str, name: str | None) -> Blocks:
    """As `find_blocks`, for a submodule that has a plan of its own."""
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
    return find_blocks(root, name)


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
        return is_repeated and _is_trained(container), _size(container)

    lists = [name for name, module in modules.items() if isinstance(module, _LISTS) and _items(module)]
    return max(lists, key=priority, default=None)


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
    return [(key, each) for key, each in submodule_dict(container).items() if each is not None and _size(each)]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _has_repeats(container: nn.Module) -> bool:
    kinds = [type(each) for _, each in _items(container) if any(True for _ in each.children())]
    return len(set(kinds)) < len(kinds)


@dataclass(eq=False)
class CutList:
    """One list of blocks, cut into a run of them for each stage.

    Attributes:
        starts: The index of each stage's first block.
        layers: The stage that runs each block, and each of the embeddings that belong to these blocks.
    """

    blocks: list[nn.Module]
    starts: list[int]
    layers: dict[nn.Module, int]

    def indices_on(self, stage: int) -> range:
        """Those of the blocks that a stage runs."""
        bounds = [*self.starts, len(self.blocks)]
        return range(bounds[stage], bounds[stage + 1])


def cut_into_stages(root: nn.Module, blocks: Blocks, count: int, cuts: Sequence[str] | None) -> CutList:
    """Start a stage at each of `cuts`, or else so that the largest stage is as small as it can be."""
    names = list(blocks.values())
    if len(blocks) < count:
        raise MisconfigurationException(
            f"{count} stages need as many blocks, but the model has only {names}. Lower pipeline_parallel_size, or "
            "name another list with blocks=."
        )
    embedding, output_layer = _embeddings_around(root, next(iter(blocks)))
    if cuts is not None:
        starts = _starts_at(cuts, names, count)
    else:
        sizes = [_size(block) for block in blocks]
        if embedding is not None:
            sizes[0] += _size(embedding)
        if output_layer is not None:
            sizes[-1] += _size(output_layer)
        starts = _balanced(sizes, count)

    cut = CutList(list(blocks), starts, layers={})
    for stage in range(count):
        for index in cut.indices_on(stage):
            cut.layers[cut.blocks[index]] = stage
    if embedding is not None:
        cut.layers[embedding] = 0
    if output_layer is not None:
        cut.layers[output_layer] = count - 1
    return cut


def _starts_at(cuts: Sequence[str], names: list[str], count: int) -> list[int]:
    starts = [0] + [names.index(cut) for cut in cuts if cut in names]
    if len(cuts) != count - 1 or len(starts) != count or starts != sorted(set(starts)):
        raise MisconfigurationException(
            f"pipeline_cuts={list(cuts)} is not valid. Name, in order, the first block of each stage after the "
            f"first: {count - 1} of {names[1]!r} to {names[-1]!r}."
        )
    return starts


def _embeddings_around(root: nn.Module, block: nn.Module) -> tuple[nn.Module | None, nn.Module | None]:
    """The input and the output embeddings, which only a Hugging Face model tells apart from its other layers."""
    for model in root.modules():
        if not hasattr(type(model), "get_output_embeddings") or block not in model.modules():
            continue
        try:
            embeddings = model.get_input_embeddings(), model.get_output_embeddings()  # type: ignore[operator]
        except NotImplementedError:
            continue
        if not getattr(model.config, "is_encoder_decoder", False):
            return embeddings
    return None, None


def _balanced(sizes: list[int], count: int) -> list[int]:
    """The starts of `count` runs of the sizes, with the least sum of squares."""
    sums = [0, *itertools.accumulate(sizes)]
    # costs[end] is the least cost of cutting sizes[:end] into as many runs as have been placed so far.
    costs = {end: sums[end] ** 2 for end in range(1, len(sums))}
    last_starts: list[dict[int, int]] = []
    for runs in range(2, count + 1):
        best: dict[int, tuple[int, int]] = {}
        # A later end never has an earlier last start, so each choice halves the search for the others.
        searches = [(runs, len(sizes), runs - 1, len(sizes) - 1)]
        while searches:
            first_end, last_end, earliest, latest = searches.pop()
            if first_end > last_end:
                continue
            end = (first_end + last_end) // 2
            starts = range(earliest, min(latest, end - 1) + 1)
            cost, start = min((costs[at] + (sums[end] - sums[at]) ** 2, at) for at in starts)
            best[end] = cost, start
            searches.append((first_end, end - 1, earliest, start))
            searches.append((end + 1, last_end, start, latest))
        costs = {end: cost for end, (cost, _) in best.items()}
        last_starts.append({end: start for end, (_, start) in best.items()})
    chosen = [len(sizes)]
    for by_end in reversed(last_starts):
        chosen.append(by_end[chosen[-1]])
    return [0, *reversed(chosen[1:])]


class Stages:
    """What each stage of a pipeline holds. All that is in none of the lists is on every stage.

    Attributes:
        lists: The model's own list of blocks, and then that of each submodule with a plan.
        names: Those of all submodules, for messages.
        layers: For each block, and each other layer that not all stages hold, the stage that runs it.
        positions: For each block, the index of its list and its index in that.
        holders: For each parameter and buffer, the stages that hold it.
    """

    def __init__(self, root: nn.Module, lists: list[CutList]) -> None:
        self.lists = lists
        self.count = len(lists[0].starts)
        self.names = {module: name for name, module in root.named_modules()}
        self.layers: dict[nn.Module, int] = {}
        self.positions: dict[nn.Module, tuple[int, int]] = {}
        for list_index, cut in enumerate(lists):
            self.layers.update(cut.layers)
            for index, block in enumerate(cut.blocks):
                self.positions[block] = list_index, index

        users: dict[Tensor, set[int]] = {}
        for tensor, stages in self._uses(root, range(self.count)):
            users.setdefault(tensor, set()).update(stages)
        self.holders = {tensor: tuple(sorted(stages)) for tensor, stages in users.items()}

    def _uses(self, module: nn.Module, stages: Sequence[int]) -> Iterator[tuple[Tensor, Sequence[int]]]:
        """Each tensor with the stages that run its layer. A tied one comes once for each of its layers."""
        if module in self.layers:
            stages = [self.layers[module]]
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            yield tensor, stages
        for child in module.children():
            yield from self._uses(child, stages)

    def blocks_on(self, stage: int) -> list[nn.Module]:
        """Those of all lists that a stage runs."""
        return [block for block in self.positions if self.layers[block] == stage]
