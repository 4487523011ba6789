"""The profilers that come with Fulmen."""

import importlib

from ...utils.messages import unknown_choice
from .profiler import Profiler

_CLASS_NAMES = {"simple": "SimpleProfiler", "advanced": "AdvancedProfiler", "pytorch": "PyTorchProfiler"}


def profiler_named(name: str) -> Profiler:
    """The profiler that `Trainer(profiler=name)` means."""
    key = name.lower()
    if key not in _CLASS_NAMES:
        raise unknown_choice("profiler", name, _CLASS_NAMES)
    profiler: Profiler = getattr(importlib.import_module(f"{__name__}.{key}"), _CLASS_NAMES[key])()
    return profiler
