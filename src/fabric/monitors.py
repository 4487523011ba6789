"""Watching a loop of your own: its speed, and jumps of its loss."""

from typing import Any

import torch

from ..utils.spikes import SpikeWatch
from ..utils.throughput import Throughput, get_available_flops
from .fabric import Fabric


class ThroughputMonitor(Throughput):
    """A `Throughput` that knows the Fabric's device and ranks, and writes to its loggers.

    Args:
        fabric: The Fabric.
        kwargs: For `Throughput`. `available_flops` is needed for the MFU, except on an A100, H100 or H200.
    """

    def __init__(self, fabric: Fabric, **kwargs: Any) -> None:
        dtype = getattr(fabric.strategy.precision_plugin, "dtype", torch.float32)
        peak = get_available_flops(fabric.device, dtype)
        group_size = fabric.world_size // len(fabric.strategy.ranks.data_ranks)
        defaults: dict[str, Any] = {
            "available_flops": peak,
            "world_size": fabric.world_size,
            "devices_per_batch": group_size,
        }
        super().__init__(**defaults | kwargs)
        self._fabric = fabric
        self.step = -1

    def compute_and_log(self, step: int | None = None) -> dict[str, float]:
        """Log what `compute` returns, by default as the step after the last one."""
        self.step = self.step + 1 if step is None else step
        figures = self.compute()
        self._fabric.log_dict(figures, self.step)
        return figures


class SpikeDetection(SpikeWatch):
    """A callback that raises `TrainingSpikeException` on all ranks when one's loss is far worse than its recent mean.

    It takes the arguments of the Trainer's. The loop calls
    `fabric.call("on_train_batch_end", fabric=fabric, loss=loss, batch=batch, batch_idx=index)`.
    """

    def on_train_batch_end(self, fabric: Fabric, loss: Any, batch: Any, batch_idx: int) -> None:
        """Judge a loss. Every rank has to call this."""
        self.judge(fabric.strategy, loss, batch_idx, batch_idx >= self.warmup, ".")
