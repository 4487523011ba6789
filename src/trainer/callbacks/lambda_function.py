"""A callback made of functions."""

from collections.abc import Callable
from typing import Any

from ...errors import MisconfigurationException
from ...utils.keywords import takes_keywords
from ...utils.messages import nearest
from .callback import Callback

_HOOKS = [name for name in vars(Callback) if name.startswith("on_") or name in ("setup", "teardown")]


class LambdaCallback(Callback):
    """Takes hooks as arguments, as in `LambdaCallback(on_train_end=lambda trainer, module: print("done"))`."""

    @takes_keywords(dict.fromkeys(_HOOKS, Callable[..., Any] | None))
    def __init__(self, **hooks: Callable[..., Any] | None) -> None:
        for name, function in hooks.items():
            if name not in _HOOKS:
                raise MisconfigurationException(f"LambdaCallback got {name}, which is no hook.{nearest(name, _HOOKS)}")
            if function is not None and not callable(function):
                raise MisconfigurationException(f"LambdaCallback's {name} must be a function, but it is {function!r}.")
            if function is not None:
                setattr(self, name, function)
