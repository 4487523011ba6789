"""Fulmen: a small, fast PyTorch trainer with PyTorch Lightning's API."""

import gc
import importlib
import os
from typing import TYPE_CHECKING, Any

from .version import __version__

if TYPE_CHECKING:
    from .estimator.estimate import estimate
    from .fabric import Fabric
    from .planner.search import plan
    from .trainer.callbacks.callback import Callback
    from .trainer.datamodule import LightningDataModule
    from .trainer.module import LightningModule
    from .trainer.trainer import Trainer
    from .utils.random_state import seed_everything
    from .weights.loading import load_weights
    from .weights.saving import save_weights

__all__ = [
    "Callback",
    "Fabric",
    "LightningDataModule",
    "LightningModule",
    "Trainer",
    "__version__",
    "estimate",
    "load_weights",
    "plan",
    "save_weights",
    "seed_everything",
]

# Or else `torch.cuda.is_available()`, which a gradient scaler calls too, starts CUDA, and forked ranks cannot use it.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

_HOMES = {
    "Callback": ".trainer.callbacks.callback",
    "Fabric": ".fabric",
    "LightningDataModule": ".trainer.datamodule",
    "LightningModule": ".trainer.module",
    "Trainer": ".trainer.trainer",
    "estimate": ".estimator.estimate",
    "load_weights": ".weights.loading",
    "plan": ".planner.search",
    "save_weights": ".weights.saving",
    "seed_everything": ".utils.random_state",
}
_MODULES = (
    "accelerators",
    "callbacks",
    "cli",
    "compat",
    "demos",
    "errors",
    "fabric",
    "loggers",
    "plugins",
    "profilers",
    "strategies",
    "tuner",
    "utilities",
)


def __getattr__(name: str) -> Any:
    # On first use, so that `fulmen --help` answers without importing torch.
    if name in _MODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Importing makes no garbage, but would set off a collection over all of torch that takes longer than it does.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    except (ImportError, AttributeError):
        from .integrations.torch_internals import require

        require("Training")  # which says so if this torch is the cause
        raise
    finally:
        if was_collecting:
            gc.enable()
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
