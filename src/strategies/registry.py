"""The names that `Trainer(strategy=...)` takes."""

from ..plugins.registry import Registry
from .ddp import DDPStrategy
from .dp import DataParallelStrategy
from .fsdp import FSDPStrategy
from .single_device import SingleDeviceStrategy
from .zero import DDPShardedStrategy


class _StrategyRegistry(Registry):
    def available_strategies(self) -> list[str]:
        """Every registered name."""
        return self.names()


StrategyRegistry = _StrategyRegistry("strategy", "fulmen.strategies", "register_strategies")

for _strategy in (SingleDeviceStrategy, DataParallelStrategy, DDPStrategy, DDPShardedStrategy, FSDPStrategy):
    _strategy.register_strategies(StrategyRegistry)
