"""Calls of `self.log` that wait until the loop commits, merges or drops them."""

from typing import Any, NamedTuple

from torch import Tensor

from .series import ARGUMENT_NAMES

_ENABLE_GRAPH = ARGUMENT_NAMES.index("enable_graph")


class LogCall(NamedTuple):
    """One call of `self.log`, and the hook that made it."""

    hook: str | None
    name: str
    value: Any
    batch_size: Any
    arguments: tuple[Any, ...]


class LogBuffer:
    """Takes the calls inside `Metrics.buffered`. This one keeps them for `Metrics.commit`."""

    def __init__(self) -> None:
        self.calls: list[LogCall] = []

    def add(self, call: LogCall) -> None:
        if isinstance(call.value, Tensor) and not call.arguments[_ENABLE_GRAPH]:
            call = call._replace(value=call.value.detach().clone())  # the step may go on to change it in place
        self.calls.append(call)


class _Dropping(LogBuffer):
    def add(self, call: LogCall) -> None:
        pass


DROPPED = _Dropping()
"""For passes that must leave no trace, such as a padding batch."""
