"""Naming the classes of Fulmen by their public paths, so that a saved config stays valid when a class moves."""

import importlib
import re

from ..utils.instantiation import imported_already

_PUBLIC_MODULES = ("callbacks", "loggers", "strategies", "plugins", "accelerators", "profilers", "tuner", "utilities")

# The key and its value, as YAML, JSON and TOML write them.
_CLASS_PATH = re.compile(r"""(class_path["']?\s*[:=]\s*["']?)(fulmen(?:\.\w+)+)""")


def with_public_paths(text: str) -> str:
    """A config's text, in which each public class of Fulmen has the path that the manual gives it."""
    return _CLASS_PATH.sub(lambda match: match[1] + _public_path(match[2]), text)


def _public_path(path: str) -> str:
    found = imported_already(path)
    name = path.rpartition(".")[2]
    for module_name in _PUBLIC_MODULES:
        module = importlib.import_module(f"fulmen.{module_name}")
        if name in module.__all__ and getattr(module, name) is found:  # two classes may share a name
            return f"{module.__name__}.{name}"
    return path
