"""Turning the objects of a user's loop into a checkpoint, and back."""

from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..errors import CheckpointError
from ..parallel.sharded_state import laid_out_like
from ..plugins.io.sharded_checkpoint import StoredTensor
from ..strategies import Strategy
from ..utils.messages import nearest
from ..utils.nesting import map_nested
from ..utils.random_state import RandomState
from ..utils.shards import is_partial
from ..weights.state_dicts import clean_name
from .gradients import load_gradients, saved_gradients
from .loader import FabricDataLoader
from .module import found_in
from .optimizer import FabricOptimizer, plain_optimizer
from .rank_values import Place, add_rank_values

Filter = Callable[[str, Any], bool]

_OTHER_RANKS = "fulmen-other-ranks"
_OF_RUN = "fulmen-run"  # in an optimizer's entry, so that the checkpoint's own keys are just the user's


class MissingStateError(CheckpointError, KeyError):
    """A checkpoint lacks an entry that was to be loaded."""

    __str__ = CheckpointError.__str__


class RandomGenerators:
    """The generators of torch, NumPy and `random` in this process, and that of its device, as a part of a state."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy

    def state_dict(self) -> dict[str, Any]:
        """Where they stand now."""
        return RandomState(device=self._strategy.root_device).state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Put them back there."""
        RandomState.from_state_dict(state_dict).restore(device=self._strategy.root_device)


def _is_stateful(value: Any) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type | Mapping)


def _is_live(value: Any) -> bool:
    """Whether loading has to fill the value, or something in it, rather than replace it."""
    if isinstance(value, Tensor):
        return (value.requires_grad and value.is_leaf) or isinstance(value, nn.Parameter) or is_partial(value)
    return _is_stateful(value) or any(map(_is_live, _entries(value).values()))


