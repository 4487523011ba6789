"""Import paths of earlier releases, which stand in programs, saved configs and pickles."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from .modules import Alias
from .table import PYTORCH


def _moves(old: str, new: str, names: str) -> dict[str, str]:
    """Modules that went from one package to another. `a=b` was renamed too."""
    entries = (entry.partition("=") for entry in names.split())
    return {f"{old}.{name}".strip("."): f"{new}.{renamed or name}".strip(".") for name, _, renamed in entries}


# Each old module, and those that have its names today.
MOVED = {
    **_moves("", "utils", "messages"),
    **_moves("plugins", "utils", "metric_objects nesting random_state shards storage"),
    **_moves("plugins", "plugins.io", "checkpoint_io serialization sharded_checkpoint"),
    **_moves("plugins", "plugins.precision", "fsdp_precision=fsdp"),
    **_moves("strategies", "strategies.launchers", "launcher script_launcher=script shipping spawn_launcher=spawn"),
    **_moves("strategies", "strategies.sharded", "fsdp_model fsdp_options fsdp_units lockstep mesh meta_init"),
    **_moves("trainer", "", "cli commands compat data loggers tuner"),
    **_moves("trainer", "utils", "helpers inspection=modes replacing throughput"),
    **_moves("trainer", "trainer.run", "hooks"),
    **_moves("trainer", "trainer.setup", "checks compiling defaults flags hand_back reports unused_overrides"),
    **_moves("trainer", "trainer.state", "states"),
    **_moves("trainer", "trainer.metrics", "metric_sync=sync series"),
    **_moves("trainer", "trainer.profilers", "summary"),
    **_moves("trainer.cli", "cli", "config_files explanations lightning_cli parser save_config"),
    **_moves("trainer.commands", "commands", "curves doctor main plot"),
    **_moves("trainer.compat", "compat", "extras finder modules script table"),
    **_moves("trainer.data", "data", "combined feed indices sampling source workers"),
    **_moves("trainer.loggers", "loggers", "comet csv=csv_logs folder logger mlflow tensorboard uploads values wandb"),
    **_moves("trainer.tuner", "tuner", "batch_size learning_rate trial tuner"),
    "trainer.cli.instantiation": "utils.instantiation",
    "trainer.checkpoints.format": "trainer.state.format",
    "trainer.checkpoints.instantiate": "trainer.loading",
    "trainer.checkpoints.locate": "trainer.setup.locate",
    "trainer.hardware": "strategies.from_flags",
    "trainer.type_names": "compat.type_names",
}

RETIRED = ("strategies.bulletin", "trainer.data.slot", "trainer.loops.agreement", "trainer.progress", "trainer.signals")
"""Inner parts of a pickled Trainer. They load as bare objects, and the Trainer builds new ones."""


class _OldPath(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = self.__name__.partition(".")[2]
        if name.startswith("__"):
            raise AttributeError(name)
        if path in RETIRED:
            return SimpleNamespace
        if f"{path}.{name}" in MOVED:
            return importlib.import_module(f"{self.__name__}.{name}")
        return getattr(importlib.import_module(f"fulmen.{MOVED[path]}"), name)


class _Finder:
    """It is asked last, and so only for what has no file."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        is_served = old in MOVED or old in RETIRED or (old.startswith("loggers.") and old in PYTORCH)
        return ModuleSpec(name, self, is_package=True) if package == "fulmen" and is_served else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        path = spec.name.partition(".")[2]
        return _OldPath(spec.name) if path in MOVED or path in RETIRED else Alias(spec.name, path, PYTORCH[path])

    def exec_module(self, module: ModuleType) -> None:
        pass


def serve_old_paths() -> None:
    """Make the paths of this file importable."""
    sys.meta_path.append(_Finder())
