"""The names that `Trainer(strategy=...)` takes."""

from ..plugins.registry import Registry
from .ddp import DDPStrategy
from .single_device import SingleDeviceStrategy


class _StrategyRegistry(Registry):
    def available_strategies(self) -> list[str]:
        """Every registered name."""
        return self.names()


StrategyRegistry = _StrategyRegistry("strategy", "fulmen.strategies", "register_strategies")

for _strategy in (SingleDeviceStrategy, DDPStrategy):
    _strategy.register_strategies(StrategyRegistry)
