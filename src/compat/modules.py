"""Modules that find their names in the alias table, each when it is first used."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from .table import ABSENT, PYTORCH, ROOTS

_PACKAGE = __name__.partition(".")[0]
_HOMES = ("utilities", "callbacks", "loggers", "strategies", "plugins", "accelerators", "tuner", "profilers")
_CORE = ("Callback", "Fabric", "LightningDataModule", "LightningModule", "Trainer", "seed_everything")

PATHS = {f"{root}.{path}".rstrip("."): (path, names) for root, paths in ROOTS.items() for path, names in paths.items()}


def _ours(path: str) -> ModuleType:
    return importlib.import_module(f"{_PACKAGE}.{path}".rstrip("."))


class Alias(ModuleType):
    """One path of the table."""

    def __init__(self, name: str, path: str, names: str) -> None:
        super().__init__(name, f"Lightning's `{path}`, served by Fulmen.")
        self.__path__ = []
        self._alias_path = path
        self._alias_homes = {entry.partition("=")[0]: entry.partition("=")[2] for entry in names.split()}

    def _names(self) -> dict[str, str]:
        if "*" in self._alias_homes:
            whole = dict.fromkeys(_ours(self._alias_path).__all__, f"{self._alias_path}:")
            self._alias_homes = {name: home for name, home in (self._alias_homes | whole).items() if name != "*"}
        return self._alias_homes

    def __reduce__(self) -> tuple[Any, ...]:
        return _served, (self.__name__,)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._names()})

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in self._names() if not each.startswith("_")]
        if (child := f"{self.__name__}.{name}") in PATHS or child in sys.modules:
            return importlib.import_module(child)
        if (name.startswith("__") and name != "__version__") or name not in self._names():
            raise AttributeError(f"{self.__name__}, as Fulmen serves it, has no {name!r}.")
        setattr(self, name, value := _find(name, self._names()[name]))
        if name != "__version__" and not self.__name__.startswith(_PACKAGE):
            is_old_name = self.__name__.startswith(("pytorch_lightning", "lightning_fabric"))
            _name_classes("pytorch_lightning" if is_old_name else "lightning.pytorch", value)
        return value


def _served(name: str) -> ModuleType:
    """An alias, also in a process that has only been sent a function which uses it."""
    if not name.startswith(_PACKAGE):
        _ours("compat").install()
    return importlib.import_module(name)


def _find(name: str, home: str) -> Any:
    if home:
        path, _, own_name = home.partition(":")
        return getattr(_ours(path), own_name or name)
    if name in _CORE:
        return getattr(_ours(""), name)
    for path in _HOMES:
        if name in _ours(path).__all__:
            return getattr(_ours(path), name)
    extras = _ours("compat.extras")
    if name in ABSENT:
        return extras.absent(name)
    return getattr(extras, name)


@functools.cache
def _pickled_classes() -> dict[type, str]:
    """The classes of callbacks and loggers, each with the deepest path that has it."""
    classes = {}
    for path in sorted(PYTORCH, key=lambda path: path.count(".")):
        if path.startswith(("callbacks.", "loggers.")):
            for entry in PYTORCH[path].split():
                name, _, home = entry.partition("=")
                if name not in ABSENT and isinstance(value := _find(name, home), type):
                    classes[value] = path
    return classes


def _name_classes(root: str, asked_for: Any) -> None:
    """Have pickles name those classes by Lightning's paths, which are the ones on libraries' allow-lists.

    A class belongs to the root that it was last imported from, and until then to the first that was used.
    """
    for kind, path in _pickled_classes().items():
        if kind is asked_for or kind.__module__.startswith(_PACKAGE):
            kind.__module__ = f"{root}.{path}"


def add_deep_paths(module_name: str) -> None:
    """Give a public module Lightning's submodules, as in `fulmen.callbacks.early_stopping`."""
    start = module_name.partition(".")[2]
    for path, names in PYTORCH.items():
        if path.startswith(f"{start}."):
            name = f"{_PACKAGE}.{path}"
            alias = sys.modules.setdefault(name, Alias(name, path, names))
            parent, _, child = name.rpartition(".")
            vars(sys.modules[parent]).setdefault(child, alias)
