"""One process that splits each batch over replicas of the module."""

from dataclasses import replace

import torch

from ..errors import MisconfigurationException
from ..integrations.torch_internals import require
from ..parallel.plan import ParallelPlan
from ..plugins.accelerators import Accelerator
from ..plugins.environments import ClusterEnvironment
from ..plugins.io.checkpoint_io import CheckpointIO
from ..plugins.precision import Precision
from ..plugins.registry import Registry
from .strategy import Strategy


class DataParallelStrategy(Strategy):
    """One process; each batch is split over replicas, whose results are weighted by their share of it.

    On CUDA the replicas run side by side in threads. On the CPU the module itself takes the parts in turn.

    Args:
        parallel_devices: One device for each replica. By default the Trainer's `devices` choose them.
    """

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(accelerator, checkpoint_io, precision_plugin, precision=precision)
        self.parallel_devices = [torch.device(device) for device in parallel_devices or []]

    @classmethod
    def register_strategies(cls, strategy_registry: Registry) -> None:
        strategy_registry.register("dp", cls, "One process; each batch is split over replicas of the module")

    def configure(self, devices: list[torch.device], num_nodes: int, environment: ClusterEnvironment) -> None:
        require("'dp'")
        if num_nodes > 1:
            raise MisconfigurationException(f"'dp' runs in one process, but num_nodes={num_nodes}. Use 'ddp'.")
        if self.sync_batchnorm:
            raise MisconfigurationException("'dp' cannot share batch statistics. Remove sync_batchnorm, or use 'ddp'.")
        self.parallel_devices = devices
        self.cluster_environment = environment

    @property
    def plan(self) -> ParallelPlan:
        return replace(super().plan, replica_devices=tuple(self.parallel_devices))

    def capture_obstacle(self) -> str:
        return "'dp' builds its replicas and threads anew in each step"
