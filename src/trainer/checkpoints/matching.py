"""Giving each optimizer and scheduler its own saved state, when the module has more, fewer or others than before."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from torch.optim import Optimizer

from ...errors import CheckpointError
from ...utils.messages import rank_zero_warn


def optimizers_with_states(optimizers: Sequence[Optimizer], states: Sequence[Any], path: str) -> list[tuple[Any, Any]]:
    """Optimizers are told apart by the sizes of their groups."""
    if len(optimizers) == len(states):
        return list(zip(optimizers, states, strict=True))
    present = [tuple(len(group["params"]) for group in each.param_groups) for each in optimizers]
    saved = [tuple(len(group["params"]) for group in each["param_groups"]) for each in states]
    places = _places(present, saved, "optimizers", path)
    return [(optimizers[place], states[source]) for place, source in places.items()]


def schedulers_with_states(schedulers: Sequence[Any], states: Sequence[Any], path: str) -> list[tuple[Any, Any]]:
    """Schedulers are told apart by the names in their states, which Lightning's checkpoints have too."""
    present = [_names_in(each.state_dict()) for each in schedulers]
    places = _places(present, [_names_in(state) for state in states], "schedulers", path)
    return [(schedulers[place], states[source]) for place, source in places.items()]


def _names_in(state: Any) -> Hashable:
    """Without those that come and go with torch's releases."""
    names = map(str, state) if isinstance(state, dict) else ()
    return frozenset(name for name in names if not name.startswith("_") and name != "verbose")


def _places(present: Sequence[Hashable], saved: Sequence[Hashable], what: str, path: str) -> dict[int, int]:
    """For each of the present kinds that has a saved state, the place of that."""
    if not saved:
        return {}
    before = _grouped(saved)
    now = _grouped(present)
    places: dict[int, int] = {}
    for kind, own in now.items():
        if len(own) == len(before[kind]):
            places.update(zip(own, before[kind], strict=True))
    if len(saved) == len(present) and all(place == source for place, source in places.items()):
        return {place: place for place in range(len(saved))}  # one that replaces another goes on from its step
    if len(places) < min(len(saved), len(present)):
        raise CheckpointError(
            f"{path} holds the states of {len(saved)} {what}, and it is not clear which belong to the module's "
            f"{len(present)}. Return the same ones from configure_optimizers, or make the checkpoint's "
            f"{'optimizer_states' if what == 'optimizers' else 'lr_schedulers'!r} fit in on_load_checkpoint."
        )
    if len(saved) != len(present):
        rank_zero_warn(
            f"{path} holds the states of {len(saved)} {what}, but the module has {len(present)}. Those that both have "
            "go on, and new ones start afresh."
        )
    return places


def _grouped(kinds: Sequence[Hashable]) -> dict[Hashable, list[int]]:
    places: dict[Hashable, list[int]] = defaultdict(list)
    for place, kind in enumerate(kinds):
        places[kind].append(place)
    return places
