"""Values of a state that differ from rank to rank, such as a replay buffer. Each rank gets its own back."""

import hashlib
import io
import pickle
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ..errors import CheckpointError
from ..plugins.transfer import move_data_to_device
from ..strategies import Strategy
from ..utils.digests import tensor_digest

Place = tuple[Any, ...]
"""The keys that lead to a value."""

_KEY = "fulmen-rank-values"
_ABSENT = object()


class _Digester(pickle.Pickler):
    """Stands a tensor's values in for it, as its pickle holds its address."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # equal objects give equal bytes, whether or not they are the same one
        self.arrays: list[str] = []

    def persistent_id(self, value: Any) -> str | None:
        digest = tensor_digest(value)
        if digest is not None and value.numel() > 1:
            self.arrays.append(digest)
        return digest


def _digests(value: Any) -> tuple[str, str]:
    """One of the whole value, and one of its tensors that are more than a number."""
    digester = _Digester(file := io.BytesIO())
    try:
        digester.dump(value)
    except Exception:  # it holds itself, or cannot be pickled, which the write reports on all ranks
        return "", ""
    return hashlib.sha256(file.getvalue()).hexdigest(), hashlib.sha256("".join(digester.arrays).encode()).hexdigest()


def add_rank_values(
    checkpoint: dict[str, Any], places: Iterable[Place], buffers: Iterable[Place], strategy: Strategy
) -> None:
    """Give rank zero's checkpoint the other ranks' values at these places, where they differ. All ranks call this.

    `buffers` are the places of models' buffers, such as batch statistics, for which rank zero's can stand in.
    """
    if not strategy.ranks.is_distributed:
        return
    of_models = set(buffers) if _is_data_parallel(strategy) else set()
    values = {place: value for place in (*places, *of_models) if (value := _at(checkpoint, place)) is not _ABSENT}
    digests = {place: _digests(value) for place, value in values.items()}
    of_rank_zero = strategy.broadcast(digests)
    own: dict[str, Any] = {"values": {}, "buffers": {}, "with_tensors": []}
    for place, digest in digests.items():
        if digest == of_rank_zero.get(place, digest):
            continue
        own["buffers" if place in of_models else "values"][place] = move_data_to_device(values[place], "cpu")
        if place not in of_models and digest[1] != of_rank_zero[place][1]:
            own["with_tensors"].append(place[0])
    of_ranks = strategy.ranks.gather_object(own)
    if strategy.is_global_zero and any(each["values"] or each["buffers"] for each in of_ranks):
        checkpoint[_KEY] = of_ranks


def take_rank_values(checkpoint: dict[str, Any], wanted: Collection[str], strategy: Strategy, source: str) -> None:
    """Put this rank's own values in their places. `wanted` are the keys that a state is to be filled from."""
    of_ranks = checkpoint.pop(_KEY, None)
    if of_ranks is None:
        return
    if len(of_ranks) == strategy.world_size:
        own = of_ranks[strategy.global_rank]
        values = own["values"] | own["buffers"] if _is_data_parallel(strategy) else own["values"]
        for place, value in values.items():
            checkpoint[place[0]] = _with(checkpoint[place[0]], place[1:], value)
        return
    # Numbers, such as the latest loss, are rank zero's then.
    if keys := [key for each in of_ranks for key in each["with_tensors"] if key in wanted]:
        raise CheckpointError(
            f"{source} holds other tensors under {keys[0]!r} for each of {len(of_ranks)} ranks, but this run has "
            f"{strategy.world_size}. Use as many ranks, or leave that key out of the state: load then returns rank "
            "zero's value for it."
        )


def _is_data_parallel(strategy: Strategy) -> bool:
    return len(strategy.ranks.data_ranks) == strategy.world_size


def _at(value: Any, place: Place) -> Any:
    for key in place:
        if isinstance(value, Mapping) and key not in value:  # a filter has left it out
            return _ABSENT
        value = value[key]
    return value


def _with(container: Any, place: Place, value: Any) -> Any:
    """The container with `value` at `place`. Only a tuple is not changed in place."""
    if not place:
        return value
    changed = list(container) if isinstance(container, tuple) else container
    changed[place[0]] = _with(container[place[0]], place[1:], value)
    if isinstance(container, tuple):
        return tuple(changed)
    return changed
