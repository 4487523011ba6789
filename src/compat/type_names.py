"""Names for annotating hooks."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Union

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..trainer.optimizers import LRSchedulerConfig

STEP_OUTPUT = torch.Tensor | Mapping[str, Any] | None
TRAIN_DATALOADERS = EVAL_DATALOADERS = Any
LRSchedulerTypeUnion = LRSchedulerPLType = LRScheduler | ReduceLROnPlateau
LRSchedulerType = type[LRScheduler] | type[ReduceLROnPlateau]
LRSchedulerTypeTuple = (LRScheduler, ReduceLROnPlateau)


class LRSchedulerConfigType(TypedDict, total=False):
    """A scheduler's dict in what `configure_optimizers` returns."""

    scheduler: LRScheduler
    name: str | None
    interval: str
    frequency: int
    reduce_on_plateau: bool
    monitor: str | None
    strict: bool


class OptimizerConfig(TypedDict):
    """An optimizer's dict in what `configure_optimizers` returns."""

    optimizer: Optimizer


class OptimizerLRSchedulerConfig(OptimizerConfig, total=False):
    """The same with a scheduler."""

    lr_scheduler: LRScheduler | LRSchedulerConfigType
    monitor: str


OptimizerLRScheduler = (
    Optimizer
    | Sequence[Optimizer | OptimizerConfig]
    | tuple[Sequence[Optimizer], Sequence[LRScheduler | LRSchedulerConfig | LRSchedulerConfigType]]
    | OptimizerConfig
    | None
)

# These are `Union`s so that code can join them to a name in quotes.
_PATH = Union[str, Path]  # noqa: UP007
_DEVICE = Union[torch.device, str, int]  # noqa: UP007
_MAP_LOCATION_TYPE = _DEVICE | Callable[..., Any] | dict[_DEVICE, _DEVICE] | None
_NUMBER = int | float
_METRIC = Any
_EVALUATE_OUTPUT = list[Mapping[str, float]]
_PREDICT_OUTPUT = list[Any] | list[list[Any]]
