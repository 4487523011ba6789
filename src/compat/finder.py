"""Putting the aliases in the way of `import lightning`, here and in the processes that this one starts."""

import importlib.machinery
import logging
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ..errors import MisconfigurationException
from ..version import LIGHTNING_API_VERSION
from .modules import PATHS, Alias
from .table import ROOTS

_STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")
_DISTRIBUTIONS = ("lightning", "pytorch-lightning", "lightning-fabric")


class _Finder:
    """Finds and loads the modules of the table, and answers for Lightning's package metadata."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name in PATHS else None  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return Alias(spec.name, *PATHS[spec.name])

    def exec_module(self, module: ModuleType) -> None:
        pass

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        name = str(getattr(context, "name", None)).lower().replace("_", "-")
        if name in _DISTRIBUTIONS:
            from importlib.metadata import Distribution

            class Served(Distribution):
                def read_text(self, filename: str) -> str | None:
                    if filename == "METADATA":
                        return f"Name: {name}\nVersion: {LIGHTNING_API_VERSION}\n"
                    return None

                def locate_file(self, path: Any) -> Any:
                    raise FileNotFoundError(path)

            yield Served()


def _is_wanted(record: logging.LogRecord) -> bool:
    """Programs silence Lightning through its loggers' names."""
    names = ("lightning", "lightning.pytorch", "pytorch_lightning")
    levels = (logging.getLogger(name + part).level for name in names for part in ("", ".utilities.rank_zero"))
    return record.levelno >= max(levels)


def install() -> None:
    """From now on, serve `lightning`, `pytorch_lightning` and `lightning_fabric` from Fulmen.

    Call it before anything imports them. Python processes that this one starts do the same.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if imported := [root for root in ROOTS if root in sys.modules]:
        raise MisconfigurationException(
            f"{imported[0]} is imported already, so Fulmen cannot take its place. Call fulmen.compat.install() before "
            "the other imports (in a notebook, restart the kernel), or start the script with `fulmen run`."
        )
    sys.meta_path.insert(0, _Finder())
    logging.getLogger("fulmen").addFilter(_is_wanted)
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", _STARTUP_FOLDER)]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP_FOLDER, *others])
