"""The argument parser."""

import copy
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import torch
import yaml
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .. import accelerators, callbacks, loggers, profilers  # noqa: F401  (a class is found by its name once imported)
from ..errors import MisconfigurationException
from ..trainer.callbacks.callback import Callback
from ..trainer.datamodule import LightningDataModule
from ..trainer.module import LightningModule
from ..trainer.trainer import Trainer
from ..utils.messages import import_extra
from .config_files import check_file, keys_without_value, with_own_class_paths
from .explanations import arguments_of, explain

jsonargparse: Any = import_extra("jsonargparse", "cli")

_MODE = "fulmen_yaml"
_load_yaml = jsonargparse.get_loader("yaml")
jsonargparse.set_loader(_MODE, lambda text: _load_yaml(with_own_class_paths(text)), (yaml.YAMLError,))
jsonargparse.set_dumper(_MODE, lambda data: yaml.safe_dump(data, sort_keys=False, allow_unicode=True))

_empty_keys: ContextVar[set[str] | None] = ContextVar("empty_keys", default=None)


@contextmanager
def _reading_configs() -> Iterator[None]:
    """jsonargparse reads files in the locale's encoding and has no setting for it, but YAML is UTF-8."""
    if _empty_keys.get() is not None:
        yield
        return
    kind = jsonargparse.Path
    original, empty = kind.read_text, set[str]()

    def read_text(path: Any) -> str:
        if os.path.isfile(path.absolute):
            with open(path.absolute, encoding="utf-8-sig") as file:
                text = file.read()
        else:
            text = original(path)
        empty.update(keys_without_value(text))
        return text

    kind.read_text, token = read_text, _empty_keys.set(empty)
    try:
        yield
    finally:
        kind.read_text = original
        _empty_keys.reset(token)


