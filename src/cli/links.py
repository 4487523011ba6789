"""Values that `link_arguments` fills in while objects are built, and which the parsed config therefore lacks."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from torch import Tensor

from ..integrations.jsonargparse import parser_links
from ..utils.instantiation import NOT_SAVED, plain_settings
from .explanations import arguments_of

_UNKNOWN = object()


def write_linked(parser: Any, section: str, owner: Any, specs: dict[str, Any]) -> None:
    """Put the linked values into `specs`, the configs of those of `owner`'s arguments that are objects."""
    for link, (name, *path) in _links(parser, section):
        if name not in specs:
            continue
        value = _applied(link, section, owner)
        if not path:  # the link replaced the whole object
            del specs[name]
        elif isinstance(value, Tensor) or plain_settings({name: value}):
            specs[name] = _replaced(specs[name], path, value, adds=True)
        else:
            specs[name] = _replaced(specs[name], path, NOT_SAVED, adds=True)


def drop_linked(parser: Any, section: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Saved hyperparameters without the values that links will fill in again."""
    kept = dict(saved)
    for _, path in _links(parser, section):
        kept = _replaced(kept, path, _UNKNOWN)
    return kept


def _links(parser: Any, section: str) -> Iterator[tuple[Any, list[str]]]:
    """Each link into the section, with the keys that lead from the class's arguments to its target."""
    for link in parser_links(parser):
        if link.apply_on == "instantiate" and link.target[0].startswith(f"{section}."):
            yield link, _keys(link.target[0], section)


def _keys(key: str, section: str) -> list[str]:
    return key.removeprefix(f"{section}.").removeprefix("init_args.").split(".")


def _applied(link: Any, section: str, owner: Any) -> Any:
    value: Any = getattr(link, "applied_value", _UNKNOWN)
    if value is _UNKNOWN and all(key.startswith(f"{section}.") for key, _ in link.source):
        # A parser that is gone by now applied this link between two arguments of a class that the config chose.
        paths = [_keys(key, section) for key, _ in link.source]
        try:
            sources = [reduce(getattr, path, owner.hparams if path[0] in owner.hparams else owner) for path in paths]
        except AttributeError:
            return _UNKNOWN
        value = link.compute_fn(*sources) if link.compute_fn else sources[0]
    if type(value).__module__ == "numpy" and value.shape == ():
        return value.item()
    return value


def _replaced(config: Any, path: list[str], value: Any, adds: bool = False) -> Any:
    """A copy with the value at `path`, or without that key if the value is unknown. Each item of a list has it."""
    if isinstance(config, list):
        return [_replaced(item, path, value, adds) for item in config]
    is_argument = isinstance(config, dict) and "class_path" in config and path[:-1] == ["init_args"]
    if adds and is_argument and path[1] in arguments_of(config["class_path"]):  # a dump may leave linked keys out
        return config | {"init_args": config.get("init_args", {}) | {path[1]: value}}
    if not isinstance(config, dict) or path[0] not in config:
        return config
    inner = _replaced(config[path[0]], path[1:], value, adds) if path[1:] else value
    return {name: each for name, each in (config | {path[0]: inner}).items() if each is not _UNKNOWN}
