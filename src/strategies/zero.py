"""DDP with the optimizer's state sharded over the ranks (ZeRO stage 1)."""

from dataclasses import replace
from typing import Any

from torch.optim import LBFGS, Optimizer

from ..errors import MisconfigurationException
from ..parallel.coupling import check_uncoupled
from ..parallel.optimizer_rules import check_takes_hooks
from ..parallel.plan import ParallelPlan
from ..parallel.zero import OptimizerShard, full_state, needs_all_parameters
from ..plugins.registry import Registry
from .ddp import DDPStrategy


class DDPShardedStrategy(DDPStrategy):
    """DDP in which each rank keeps the optimizer state of a share of the parameters, updates those, and sends them.

    It takes the arguments of `DDPStrategy`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self._averaging_period is not None:
            raise MisconfigurationException(
                "model_averaging_period lets the ranks' weights differ, which a sharded optimizer cannot. Use "
                "DDPStrategy."
            )
        self._shares: dict[Optimizer, OptimizerShard] = {}

    @classmethod
    def register_strategies(cls, strategy_registry: Registry) -> None:
        for name, start_method in (("ddp_sharded", "popen"), ("ddp_sharded_spawn", "spawn")):
            description = f"As {name.replace('_sharded', '')}, with the optimizer's state sharded over the ranks"
            strategy_registry.register(name, cls, description, start_method=start_method)
            strategy_registry.register(
                f"{name}_find_unused_parameters_false",
                cls,
                f"As {name}; a step must use every parameter",
                start_method=start_method,
                find_unused_parameters=False,
            )

    def capture_obstacle(self) -> str:
        return "a sharded optimizer hands parameters and gradients around on the host in each step"

    @property
    def plan(self) -> ParallelPlan:
        plan = super().plan
        assert plan.ddp is not None
        return replace(plan, ddp=replace(plan.ddp, shards_optimizer=True))

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, LBFGS):
            raise needs_all_parameters(optimizer)
        offloads = self.plan.offloads_optimizer
        if (self.ranks.is_distributed or offloads) and optimizer not in self._shares:
            check_takes_hooks(optimizer, type(self).__name__)
            check_uncoupled(optimizer, self.models, "strategy='ddp'")
            self._shares[optimizer] = OptimizerShard(optimizer, self.ranks, type(self).__name__, offloads)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return full_state(optimizer, self.ranks)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        if optimizer in self._shares:
            self._shares[optimizer].load_state(state)
        else:
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        while self._shares:
            self._shares.popitem()[1].release()
        super().teardown()
