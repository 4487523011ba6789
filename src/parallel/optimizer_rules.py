"""What a strategy that divides an optimizer's work assumes of it: each rank can update its part on its own."""

from inspect import isfunction
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..distributed.ranks import Ranks
from ..errors import MisconfigurationException
from ..integrations.dtensor import is_sharded
from ..integrations.optimizers import takes_step_hooks

_STEPS_THAT_READ_THE_DEVICE = 3


def check_takes_hooks(optimizer: Optimizer, strategy_name: str) -> None:
    """Raise unless the strategy can hook into the optimizer's steps."""
    if not takes_step_hooks(optimizer):
        raise MisconfigurationException(
            f"{type(optimizer).__name__} has not run torch.optim.Optimizer.__init__, so {strategy_name} "
            "cannot divide its steps between the ranks. Call that in its __init__, or use strategy='ddp'."
        )


def own_methods(optimizer: Optimizer) -> list[str]:
    """The public methods that the optimizer has beyond those of any other."""
    kinds = [kind for kind in type(optimizer).__mro__ if not kind.__module__.startswith("torch.optim")]
    names = {name for kind in kinds for name, value in vars(kind).items() if isfunction(value)}
    return sorted(name for name in names if not name.startswith("_") and not hasattr(Optimizer, name))


class GroupAgreement:
    """Holds an optimizer that keeps state in its groups to the same state on all ranks."""

    def __init__(self, optimizer: Optimizer, ranks: Ranks, strategy_name: str) -> None:
        self._optimizer = optimizer
        self._ranks = ranks
        self._strategy_name = strategy_name
        self._steps = 0
        self._is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")

    def check(self, parts: list[list[dict[str, Any]]] | None = None) -> None:
        """After a step, while only the gradients that it used are set. Every rank has to call this.

        `parts` are what each group was split into for the step.
        """
        if self._is_torchs:
            return
        self._steps += 1
        groups = self._optimizer.param_groups
        own = [
            [self._numbers(part) for part in of_group if any(p.grad is not None for p in part["params"])]
            for of_group in parts or ([group] for group in groups)
        ]
        for group, by_rank in zip(groups, zip(*self._ranks.all_gather_object(own), strict=True), strict=True):
            first, *others = [numbers for of_rank in by_rank for numbers in of_rank] or [{}]
            for key in (key for other in others for key in first if repr(other.get(key)) != repr(first[key])):
                raise MisconfigurationException(
                    f"{type(self._optimizer).__name__} has come to several values of {key!r}, as it takes "
                    f"statistics over all parameters, of which {self._strategy_name} shows it one "
                    "part at a time. Use strategy='ddp', or another optimizer."
                )
            # A rank with nothing to update may have skipped the group's counters.
            group.update({key: number for key, number in first.items() if type(number) is not list})

    def _numbers(self, group: dict[str, Any]) -> dict[str, Any]:
        numbers = {}
        for key, value in group.items():
            if type(value) in (bool, int, float):
                numbers[key] = value
            elif isinstance(value, Tensor) and value.numel() == 1 and not is_sharded(value):
                is_read = value.is_cpu or self._steps <= _STEPS_THAT_READ_THE_DEVICE
                numbers[key] = [value.item()] if is_read else []
        return numbers
