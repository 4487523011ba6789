"""Going through a strategy's method only where a subclass has overridden it. A loop looks that up once a run."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .strategy import Strategy


def overrides(strategy: Strategy, method: str) -> bool:
    """Whether the method is not that of `Strategy`."""
    return getattr(getattr(strategy, method), "__func__", None) is not getattr(Strategy, method)


def step_function(strategy: Strategy, method: str) -> Callable[..., Any]:
    """The method with this name, such as `training_step`, or else what it would call."""
    if overrides(strategy, method):
        return getattr(strategy, method)  # type: ignore[no-any-return]
    return partial(strategy.placed.run, method, method == "training_step")
