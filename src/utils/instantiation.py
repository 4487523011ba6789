"""Building objects from `class_path` and `init_args`."""

import pkgutil
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..errors import MisconfigurationException
from .messages import import_extra

NOT_SAVED = "<linked, and not saved>"
"""Stands in a saved config for a value that is neither plain data nor a tensor."""


def instantiate_class(args: Any, init: Mapping[str, Any]) -> Any:
    """Call the class at `init["class_path"]` with one or a tuple of positional `args`, and `init["init_args"]`."""
    keywords = {**(init.get("init_args") or {}), **(init.get("dict_kwargs") or {})}
    return pkgutil.resolve_name(init["class_path"])(*(args if isinstance(args, tuple) else (args,)), **keywords)


def instantiate_module(class_type: type, config: dict[str, Any]) -> Any:
    """Build a class from its arguments, of which some may be `class_path` and `init_args` in turn."""
    for name, value in config.items():
        if _lacks_value(value):
            raise MisconfigurationException(
                f"A value that was linked into {name} is neither plain data nor a tensor, so the checkpoint lacks it. "
                f"Pass {name}=... to load_from_checkpoint."
            )
    parser = import_extra("jsonargparse", "cli").ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(class_type, "module", fail_untyped=False)
    return parser.instantiate(parser.parse_object({"module": config})).module


def _lacks_value(config: Any) -> bool:
    if isinstance(config, Mapping):
        return any(map(_lacks_value, config.values()))
    if isinstance(config, list):
        return any(map(_lacks_value, config))
    return isinstance(config, str) and config == NOT_SAVED


def plain_settings(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """Those hyperparameters that a config could hold."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return all(map(is_plain, value.values() if isinstance(value, dict) else value))
        return value is None or type(value) in (bool, int, float, str)

    return {name: value for name, value in hparams.items() if is_plain(value)}


def class_paths(config: Any) -> Iterator[str]:
    """Every `class_path` in a config."""
    if isinstance(config, Mapping) and "class_path" in config:
        yield str(config["class_path"])
    if isinstance(config, Mapping):
        config = list(config.values())
    if isinstance(config, list):
        for value in config:
            yield from class_paths(value)


def imported_already(path: str) -> Any:
    """What a class path names, or None if finding that would run code."""
    module, _, name = path.rpartition(".")
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def check_harmless(config: Any) -> None:
    """Raise unless a checkpoint's config names only layers, optimizers and schedulers that are imported already."""
    for path in class_paths(config):
        found = imported_already(path)
        if not (isinstance(found, type) and issubclass(found, nn.Module | Optimizer | LRScheduler)):
            raise MisconfigurationException(
                f"The checkpoint's hyperparameters name {path}, and building that could run code. If you trust the "
                "file, load it with load_from_checkpoint(..., weights_only=False)."
            )
