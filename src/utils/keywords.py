"""Naming what a class takes through `**kwargs`, so that a config can hold it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Optional, TypeVar

from typing_extensions import TypedDict, Unpack

F = TypeVar("F", bound=Callable[..., Any])


def takes_keywords(types: Mapping[str, Any]) -> Callable[[F], F]:
    """Annotate a function's `**kwargs` with these names and types, which is where jsonargparse looks for them.

    Unlike named arguments they have no defaults, so only those that were given are handed on.
    """

    def annotate(function: F) -> F:
        *named, rest = inspect.signature(function).parameters
        own = {name: kind for name, kind in types.items() if name not in named}
        function.__annotations__[rest] = Unpack[TypedDict("Keywords", own, total=False)]  # type: ignore[operator]
        return function

    return annotate


def keywords_of(target: Callable[..., Any]) -> dict[str, Any]:
    """The optional arguments of `target` with their types, which differ between releases of torch."""

    def type_of(parameter: inspect.Parameter) -> Any:
        if parameter.annotation is parameter.empty or isinstance(parameter.annotation, str):
            if isinstance(parameter.default, bool | int | str):
                return type(parameter.default)
            return Any
        return parameter.annotation if parameter.default is not None else Optional[parameter.annotation]  # noqa: UP045

    parameters = inspect.signature(target).parameters
    return {name: type_of(each) for name, each in parameters.items() if each.default is not each.empty}
