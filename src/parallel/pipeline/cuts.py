"""Which stage of a pipeline holds and runs what."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ...errors import MisconfigurationException
from ..blocks import Blocks, size_of

Position = tuple[int, int]
"""The index of a block's list, and its index in that."""


@dataclass(eq=False)
class CutList:
    """One list of blocks, cut into a run of them for each stage. A run may be empty.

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


def cut_into_stages(root: nn.Module, lists: list[Blocks], count: int, cuts: Sequence[str] | None) -> list[CutList]:
    """Cut lists that run one after the other: at `cuts`, or else so that the largest stage is as small as it can be."""
    blocks = [block for each in lists for block in each]
    names = [name for each in lists for name in each.values()]
    if len(blocks) < count:
        raise MisconfigurationException(
            f"{count} stages need as many blocks, but the model has only {names}. Lower pipeline_parallel_size, or "
            "name another list with blocks=."
        )
    embedding, output_layer = _embeddings_around(root, blocks[-1])
    if len(lists) > 1:
        embedding = None  # the code between the lists may read its output, on any stage
    if cuts is not None:
        starts = _starts_at(cuts, names, count)
    else:
        sizes = [size_of(block) for block in blocks]
        if embedding is not None:
            sizes[0] += size_of(embedding)
        if output_layer is not None:
            sizes[-1] += size_of(output_layer)
        starts = _balanced(sizes, count)

    cut_lists = []
    offset = 0
    for each in lists:
        own_starts = [min(max(start - offset, 0), len(each)) for start in starts]
        stages = {block: bisect.bisect_right(starts, offset + index) - 1 for index, block in enumerate(each)}
        cut_lists.append(CutList(list(each), own_starts, stages))
        offset += len(each)
    if embedding is not None:
        cut_lists[0].layers[embedding] = 0
    if output_layer is not None:
        cut_lists[-1].layers[output_layer] = count - 1
    return cut_lists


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
        lists: The model's own lists of blocks, in the order in which they run, and then those of submodules with plans.
        own_lists: How many are the model's own.
        names: Those of all submodules, for messages.
        layers: For each block, and each other layer that not all stages hold, the stage that runs it.
        positions: For each block, the index of its list and its index in that.
        last_users: For a block whose output a later stage needs, the last such stage. Trials add to it.
        holders: For each parameter and buffer, the stages that hold it.
    """

    def __init__(self, root: nn.Module, lists: list[CutList], of_submodules: list[CutList]) -> None:
        self.lists = [*lists, *of_submodules]
        self.own_lists = len(lists)
        self.count = len(lists[0].starts)
        self.names = {module: name for name, module in root.named_modules()}
        self.layers: dict[nn.Module, int] = {}
        self.positions: dict[nn.Module, Position] = {}
        self.last_users: dict[nn.Module, int] = {}
        for list_index, cut in enumerate(self.lists):
            self.layers.update(cut.layers)
            for index, block in enumerate(cut.blocks):
                self.positions[block] = list_index, index
            for block, following in itertools.pairwise(cut.blocks):
                self.last_users[block] = cut.layers[following]
            self.last_users[cut.blocks[-1]] = self.count - 1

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

    def is_of_submodule(self, layer: nn.Module) -> bool:
        """Whether a block or an embedding belongs to a submodule with a plan of its own."""
        return any(layer in cut.layers for cut in self.lists[self.own_lists :])

    def blocks_on(self, stage: int) -> list[nn.Module]:
        """Those of all lists that a stage runs."""
        return [block for block in self.positions if self.layers[block] == stage]
