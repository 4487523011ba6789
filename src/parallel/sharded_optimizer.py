"""Optimizers of a module whose parameters are shards."""

import functools
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch.optim import LBFGS, SGD, Adafactor, Optimizer
from torch.utils.hooks import RemovableHandle

from ..errors import MisconfigurationException
from ..integrations.dtensor import is_sharded, local_part
from ..integrations.fsdp.in_place import GatheredParameter
from ..integrations.optimizers import leave_unscaling_to_scaler
from ..utils.shards import is_partial
from .coupling import couples_parameters
from .fsdp.sharded_weights import ShardedWeights
from .models import Models
from .optimizer_rules import GroupAgreement, check_takes_hooks, own_methods


def adapt_to_shards(optimizer: Optimizer, models: Models) -> tuple[RemovableHandle, ...]:
    """Make an optimizer step the shards, or raise if it cannot. Returns the hooks, which the run takes off."""
    if isinstance(optimizer, LBFGS | Adafactor):
        raise MisconfigurationException(
            f"{type(optimizer).__name__} needs whole parameters, but {models.strategy_name} shards them. Use "
            "another optimizer, or strategy='ddp'."
        )
    check_takes_hooks(optimizer, models.strategy_name)
    steps = _StepsByMesh(optimizer, models)
    _follow_sharding(optimizer, models)
    return optimizer.register_step_pre_hook(steps.before), optimizer.register_step_post_hook(steps.after)


class _StepsByMesh:
    """Divides the groups for the length of a step, as one kernel cannot take the tensors of different meshes."""

    def __init__(self, optimizer: Optimizer, models: Models) -> None:
        self._models = models
        self._agreement = GroupAgreement(optimizer, models.ranks, models.strategy_name)
        self._is_coupled = couples_parameters(optimizer, models)  # it has to see each group in one piece
        self._under_way: list[tuple[Any, Any, Any]] = []  # more than one where a subclass's step calls its parent's
        if isinstance(optimizer, SGD):  # torch has no fused SGD for shards, and only that takes the scaler's numbers
            leave_unscaling_to_scaler(optimizer)

    def before(self, optimizer: Optimizer, *_: Any) -> None:
        self._models.reshard()  # a gathered copy would outlive the update
        fused = [group for group in optimizer.param_groups if isinstance(optimizer, SGD) and group.get("fused")]
        for group in fused:
            group["fused"] = None  # torch then chooses between its other two kinds
        parts = [[group] if self._is_coupled else _by_mesh(group) for group in optimizer.param_groups]
        self._under_way.append((optimizer.param_groups, parts, fused))
        optimizer.param_groups = [part for of_group in parts for part in of_group]

    def after(self, optimizer: Optimizer, *_: Any) -> None:
        optimizer.param_groups, parts, fused = self._under_way.pop()
        for group, of_group in zip(optimizer.param_groups, parts, strict=True):
            group.update(of_group[0], params=group["params"])  # some optimizers keep counters there
        for group in fused:
            group["fused"] = True
        if not self._under_way:
            self._agreement.check(parts)


def _by_mesh(group: dict[str, Any]) -> list[dict[str, Any]]:
    alike = defaultdict(list)
    for parameter in group["params"]:
        alike[getattr(parameter, "device_mesh", None)].append(parameter)
    if len(alike) < 2:
        return [group]
    return [{**group, "params": parameters} for parameters in alike.values()]


def _follow_sharding(optimizer: Optimizer, models: Models) -> None:
    """Give an optimizer that was built before sharding the new parameters, or raise if that cannot be done."""
    shardings = [each for placed in models if (each := ShardedWeights.of(placed.module))]
    if not shardings:
        return
    for name in own_methods(optimizer):
        vars(optimizer)[name] = functools.partial(
            _while_sharded, optimizer, name, [(each.module, weakref.ref(each)) for each in shardings]
        )
    successors = {old: new for each in shardings for old, new in each.successors.items()}
    models.reshard()
    present = {parameter for each in shardings for parameter in each.module.parameters()}
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if parameter in successors and parameter not in optimizer.state:  # it was built before sharding
                group["params"][index] = successors[parameter]
            elif parameter not in present and (
                parameter in successors
                or parameter.is_meta
                or is_sharded(parameter)
                or isinstance(parameter, GatheredParameter)
            ):
                raise MisconfigurationException(
                    "The optimizer holds parameters that sharding has since replaced, so it would train nothing. "
                    "Build it inside configure_optimizers, or under Fabric right after setup_module."
                )


def _while_sharded(optimizer: Optimizer, name: str, placed: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a method such as `eval`. After the run, the shards that it may move are no longer the module's."""
    shards = [p for group in optimizer.param_groups for p in group["params"] if is_partial(p)]
    if all(ShardedWeights.of(module) is sharding() is not None for module, sharding in placed):
        left = []
    else:
        left = shards
    before = [local_part(shard).clone() for shard in left]
    result = getattr(type(optimizer), name)(optimizer, *args, **kwargs)
    if not all(map(torch.equal, before, map(local_part, left))):
        raise MisconfigurationException(
            f"{type(optimizer).__name__}.{name} was called after fit, and has moved shards that the module no longer "
            "uses. Call it during the run, as in on_train_end."
        )
    return result