class ReduceLROnPlateau(torch.optim.lr_scheduler.ReduceLROnPlateau):
    """torch's scheduler, with the name of the metric that it follows as an argument."""

    def __init__(self, optimizer: Optimizer, monitor: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(optimizer, *args, **kwargs)
        self.monitor = monitor


LRSchedulerTypeTuple = (LRScheduler, ReduceLROnPlateau)


class LightningArgumentParser(jsonargparse.ArgumentParser):  # type: ignore[misc]
    """A `jsonargparse.ArgumentParser` that takes modules, callbacks, optimizers and schedulers, with short errors."""

    def __init__(
        self,
        *args: Any,
        description: str = "Train and evaluate a model.",
        env_prefix: str = "PL",
        default_env: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("parser_mode", _MODE)
        super().__init__(*args, description=description, env_prefix=env_prefix, default_env=default_env, **kwargs)
        self.callback_keys: list[str] = []
        self._optimizers: dict[str, tuple[Any, str]] = {}
        self._lr_schedulers: dict[str, tuple[Any, str]] = {}
        self._files_read: list[str] = []
        self._reading: str | None = None
        self._subparsers_by_name: dict[str, LightningArgumentParser] = {}

    def add_lightning_class_args(
        self, lightning_class: Callable[..., Any], nested_key: str, subclass_mode: bool = False, required: bool = True
    ) -> Any:
        """Add the arguments of a Trainer, module, data module or callback, or with `subclass_mode` of any subclass."""
        kind: Any = lightning_class
        if not inspect.isclass(kind):
            kind = import_extra("jsonargparse.typing", "cli").class_from_function(kind)
        if not issubclass(kind, Trainer | LightningModule | LightningDataModule | Callback):
            raise MisconfigurationException(
                f"{kind.__name__} is no Trainer, module, data module or callback of Fulmen's."
            )
        if issubclass(kind, Callback):
            self.callback_keys.append(nested_key)
        if subclass_mode:
            return self.add_subclass_arguments(kind, nested_key, fail_untyped=False, required=required)
        is_built_later = issubclass(kind, Trainer)
        return self.add_class_arguments(
            kind, nested_key, fail_untyped=False, instantiate=not is_built_later, sub_configs=True
        )

    def add_optimizer_args(
        self, optimizer_class: Any = (Optimizer,), nested_key: str = "optimizer", link_to: str = "AUTOMATIC"
    ) -> None:
        """Add an optimizer's arguments, or for a tuple of classes those of any subclass.

        With `link_to`, that argument gets its `class_path` and `init_args`. Otherwise it is the module's optimizer.
        """
        self._add_unbuilt(optimizer_class, nested_key, skip="params")
        self._optimizers[nested_key] = optimizer_class, link_to

    def add_lr_scheduler_args(
        self,
        lr_scheduler_class: Any = LRSchedulerTypeTuple,
        nested_key: str = "lr_scheduler",
        link_to: str = "AUTOMATIC",
    ) -> None:
        """As `add_optimizer_args`, for a scheduler."""
        self._add_unbuilt(lr_scheduler_class, nested_key, skip="optimizer")
        self._lr_schedulers[nested_key] = lr_scheduler_class, link_to

    def _add_unbuilt(self, kind: Any, key: str, skip: str) -> None:
        if isinstance(kind, tuple):
            self.add_subclass_arguments(kind, key, instantiate=False, fail_untyped=False, skip={skip})
        else:
            self.add_class_arguments(kind, key, instantiate=False, fail_untyped=False, skip={skip}, sub_configs=True)

    @contextmanager
    def _unread(self, *keys: str) -> Iterator[None]:
        """Skip these sections if they name a class, as their keys can only be checked once the class is known."""
        actions = [action for action in self._actions if action.dest in keys and hasattr(action, "_check_type")]
        for action in actions:
            action._check_type_ = lambda *args, **kwargs: None
        try:
            yield
        finally:
            for action in actions:
                del action._check_type_

    def _prefer_class(self, key: str, class_path: str) -> None:
        """Make this class the section's default, and take it too where a config names a parent of it."""
        action = next(action for action in self._actions if action.dest == key)
        self.set_defaults({key: {"class_path": class_path}})
        action._check_type_ = partial(_check_as_subclass, action, class_path)

    def take_as_defaults(self, key: str, section: Any, values: dict[str, Any]) -> None:
        """Make those of the values that the class in this parsed section takes its defaults."""
        if section and "class_path" in section:
            accepted = arguments_of(section["class_path"])
            taken = {name: value for name, value in values.items() if name in accepted}
            self.set_defaults({key: {"class_path": section["class_path"], "init_args": taken}})
        else:
            known = {action.dest for action in self._actions if not hasattr(action, "compute_fn")}  # links have one
            self.set_defaults({f"{key}.{name}": value for name, value in values.items() if f"{key}.{name}" in known})

    def parse_args(self, *args: Any, **kwargs: Any) -> Any:
        """Read the command line, and the files that it names."""
        with _reading_configs():
            return super().parse_args(*args, **kwargs)

    def parse_object(self, *args: Any, **kwargs: Any) -> Any:
        """Read a config that is a dict or namespace, and the files that it names."""
        with _reading_configs():
            return super().parse_object(*args, **kwargs)

    def validate(self, *args: Any, **kwargs: Any) -> None:
        """Also refuse a key that was left without a value, if its type has no `None`. jsonargparse skips those."""
        super().validate(*args, **kwargs)
        config = args[0] if args else {}
        for action in self._actions:
            is_empty = (
                action.dest.rpartition(".")[2] in (_empty_keys.get() or ()) and config.get(action.dest, 0) is None
            )
            if is_empty and action.default is not None and hasattr(action, "_typehint"):
                try:
                    self._check_value_key(action, None, action.dest, config)
                except TypeError:
                    raise TypeError(f'Parser key "{action.dest}": it has no value. Give one, or remove it.') from None

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Read a config file."""
        name = self._reading = os.path.abspath(path)
        try:
            is_empty = os.path.isfile(name) and not check_file(name)
            self._files_read += [name] * os.path.isfile(name)
            with _reading_configs():
                config = jsonargparse.Namespace() if is_empty else super().parse_path(path, *args, **kwargs)
        except MisconfigurationException as error:
            self.error(str(error))
        self._reading = None
        return config

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """End the program with exit code 2, and say what is wrong in which file."""
        if not self.exit_on_error:
            super().error(message, ex)
        parsers = [self, *self._subparsers_by_name.values()]
        keys = {action.dest for parser in parsers for action in parser._actions}
        files = [file for parser in parsers for file in parser._files_read]
        failed = next((parser._reading for parser in parsers if parser._reading), None)
        print(f"error: {explain(message, keys, files, failed)}", file=sys.stderr)
        sys.exit(2)


def _check_as_subclass(action: Any, class_path: str, value: Any, **options: Any) -> Any:
    check, config = partial(type(action)._check_type_, action), options.get("cfg")
    read = check(copy.copy(value), **options | {"cfg": config and config.clone()})  # checking changes both
    parents = pkgutil.resolve_name(class_path).__mro__[1:]
    if isinstance(read, jsonargparse.Namespace) and pkgutil.resolve_name(read["class_path"]) in parents:
        value = read
        value["class_path"] = class_path
    return check(value, **options)
