"""The repeated blocks of a model, and which stage of a pipeline holds what."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor, nn

from ..errors import MisconfigurationException
from ..utils.messages import nearest
from ..weights.state_dicts import clean_name

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(root: nn.Module, name: str | None) -> dict[nn.Module, str]:
    """The blocks in order, with their names: the items of the named list or of the largest, or one named module."""
    modules = {clean_name(path): module for path, module in reversed(list(root.named_modules())) if path}
    if name is not None and name not in modules:
        raise MisconfigurationException(
            f"blocks={name!r} is no submodule of {type(root).__name__}.{nearest(name, modules)}"
        )
    if name is None:
        lists = [path for path, each in modules.items() if isinstance(each, _LISTS) and _items(each)]
        if not lists:
            raise MisconfigurationException(
                f"{type(root).__name__} has no repeated blocks to split. Put them into an nn.ModuleList or an "
                "nn.Sequential, in the order in which they run."
            )
        name = max(reversed(lists), key=lambda path: _rank_as_blocks(modules[path]))
    items = [(block, f"{name}.{key}") for key, block in _items(modules[name])]
    if not isinstance(modules[name], _LISTS) or not items:
        return {modules[name]: name}
    if len(dict(items)) < len(items):
        raise MisconfigurationException(
            f"{name} holds one block several times, so that it would run twice in a step. Use strategy='fsdp'."
        )
    return dict(items)


def _items(container: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(key, each) for key, each in container._modules.items() if each is not None and _size(each)]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _rank_as_blocks(container: nn.Module) -> tuple[bool, int]:
    """A student comes before its teacher."""
    is_most = any(each.requires_grad for each in container.parameters())
    return is_most and not isinstance(container, nn.ModuleDict) and _has_repeats(container), _size(container)


def _has_repeats(container: nn.Module) -> bool:
    kinds = [type(each) for _, each in _items(container) if any(True for _ in each.children())]
    return len(set(kinds)) < len(kinds)


@dataclass
class Stages:
    """What each stage of a pipeline holds. The rest of the model is on all of them.

    Attributes:
        blocks: The blocks in order, with their names.
        starts: The index of each stage's first block.
        layers: For each block, and each other layer that not all stages hold, the stage that runs it.
        holders: The stages that hold a tensor of those layers.
    """

    blocks: dict[nn.Module, str]
    starts: list[int]
    layers: dict[nn.Module, int]
    holders: dict[Tensor, tuple[int, ...]]


def cut_into_stages(root: nn.Module, blocks: dict[nn.Module, str], count: int, cuts: Sequence[str] | None) -> Stages:
    """Start a stage at each of `cuts`, or else so that the largest stage is as small as it can be."""
    names = list(blocks.values())
    if len(blocks) < count:
        raise MisconfigurationException(
            f"{count} stages need as many blocks, but the model has only {names}. Lower pipeline_parallel_size, or "
            "name another list with blocks=."
        )
    first, last = _ends(root, next(iter(blocks)))
    if cuts is None:
        sizes = list(map(_size, blocks))
        sizes[0] += sum(map(_size, first))
        sizes[-1] += sum(map(_size, last))
        starts = _balanced(sizes, count)
    else:
        starts = [0, *(names.index(cut) if cut in names else 0 for cut in cuts)]
        if len(starts) != count or starts != sorted(set(starts)):
            raise MisconfigurationException(
                f"pipeline_cuts={list(cuts)} is not valid. Name, in order, the first block of each stage after the "
                f"first: {count - 1} of {names[1]!r} to {names[-1]!r}."
            )
    layers = {block: sum(start <= index for start in starts) - 1 for index, block in enumerate(blocks)}
    layers |= dict.fromkeys(first, 0) | dict.fromkeys(last, count - 1)
    users: dict[Tensor, set[int]] = {}
    for tensor, stage in _tensors(root, layers, None):
        users.setdefault(tensor, set()).update(range(count) if stage is None else [stage])
    return Stages(blocks, starts, layers, {tensor: tuple(sorted(stages)) for tensor, stages in users.items()})


def _ends(root: nn.Module, block: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """The input and the output embeddings, which only a Hugging Face model tells apart from its other layers."""
    for model in root.modules():
        if hasattr(type(model), "get_output_embeddings") and any(each is block for each in model.modules()):
            with suppress(NotImplementedError):
                ends = model.get_input_embeddings(), model.get_output_embeddings()  # type: ignore[operator]
                if not getattr(model.config, "is_encoder_decoder", False):
                    return [each for each in ends[:1] if each is not None], [
                        each for each in ends[1:] if each is not None
                    ]
    return [], []


def _tensors(module: nn.Module, layers: dict[nn.Module, int], stage: int | None) -> Iterator[tuple[Tensor, int | None]]:
    stage = layers.get(module, stage)
    yield from ((each, stage) for each in (*module.parameters(recurse=False), *module.buffers(recurse=False)))
    for child in module.children():
        yield from _tensors(child, layers, stage)


def _balanced(sizes: list[int], count: int) -> list[int]:
    """The starts of `count` runs of the sizes, with the least sum of squares."""
    sums = [0, *itertools.accumulate(sizes)]
    costs = {end: sums[end] ** 2 for end in range(1, len(sums))}  # of the best runs so far that stop at `end`
    last_starts = []
    for runs in range(2, count + 1):
        best = {}
        # A later end never has an earlier last start, so each choice halves the search for the others.
        searches = [(runs, len(sizes), runs - 1, len(sizes) - 1)]
        while searches:
            first_end, last_end, earliest, latest = searches.pop()
            if first_end <= last_end:
                end = (first_end + last_end) // 2
                starts = range(earliest, min(latest, end - 1) + 1)
                best[end] = min((costs[at] + (sums[end] - sums[at]) ** 2, at) for at in starts)
                searches += [(first_end, end - 1, earliest, best[end][1]), (end + 1, last_end, best[end][1], latest)]
        costs = {end: cost for end, (cost, _) in best.items()}
        last_starts.append({end: start for end, (_, start) in best.items()})
    chosen = [len(sizes)]
    for by_end in reversed(last_starts):
        chosen.append(by_end[chosen[-1]])
    return [0, *reversed(chosen[1:])]
