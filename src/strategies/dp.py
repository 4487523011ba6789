"""One process that splits each batch over replicas of the module."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..errors import MisconfigurationException
from ..plugins.accelerators import Accelerator
from ..plugins.environments import ClusterEnvironment
from ..plugins.io.checkpoint_io import CheckpointIO
from ..plugins.precision import Precision
from ..plugins.registry import Registry
from ..utils.metric_objects import is_metric
from .placed import PlacedModel, runs_own_backward
from .replica_results import LogRecorder, merge_outputs, merge_training_outputs, replay_logs, split_batch
from .strategy import Strategy
from .transfer import move_data_to_device


class _Replicas(PlacedModel):
    """Runs a method on each part of the batch, and merges the results."""

    def shard(self, training: bool) -> None:
        has_replicas = len(self.strategy.parallel_devices) > 1
        if has_replicas and training and runs_own_backward(self.module):
            raise MisconfigurationException(
                "Under 'dp' each replica runs training_step, so manual optimization would step for each. Use 'ddp'."
            )
        if has_replicas and self.strategy.root_device.type == "cuda" and any(map(is_metric, self.module.modules())):
            raise MisconfigurationException(
                "On CUDA, 'dp' runs copies of the module, whose updates to torchmetrics would be lost. Use 'ddp'."
            )
        super().shard(training)

    def run(self, method: str, trains: bool, *args: Any) -> Any:
        parts, sizes = split_batch(args[0], len(self.strategy.parallel_devices))
        if len(parts) == 1:
            return super().run(method, trains, *args)
        recorders = [LogRecorder() for _ in parts]
        jobs = [functools.partial(self._run_part, method, recorder, args[1:]) for recorder in recorders]
        with self.strategy.precision_plugin.forward_context():
            if self.strategy.root_device.type == "cuda":
                outputs = self._run_side_by_side(jobs, parts)
            else:
                outputs = [job(self.module, part) for job, part in zip(jobs, parts, strict=True)]
        replay_logs(self.module, recorders, sizes, self.strategy.root_device)
        merge = merge_training_outputs if method == "training_step" else merge_outputs
        return self.strategy.precision_plugin.convert_output(merge(outputs, sizes))

    def _run_part(self, method: str, recorder: LogRecorder, rest: tuple[Any, ...], replica: Any, part: Any) -> Any:
        with (
            recorder.standing_in(replica),
            self.strategy.precision_plugin.forward_context(),
        ):  # threads do not inherit it
            return getattr(replica, method)(part, *rest)

    def _run_side_by_side(self, jobs: Sequence[Callable[..., Any]], parts: list[Any]) -> list[Any]:
        devices = self.strategy.parallel_devices[: len(parts)]
        replicas = nn.parallel.replicate(self.module, devices, detach=not torch.is_grad_enabled())
        inputs = []
        for replica, part, device in zip(replicas, parts, devices, strict=True):
            vars(replica)["_device"] = device
            inputs.append((replica, move_data_to_device(part, device)))
        outputs = nn.parallel.parallel_apply(jobs, inputs, devices=devices)  # type: ignore[arg-type]
        return [move_data_to_device(output, self.strategy.root_device) for output in outputs]


class DataParallelStrategy(Strategy):
    """One process; each batch is split over replicas, whose results are weighted by their share of it.

    On CUDA the replicas run side by side in threads. On the CPU the module itself takes the parts in turn.

    Args:
        parallel_devices: One device for each replica. By default the Trainer's `devices` choose them.
    """

    placed_class = _Replicas
    allows_inference_mode = False  # the replicas' threads would not inherit it
    allows_compiling = False  # replicas are new modules in each step

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        super().__init__(accelerator, checkpoint_io, precision_plugin)
        self.parallel_devices = [torch.device(device) for device in parallel_devices or []]

    @classmethod
    def register_strategies(cls, strategy_registry: Registry) -> None:
        strategy_registry.register("dp", cls, "One process; each batch is split over replicas of the module")

    def configure(self, devices: list[torch.device], num_nodes: int, environment: ClusterEnvironment) -> None:
        if num_nodes > 1:
            raise MisconfigurationException(f"'dp' runs in one process, but num_nodes={num_nodes}. Use 'ddp'.")
        if self.sync_batchnorm:
            raise MisconfigurationException("'dp' cannot share batch statistics. Remove sync_batchnorm, or use 'ddp'.")
        self.parallel_devices, self.cluster_environment = devices, environment

    def capture_obstacle(self) -> str:
        return "'dp' builds its replicas and threads anew in each step"
