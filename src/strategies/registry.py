"""The names that `Trainer(strategy=...)` takes."""

from ..plugins.registry import Registry
from .ddp import DDPStrategy
from .deepspeed import DeepSpeedStrategy
from .dp import DataParallelStrategy
from .fsdp import FSDPStrategy
from .model_parallel import ModelParallelStrategy
from .single_device import SingleDeviceStrategy
from .zero import DDPShardedStrategy


class _StrategyRegistry(Registry):
    def available_strategies(self) -> list[str]:
        """Every registered name."""
        return self.names()


StrategyRegistry = _StrategyRegistry("strategy", "fulmen.strategies", "register_strategies")

_WHOLE_WEIGHTS = (SingleDeviceStrategy, DataParallelStrategy, DDPStrategy, DDPShardedStrategy)
for _strategy in (*_WHOLE_WEIGHTS, FSDPStrategy, ModelParallelStrategy, DeepSpeedStrategy):
    _strategy.register_strategies(StrategyRegistry)
