"""Strategies: where a module runs, and how processes work together."""

from .ddp import DDPStrategy
from .dp import DataParallelStrategy
from .fsdp import FSDPStrategy
from .model_parallel import ModelParallelStrategy
from .parallel import ParallelStrategy
from .registry import StrategyRegistry
from .single_device import SingleDeviceStrategy
from .strategy import Strategy
from .zero import DDPShardedStrategy

__all__ = [
    "DDPShardedStrategy",
    "DDPStrategy",
    "DataParallelStrategy",
    "FSDPStrategy",
    "ModelParallelStrategy",
    "ParallelStrategy",
    "SingleDeviceStrategy",
    "Strategy",
    "StrategyRegistry",
]