def _entries(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if type(value) in (list, tuple):
        return dict(enumerate(value))
    return {}


# Saving


def checkpoint_of(
    state: Mapping[str, Any], strategy: Strategy, filters: Mapping[str, Filter], awaits_step: Callable[[Any], bool]
) -> dict[str, Any]:
    """The state as plain values. Every rank has to call this.

    `awaits_step` says whether there may have been a backward pass since an optimizer's latest step.
    """
    checkpoint = {}
    saver = _Saver(strategy, awaits_step)
    for key, value in state.items():
        saved = saver.saved(value, (key,))
        keeps = filters.get(key)
        if keeps and isinstance(saved, Mapping):
            saved = {name: item for name, item in saved.items() if keeps(name, item)}
        if not keeps or isinstance(saved, Mapping) or keeps(key, saved):
            checkpoint[key] = saved
    add_rank_values(checkpoint, saver.own_places, saver.buffer_places, strategy)
    return checkpoint


class _Saver:
    """Turns objects into plain values, and notes the places of those that no strategy keeps equal on all ranks."""

    def __init__(self, strategy: Strategy, awaits_step: Callable[[Any], bool]) -> None:
        self._strategy = strategy
        self._awaits_step = awaits_step
        self.own_places: list[Place] = []
        self.buffer_places: list[Place] = []

    def saved(self, value: Any, place: Place) -> Any:
        strategy = self._strategy
        if isinstance(value, nn.Module):
            self.buffer_places += [(*place, clean_name(name)) for name, _ in value.named_buffers()]
            return strategy.get_module_state_dict(found_in(value) or value)
        if isinstance(value, Optimizer):
            return self._saved_optimizer(value)
        if isinstance(value, FabricDataLoader | RandomGenerators | DataLoader) and _is_stateful(value):
            first, *others = strategy.ranks.gather_object(value.state_dict())  # type: ignore[union-attr]
            if others and isinstance(value, FabricDataLoader):
                first, *others = ([first, *others][rank] for rank in strategy.ranks.data_ranks)
            return {**first, _OTHER_RANKS: others} if others else first
        if _is_stateful(value):
            return self.saved(value.state_dict(), place)
        if not _is_live(value):
            self.own_places.append(place)
            return value
        if isinstance(value, Tensor):
            if not is_partial(value):
                self.own_places.append(place)
            return strategy.models.for_saving(value.detach())
        saved = {key: self.saved(item, (*place, key)) for key, item in _entries(value).items()}
        if isinstance(value, Mapping):
            return saved
        return type(value)(saved.values())

    def _saved_optimizer(self, optimizer: Any) -> dict[str, Any]:
        strategy = self._strategy
        own = strategy.state_dict()
        of_run: dict[str, Any] = {
            "precision": strategy.precision_plugin.state_dict(),
            "strategy": own and strategy.ranks.gather_object(own),
        }
        if strategy.language_model_plan.skip_padding:
            findings = [model.padding_findings.state_dict() for model in strategy.models]
            of_run["padding"] = strategy.ranks.gather_object(findings)
        is_set_up = isinstance(optimizer, FabricOptimizer)
        if is_set_up and strategy.reduce_boolean_decision(self._awaits_step(optimizer.optimizer), all=False):
            of_run["gradients"] = saved_gradients(optimizer, strategy)
        saved = strategy.get_optimizer_state(plain_optimizer(optimizer))
        if any(of_run.values()):
            return {**saved, _OF_RUN: of_run}
        return saved


# Loading


def restore(
    state: MutableMapping[str, Any], checkpoint: dict[str, Any], strategy: Strategy, strict: bool, source: str
) -> dict[str, Any]:
    """Load the checkpoint into the state. Returns the entries that the state has no key for."""
    if strict:
        _check_keys(state, checkpoint, source, "")
    _fill(state, checkpoint, strategy, strict)
    return {key: read_whole(value) for key, value in checkpoint.items() if key not in state}


def read_whole(value: Any) -> Any:
    """The value with none of its tensors left in storage."""
    return map_nested(value, StoredTensor, StoredTensor.whole)


def _check_keys(state: Any, saved: Any, source: str, path: str) -> None:
    found = _entries(saved)
    for key, value in _entries(state).items():
        if key not in found:
            raise MissingStateError(
                f"{source} has no entry {f'{path}{key}'!r}.{nearest(str(key), list(map(str, found)))} It has "
                f"{list(found)[:12]} there. Leave the key out of the state, or pass strict=False."
            )
        if _is_live(value):
            _check_keys(value, found[key], source, f"{path}{key}.")


def _fill(state: Any, saved: Any, strategy: Strategy, strict: bool) -> None:
    found = _entries(saved)
    for key, value in list(_entries(state).items()):
        if key in found and _is_live(value):
            load_into(value, found[key], strategy, strict)
        elif key in found and isinstance(state, MutableMapping | MutableSequence):
            new = read_whole(found[key])
            if isinstance(value, Tensor) and isinstance(new, Tensor):
                state[key] = new.to(value.device)
            else:
                state[key] = new
        elif key in found:
            raise CheckpointError(f"The state has {value!r} in a tuple, where loading cannot replace it. Use a list.")


def load_into(target: Any, saved: Any, strategy: Strategy, strict: bool) -> None:
    """Fill a module, an optimizer, any other object with a state, or a container of them."""
    if isinstance(target, nn.Module):
        strategy.load_module_state_dict(found_in(target) or target, saved, strict)
    elif isinstance(target, Optimizer):
        saved = dict(saved)
        of_run = read_whole(saved.pop(_OF_RUN, {}))
        strategy.load_optimizer_state(plain_optimizer(target), saved)
        if of_run.get("precision"):
            strategy.precision_plugin.load_state_dict(of_run["precision"])
        if len(of_run.get("strategy", ())) == strategy.world_size:
            strategy.load_state_dict(of_run["strategy"][strategy.global_rank])
        if len(of_run.get("padding", ())) == strategy.world_size:
            for model, findings in zip(strategy.models, of_run["padding"][strategy.global_rank], strict=False):
                model.padding_findings.load_state_dict(findings)
        if of_run.get("gradients"):
            load_gradients(target, of_run["gradients"], strategy)
    elif isinstance(target, FabricDataLoader | RandomGenerators | DataLoader):
        first = dict(saved)
        _load_own(target, [first, *first.pop(_OTHER_RANKS, ())], strategy)
    elif isinstance(target, Tensor):
        if target.shape != saved.shape:
            raise CheckpointError(
                f"A tensor of the state has the shape {target.shape}, but was saved as {saved.shape}."
            )
        with torch.no_grad():
            target.copy_(laid_out_like(saved, target))
    elif _is_stateful(target):
        target.load_state_dict(read_whole(saved))
    else:
        _fill(target, saved, strategy, strict)


def _load_own(target: Any, of_ranks: list[dict[str, Any]], strategy: Strategy) -> None:
    if isinstance(target, FabricDataLoader) and "fulmen" in of_ranks[0]:
        target.load_states(of_ranks)
        return
    # Ranks that share a batch must also share their dropout. One that is new keeps the generators that it has.
    if len(of_ranks) != strategy.world_size:
        rank = strategy.topology.model_parallel_ranks[0]
    else:
        rank = strategy.global_rank
    if rank < len(of_ranks) or not isinstance(target, RandomGenerators):
        target.load_state_dict(of_ranks[rank % len(of_ranks)])
