"""Optimizers of a module whose parameters sharding has replaced."""

import functools
import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from ..errors import MisconfigurationException
from ..utils.shards import is_partial, is_sharded, local_part
from .fsdp.in_place import Gathered
from .fsdp.sharded_weights import ShardedModel
from .optimizer_rules import own_methods


def follow_sharding(optimizer: Optimizer, strategy: Any) -> None:
    """Give an optimizer that was built before sharding the new parameters, or raise if that cannot be done."""
    shardings = [each for placed in strategy.placed_models if (each := ShardedModel.of(placed.module))]
    if not shardings:
        return
    for name in own_methods(optimizer):
        vars(optimizer)[name] = functools.partial(
            _while_sharded, optimizer, name, [(each.module, weakref.ref(each)) for each in shardings]
        )
    successors = {old: new for each in shardings for old, new in each.successors.items()}
    strategy.reshard()
    present = {parameter for each in shardings for parameter in each.module.parameters()}
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if parameter in successors and parameter not in optimizer.state:  # it was built before sharding
                group["params"][index] = successors[parameter]
            elif parameter not in present and (
                parameter in successors or parameter.is_meta or is_sharded(parameter) or isinstance(parameter, Gathered)
            ):
                raise MisconfigurationException(
                    "The optimizer holds parameters that sharding has since replaced, so it would train nothing. "
                    "Build it inside configure_optimizers, or under Fabric right after setup_module."
                )


def _while_sharded(optimizer: Optimizer, name: str, placed: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a method such as `eval`. After the run, the shards that it may move are no longer the module's."""
    shards = [p for group in optimizer.param_groups for p in group["params"] if is_partial(p)]
    left = [] if all(ShardedModel.of(module) is sharding() is not None for module, sharding in placed) else shards
    before = [local_part(shard).clone() for shard in left]
    result = getattr(type(optimizer), name)(optimizer, *args, **kwargs)
    if not all(map(torch.equal, before, map(local_part, left))):
        raise MisconfigurationException(
            f"{type(optimizer).__name__}.{name} was called after fit, and has moved shards that the module no longer "
            "uses. Call it during the run, as in on_train_end."
        )
    return result
