"""Strategies: where a module runs, and how processes work together."""

from .ddp import DDPStrategy
from .parallel import ParallelStrategy
from .registry import StrategyRegistry
from .single_device import SingleDeviceStrategy
from .strategy import Strategy

__all__ = ["DDPStrategy", "ParallelStrategy", "SingleDeviceStrategy", "Strategy", "StrategyRegistry"]
