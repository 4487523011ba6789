"""The argument parser."""

import inspect
import locale
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
import yaml
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .. import accelerators, callbacks, loggers, profilers  # noqa: F401  (a class is found by its name once imported)
from ..errors import MisconfigurationException
from ..integrations.jsonargparse import parser_actions, read_parents_as, refuses_none
from ..trainer.callbacks.callback import Callback
from ..trainer.datamodule import LightningDataModule
from ..trainer.module import LightningModule
from ..trainer.trainer import Trainer
from ..utils.messages import import_extra
from ..utils.moved_classes import migrate_text
from .config_files import MOST_BYTES, MOST_LEVELS, ConfigError, check_text, too_large, with_own_class_paths
from .explanations import arguments_of, explain
from .public_paths import with_public_paths

jsonargparse: Any = import_extra("jsonargparse", "cli")

_MODE = "fulmen_yaml"
_load_yaml = jsonargparse.get_loader("yaml")
_empty_keys: ContextVar[set[str] | None] = ContextVar("empty_keys", default=None)


def _load(text: str) -> Any:
    """jsonargparse gives this every text that may be YAML: files, files that those name, and single values."""
    outline = check_text(text)
    if (empty_keys := _empty_keys.get()) is not None:
        empty_keys.update(outline.empty_keys)
    try:
        return _load_yaml(with_own_class_paths(text))
    except MisconfigurationException:
        raise
    except ValueError as error:  # as for `!!int many`
        raise ConfigError(f"A value cannot be read: {error}.") from None


def _dump(data: Any) -> str:
    """With `multifile`, jsonargparse writes a section's own file through this, and not through the parser's `dump`."""
    return with_public_paths(yaml.safe_dump(data, sort_keys=False, allow_unicode=True))


jsonargparse.set_loader(_MODE, _load, (yaml.YAMLError,))
jsonargparse.set_dumper(_MODE, _dump)


def _switch_to_utf8() -> None:
    for name in ("C.UTF-8", "en_US.UTF-8"):
        with suppress(locale.Error):
            locale.setlocale(locale.LC_CTYPE, name)
            return


@contextmanager
def _reading_configs() -> Iterator[None]:
    """Collect the keys without a value, and read files as UTF-8: jsonargparse goes by the locale, but YAML does not."""
    if _empty_keys.get() is not None:
        yield
        return
    before = locale.setlocale(locale.LC_CTYPE)
    is_utf8 = locale.getpreferredencoding(False).lower() == "utf-8"
    if not is_utf8:
        _switch_to_utf8()
    token = _empty_keys.set(set())
    try:
        yield
    finally:
        _empty_keys.reset(token)
        if not is_utf8:
            locale.setlocale(locale.LC_CTYPE, before)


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
        self._files_read: dict[str, str] = {}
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

    def _prefer_class(self, key: str, class_path: str) -> None:
        """Make this class the section's default, and take it too where a config names a parent of it."""
        action = next(action for action in parser_actions(self) if action.dest == key)
        self.set_defaults({key: {"class_path": class_path}})
        read_parents_as(action, class_path)

    def take_as_defaults(self, key: str, section: Any, values: dict[str, Any]) -> None:
        """Make those of the values that the class in this parsed section takes its defaults."""
        if section and "class_path" in section:
            accepted = arguments_of(section["class_path"])
            taken = {name: value for name, value in values.items() if name in accepted}
            self.set_defaults({key: {"class_path": section["class_path"], "init_args": taken}})
        else:
            # A link, which has a `compute_fn`, takes no default.
            known = {action.dest for action in parser_actions(self) if not hasattr(action, "compute_fn")}
            self.set_defaults({f"{key}.{name}": value for name, value in values.items() if f"{key}.{name}" in known})

    def parse_args(self, args: Any = None, *rest: Any, **kwargs: Any) -> Any:
        """Read the command line, and the files that it names."""
        for word in sys.argv[1:] if args is None else args:
            key = str(word).partition("=")[0]
            if key.startswith("--") and key.count(".") >= MOST_LEVELS:
                self.error(f"{key[:40]}... has more than the {MOST_LEVELS} parts that a key may have.")
        with _reading_configs():
            return super().parse_args(args, *rest, **kwargs)

    def parse_object(self, *args: Any, **kwargs: Any) -> Any:
        """Read a config that is a dict or namespace, and the files that it names."""
        with _reading_configs():
            return super().parse_object(*args, **kwargs)

    def validate(self, *args: Any, **kwargs: Any) -> None:
        """Also refuse a key that was left without a value, if its type has no `None`. jsonargparse skips those."""
        super().validate(*args, **kwargs)
        config = args[0] if args else {}
        empty_keys = _empty_keys.get() or ()
        for action in parser_actions(self):
            is_empty = action.dest.rpartition(".")[2] in empty_keys and config.get(action.dest, 0) is None
            if is_empty and action.default is not None and refuses_none(self, action, config):
                raise TypeError(f'Parser key "{action.dest}": it has no value. Give one, or remove it.')

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Read a config file."""
        name = self._reading = os.path.abspath(path)
        try:
            if os.path.isfile(name) and os.path.getsize(name) > MOST_BYTES:
                raise too_large()
            with _reading_configs():
                config = super().parse_path(path, *args, **kwargs)
        except UnicodeDecodeError:
            self.error("It is not UTF-8 text. Save it as that.")
        except (ConfigError, MisconfigurationException) as error:
            self.error(str(error))
        self._reading = None
        return config

    def parse_string(self, content: str, *args: Any, **kwargs: Any) -> Any:
        """Read a config's text."""
        if self._reading is not None:
            self._files_read.setdefault(self._reading, content)
        try:
            is_empty = self.parser_mode != "jsonnet" and not check_text(content).values
        except ConfigError as error:
            self.error(str(error))
        if is_empty and self._reading is not None:
            return jsonargparse.Namespace()
        # Other parser modes than ours, such as omegaconf, do not go through `_load`.
        return super().parse_string(migrate_text(content), *args, **kwargs)

    def dump(self, *args: Any, **kwargs: Any) -> str:
        """A config as text, which names Fulmen's classes by their public paths."""
        return with_public_paths(super().dump(*args, **kwargs))

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """End the program with exit code 2, and say what is wrong in which file."""
        if not self.exit_on_error:
            super().error(message, ex)
        parsers = [self, *self._subparsers_by_name.values()]
        keys = {action.dest for parser in parsers for action in parser_actions(parser)}
        files = {file: text for parser in parsers for file, text in parser._files_read.items()}
        failed = next((parser._reading for parser in parsers if parser._reading), None)
        print(f"error: {explain(message, keys, files, failed)}", file=sys.stderr)
        sys.exit(2)
