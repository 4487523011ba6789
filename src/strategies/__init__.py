"""Strategies: where a module runs, and how processes work together."""

from ..distributed.topology import Topology
from ..parallel.model import ParallelModel as PlacedModel
from ..utils.placeholder import is_on_this_rank
from .ddp import DDPStrategy
from .deepspeed import DeepSpeedStrategy
from .dp import DataParallelStrategy
from .from_flags import build_strategy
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
    "DeepSpeedStrategy",
    "FSDPStrategy",
    "ModelParallelStrategy",
    "ParallelStrategy",
    "PlacedModel",
    "SingleDeviceStrategy",
    "Strategy",
    "StrategyRegistry",
    "Topology",
    "build_strategy",
    "is_on_this_rank",
]
