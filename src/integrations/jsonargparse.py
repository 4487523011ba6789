"""The actions and links of a `jsonargparse` parser, and patches of how an action checks its value."""

import copy
import pkgutil
from argparse import Action, ArgumentParser
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

WITHOUT_VALIDATION = {"_skip_validation": True}
"""The keywords with which `parse_args` and `parse_object` accept a config that lacks required arguments."""


def parser_actions(parser: ArgumentParser) -> list[Action]:
    """One for each argument and link."""
    return parser._actions


def parser_links(parser: ArgumentParser) -> Sequence[Any]:
    """The actions that `link_arguments` has made. They are in a group, which the first link creates."""
    group = getattr(parser, "_links_group", None)
    return getattr(group, "_group_actions", ())


def refuses_none(parser: Any, action: Action, config: Any) -> bool:
    """Whether the action has a type hint, and that has no `None`. jsonargparse itself never checks a `None`."""
    if not hasattr(action, "_typehint"):
        return False
    try:
        parser._check_value_key(action, None, action.dest, config)
    except TypeError:
        return True
    return False


@contextmanager
def skipping_typed_sections(parser: ArgumentParser, keys: Collection[str]) -> Iterator[None]:
    """Inside the block, those of these sections that name a class are read as `None`, and so are not checked."""
    actions: list[Any] = [each for each in parser._actions if each.dest in keys and hasattr(each, "_check_type")]
    for action in actions:
        action._check_type_ = lambda *args, **kwargs: None
    try:
        yield
    finally:
        for action in actions:
            del action._check_type_


def read_parents_as(action: Any, class_path: str) -> None:
    """Make a section take this class wherever a config names one of its parents."""
    action._check_type_ = partial(_check_as_subclass, action, class_path)


def _check_as_subclass(action: Any, class_path: str, value: Any, **options: Any) -> Any:
    from jsonargparse import Namespace

    check = partial(type(action)._check_type_, action)
    # A check changes both the value and the config, so the first, which only finds the class, is given copies.
    config = options.get("cfg")
    if config:
        config = config.clone()
    read = check(copy.copy(value), **(options | {"cfg": config}))
    parents = pkgutil.resolve_name(class_path).__mro__[1:]
    if isinstance(read, Namespace) and pkgutil.resolve_name(read["class_path"]) in parents:
        value = read
        value["class_path"] = class_path
    return check(value, **options)
