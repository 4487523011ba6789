"""Reading the planned weights while a strategy places a module."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.ranks import Ranks
from ..errors import CheckpointError, MisconfigurationException
from ..integrations.dtensor import is_sharded
from ..plugins.io.weight_files import find_weights, reading_weights
from .awaiting import stop_watching
from .converted import files_weights, from_other_files
from .meta_init import Materialiser, children_first, direct_tensors
from .plan import all_planned, read_share, set_planned
from .state_dicts import clean_name
from .unfilled import fill_skipped


@contextmanager
def loading_planned(module: nn.Module, ranks: Ranks) -> Iterator[None]:
    """The context of the stages. Weights are read after them, so that no initialisation can overwrite any."""
    stop_watching(module)
    _take_one_revision(module, ranks)
    of_ranks = ranks.all_gather_object({name for name, *_ in all_planned(module)})
    for rank, names in enumerate(of_ranks):
        if differing := names ^ of_ranks[0]:
            raise MisconfigurationException(
                f"Ranks 0 and {rank} do not both wait for the weights of {min(differing)}. Build the module in the "
                "same way on every rank, and call load_weights on each."
            )
    fill_skipped(module)
    yield
    _read_planned(module, ranks)


def _take_one_revision(module: nn.Module, ranks: Ranks) -> None:
    """The caches of two nodes may hold different commits of a model on the hub. Rank zero's counts."""
    plans = {path: planned for path, _, _, planned in all_planned(module)}
    origins = {path: files_weights(planned.stored)[0].origin for path, planned in plans.items()}
    wanted = ranks.all_gather_object({path: origin for path, origin in origins.items() if origin})[0]
    if not wanted:
        return
    weights_of = functools.cache(lambda origin: find_weights(origin.name, origin.commit, origin.subfolder))
    fault: Exception | None = None
    try:
        for path, origin in wanted.items():
            if origins.get(path, origin) != origin:
                plans[path].stored = from_other_files(plans[path].stored, weights_of(origin))
    except (CheckpointError, OSError) as error:
        fault = error
    ranks.raise_together(fault)


def fill_whole(module: nn.Module, ranks: Ranks) -> None:
    """For a strategy that shards nothing: give a module with planned weights all its memory and values."""
    stop_watching(module)
    slots = [slot for owner in module.modules() for slot in direct_tensors(owner) if slot[2].is_meta]
    if not slots or not any(all_planned(module)):
        return
    materialise = Materialiser.agreed(module, ranks)
    for path, each in children_first(module):
        materialise(path, each)
    for holder, name, old in slots:
        if isinstance(old, nn.Parameter) and not is_sharded(old):  # an optimizer may hold it already
            if old.is_meta:
                torch.utils.swap_tensors(old, holder[name])
            holder[name] = old
    _read_planned(module, ranks)


def _read_planned(module: nn.Module, ranks: Ranks) -> None:
    due = [entry for entry in all_planned(module) if not entry[3].awaits_checkpoint]
    if not due:
        return
    module.state_dict()  # which makes FSDP put its shards in the place of gathered parameters
    done: set[Tensor] = set()
    fault: Exception | None = None
    try:
        with reading_weights():
            for path, owner, name, planned in due:
                tensor = next((each for _, slot, each in direct_tensors(owner) if slot == name), None)
                if tensor is None or tensor.is_meta:
                    raise CheckpointError(
                        f"{path} has been replaced since load_weights, or the strategy gave it no memory."
                    )
                if tensor not in done:
                    read_share(planned.stored, tensor)
                    done.add(tensor)
    except (CheckpointError, OSError) as error:
        fault = error
    ranks.raise_together(fault)  # a node may lack a file
    for _, owner, name, _ in due:
        set_planned(owner, name, None)


@contextmanager
def restoring(module: nn.Module, ranks: Ranks, checkpoint: dict[str, Any], is_before_placing: bool) -> Iterator[None]:
    """The context in which a checkpoint is loaded. Planned weights that it holds are not read from their source."""
    stop_watching(module)
    for _, _, planned in _planned_among(module, checkpoint.get("state_dict", ())):
        planned.awaits_checkpoint = True
    try:
        if checkpoint and is_before_placing:
            fill_whole(module, ranks)
        yield
    finally:
        for *_, planned in all_planned(module):
            planned.awaits_checkpoint = False
    if checkpoint:
        for owner, name, _ in _planned_among(module, checkpoint["state_dict"]):
            set_planned(owner, name, None)
        _read_planned(module, ranks)  # those that a hook has taken out of the checkpoint


def _planned_among(module: nn.Module, keys: Iterable[str]) -> list[Any]:
    planned = list(all_planned(module))
    names = set(map(clean_name, keys)) if planned else set()
    return [(owner, name, each) for path, owner, name, each in planned if clean_name(path) in names]
