"""What `Fabric.setup` returns in place of an optimizer."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..errors import MisconfigurationException
from ..integrations.direct_update import direct_update
from ..plugins.precision import Precision
from ..strategies import DDPShardedStrategy, PlacedModel, Strategy

_names = itertools.count()


class FabricOptimizer:
    """Stands for an optimizer. Its `step` goes through the precision, and all else reaches the optimizer itself.

    Args:
        optimizer: The optimizer.
        strategy: The strategy that has adapted it.
        after_step: Called with the optimizer after each step.
        models: The set-up models that it trains. They stay a part of the run for as long as it does.
    """

    optimizer: Optimizer
    _strategy: Strategy
    _direct: Callable[..., Any] | None
    _barrier_numbers: Iterator[int]

    def __init__(
        self,
        optimizer: Optimizer,
        strategy: Strategy,
        after_step: Callable[[Optimizer], None] | None = None,
        models: Iterable[Any] = (),
    ) -> None:
        vars(self).update(optimizer=optimizer, _strategy=strategy, _after_step=after_step, _models=list(models))
        vars(self).update(_name=f"optimizer-state/{next(_names)}", _barrier_numbers=itertools.count())
        update = strategy.precision_plugin.optimizer_step
        is_plain = getattr(update, "__func__", None) is Precision.optimizer_step
        vars(self)["_direct"] = direct_update(optimizer, update) if is_plain else None
        vars(self)["_passes"] = {each._placed: each._placed.sync.synced_passes for each in self._models}

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Update the weights. `closure`, if given, computes the loss and its gradients."""
        if closure is None:
            self.complete_gradients()
        else:
            kwargs["closure"] = closure
        if kwargs or self._direct is None or torch.compiler.is_compiling():
            result = self._strategy.precision_plugin.optimizer_step(self.optimizer, **kwargs)
        else:
            result = self._direct(self.optimizer, model=None, closure=None)
        for placed in self._passes:
            self._passes[placed] = placed.sync.synced_passes
        if self._after_step is not None:
            self._after_step(self.optimizer)
        return result

    def complete_gradients(self) -> None:
        """Do what `fabric.backward` would have, if the loop called `loss.backward()` instead."""
        self._strategy.precision_plugin.check_loss_was_scaled(self.optimizer)
        placed: PlacedModel
        for placed, passes_at_last_step in self._passes.items():
            if placed.sync.synced_passes == passes_at_last_step:
                placed.sync.sync_late()
                placed.sync.synced_passes += 1

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clear the gradients."""
        self.optimizer.zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state. Under `ddp_sharded` every rank has to call this, and rank zero gets all of it."""
        if not isinstance(self._strategy, DDPShardedStrategy):
            return self.optimizer.state_dict()
        if not self._strategy.ranks.all_call(f"{self._name}/{next(self._barrier_numbers)}"):
            raise MisconfigurationException(
                "Not all ranks called optimizer.state_dict, but each holds only a part of the state. Call it on all "
                "ranks, or give the optimizer to fabric.save."
            )
        return self._strategy.get_optimizer_state(self.optimizer)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state that was saved under any strategy."""
        self._strategy.load_optimizer_state(self.optimizer, state_dict)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.optimizer)  # schedulers ask for an `Optimizer`

    def __getattr__(self, name: str) -> Any:
        if "optimizer" not in vars(self):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "step" or name in vars(self):  # a scheduler wraps `step`, and its wrapper calls ours
            vars(self)[name] = value
        else:
            setattr(self.optimizer, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _itself, (self.optimizer,)

    def __repr__(self) -> str:
        return f"Fabric{self.optimizer!r}"


def _itself(optimizer: Optimizer) -> Optimizer:
    return optimizer


def plain_optimizer(optimizer: Any) -> Any:
    """The optimizer itself, whether or not it has been set up."""
    if isinstance(optimizer, FabricOptimizer):
        return optimizer.optimizer
    return optimizer


def follow_parameters(optimizer: Optimizer, successors: Mapping[Tensor, Tensor], strategy: Strategy) -> None:
    """Give an optimizer that was made before sharding the parameters that have taken the place of its own."""
    lists = [group["params"] for group in optimizer.param_groups]
    if any(each in successors for parameters in lists for each in parameters):
        state = optimizer.state_dict() if any(optimizer.state.values()) else None
        has_values = state is not None and not any(each.is_meta for each in optimizer.state)
        if state is not None and not has_values:
            raise _made_too_early(optimizer)
        for parameters in lists:
            parameters[:] = [successors.get(each, each) for each in parameters]
        optimizer.state.clear()
        if state is not None:
            strategy.load_optimizer_state(optimizer, state)
    if any(each.is_meta for parameters in lists for each in parameters):
        raise _made_too_early(optimizer)


def _made_too_early(optimizer: Optimizer) -> MisconfigurationException:
    return MisconfigurationException(
        f"This {type(optimizer).__name__} was made from parameters on the meta device, which have no values. Call "
        "model = fabric.setup_module(model) first, then make the optimizer, and pass it to fabric.setup_optimizers."
    )
