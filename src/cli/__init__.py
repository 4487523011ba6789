"""A command line and YAML configs for training. It needs the `cli` extra."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..compat.type_names import LRSchedulerType, LRSchedulerTypeUnion
from ..utils.instantiation import instantiate_class, instantiate_module
from .lightning_cli import ArgsType, LightningCLI
from .parser import LightningArgumentParser, LRSchedulerTypeTuple, ReduceLROnPlateau
from .save_config import SaveConfigCallback

OptimizerCallable = Callable[[Iterable[Any]], Optimizer]
"""The type of a module's argument through which a config chooses the optimizer."""

LRSchedulerCallable = Callable[[Optimizer], LRScheduler | ReduceLROnPlateau]
"""The same for the scheduler."""

__all__ = [
    "ArgsType",
    "LRSchedulerCallable",
    "LRSchedulerType",
    "LRSchedulerTypeTuple",
    "LRSchedulerTypeUnion",
    "LightningArgumentParser",
    "LightningCLI",
    "OptimizerCallable",
    "ReduceLROnPlateau",
    "SaveConfigCallback",
    "instantiate_class",
    "instantiate_module",
]
