"""The base class of strategies with one process for each device: launching, ranks and collectives."""

import multiprocessing
import os
import sys
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed import groups, shared_groups
from ..distributed.gathering import all_gather_nested
from ..distributed.topology import DATA
from ..errors import MisconfigurationException, Preempted
from ..integrations.torch_internals import require
from ..plugins.accelerators import Accelerator
from ..plugins.environments import ClusterEnvironment, LightningEnvironment
from ..plugins.io.checkpoint_io import CheckpointIO
from ..plugins.precision import Precision
from ..utils.messages import is_interactive, set_process_rank, unknown_choice
from .launchers.launcher import Launcher
from .launchers.meeting import meet
from .launchers.script import ScriptLauncher
from .launchers.spawn import SpawnLauncher
from .strategy import Strategy

DEFAULT_TIMEOUT = timedelta(minutes=30)


class ParallelStrategy(Strategy):
    """One process for each device, joined in a `torch.distributed` group.

    Args:
        parallel_devices: This node's devices. By default the Trainer's `devices` choose them.
        cluster_environment: Who starts the processes. By default it is detected.
        process_group_backend: The default is NCCL on CUDA and gloo elsewhere.
        timeout: How long a collective waits for the other ranks.
        start_method: `"popen"` runs the script again for each rank. `"spawn"`, `"fork"` and `"forkserver"` start
            the ranks for one call of the Trainer and bring the results back.
    """

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        start_method: str = "popen",
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(accelerator, checkpoint_io, precision_plugin, precision=precision)
        start_methods = ["popen", *multiprocessing.get_all_start_methods()]
        if start_method not in start_methods:
            raise unknown_choice("start_method", start_method, start_methods)
        self.parallel_devices = [torch.device(device) for device in parallel_devices or []]
        self.cluster_environment = cluster_environment
        self.process_group_backend = process_group_backend
        self.timeout = timeout
        self.start_method = start_method

    @property
    def world_size(self) -> int:
        if self.cluster_environment:
            return self.cluster_environment.world_size()
        return 1

    @property
    def global_rank(self) -> int:
        if self.cluster_environment:
            return self.cluster_environment.global_rank()
        return 0

    @property
    def local_rank(self) -> int:
        if self.cluster_environment:
            return self.cluster_environment.local_rank()
        return 0

    @property
    def node_rank(self) -> int:
        if self.cluster_environment:
            return self.cluster_environment.node_rank()
        return 0

    @property
    def num_processes(self) -> int:
        """The number of processes on this node."""
        return len(self.parallel_devices)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int] | None:
        return {"num_replicas": self.topology.size(DATA), "rank": self.topology.index(DATA)}

    def configure(self, devices: list[torch.device], num_nodes: int, environment: ClusterEnvironment) -> None:
        if devices[0].type == "mps":
            raise MisconfigurationException(
                f"{type(self).__name__} cannot run on MPS. Use strategy='auto', or accelerator='cpu'."
            )
        if self.sync_batchnorm and devices[0].type != "cuda":
            raise MisconfigurationException(
                f"sync_batchnorm=True needs CUDA, but the devices are {devices[0].type!r}. Remove the flag."
            )
        if self.start_method != "fork" and is_interactive() and not environment.creates_processes_externally:
            raise MisconfigurationException(
                f"The start method {self.start_method!r} needs a script that new processes can run, but this is a "
                "notebook or a prompt. Use strategy='ddp_notebook', or pass start_method='fork' to the strategy."
            )
        environment.validate_settings(len(devices), num_nodes)
        self.parallel_devices = devices
        self.num_nodes = num_nodes
        self.cluster_environment = environment
        self.process_group_backend = self.process_group_backend or ("nccl" if devices[0].type == "cuda" else "gloo")
        self._set_ranks(environment)
        # A script that has spawned ranks already cannot be run again, as each copy would repeat that run.
        start_method = (Launcher.spawned_by or "popen") if self.start_method == "popen" else self.start_method
        if start_method == "popen" or environment.creates_processes_externally:
            self.launcher = ScriptLauncher(len(devices), environment)
        else:
            self.launcher = SpawnLauncher(start_method, len(devices), environment, devices)

    def setup_environment(self) -> None:
        require("Training on several ranks")
        environment = self.cluster_environment = self.cluster_environment or LightningEnvironment()
        self._set_ranks(environment)
        super().setup_environment()
        if "OMP_NUM_THREADS" not in os.environ:
            if hasattr(os, "sched_getaffinity"):
                cores = len(os.sched_getaffinity(0))
            else:
                cores = os.cpu_count() or 1
            torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // max(self.num_processes, 1))))
        groups.raise_open_file_limit(self.world_size)
        if not dist.is_initialized():
            device = groups.device_to_bind(self.process_group_backend, self.root_device)
            meet(environment, self.process_group_backend, self.num_nodes, self.timeout, device)
            shared_groups.own_default_group()
        elif dist.get_world_size() != self.world_size:
            raise MisconfigurationException(
                f"This script runs as {dist.get_world_size()} processes already, but this Trainer asks for "
                f"{self.world_size}. Give every Trainer of a script the same devices and num_nodes."
            )
        groups.check_bound_device(self.root_device)
        # In a loop of the user's, the ranks outside a subgroup may never come here.
        self.ranks.begin_run(sends_flags=self.plan.subgroup is None or self.lightning_module is not None)

    def tensor_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        is_to_fork = getattr(self.launcher, "start_method", None) == "fork" and not dist.is_initialized()
        if is_to_fork and self.root_device.type == "cuda":  # which must not be started before that
            return Strategy(precision_plugin=self.precision_plugin).tensor_init_context(empty_init)
        return super().tensor_init_context(empty_init)

    def _set_ranks(self, environment: ClusterEnvironment) -> None:
        processes = max(self.num_processes, 1)
        environment.set_world_size(self.num_nodes * processes)
        environment.set_global_rank(environment.node_rank() * processes + environment.local_rank())
        set_process_rank(environment.global_rank())

    def capture_obstacle(self) -> str | None:
        return f"{type(self).__name__} does not say that its collectives can be replayed"

    def teardown(self) -> None:
        shared_groups.end_at_exit(has_failed=not isinstance(sys.exc_info()[1], Preempted | None))
        super().teardown()

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        if not dist.is_initialized():
            return super().all_gather(tensor, group, sync_grads)
        ranks = self.ranks
        if ranks.gather_refusal is not None and ranks.is_distributed:
            raise MisconfigurationException(ranks.gather_refusal)
        synced = ranks.synced_gathers if sync_grads else None
        if synced and group is None:
            synced.group = ranks.side_group("gathers", backend=None)
        gathered = all_gather_nested(tensor, group, ranks.host_group, ranks.device, synced, not self.is_filling)
        if ranks.on_padding_gather is not None:
            ranks.on_padding_gather(gathered)
        return gathered

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not self.ranks.is_distributed:
            return tensor
        if not isinstance(tensor, Tensor):
            return self.reduce(torch.tensor(tensor, dtype=torch.float64), group, reduce_op).tolist()
        operations = {"mean": "SUM", "avg": "SUM", "sum": "SUM", "max": "MAX", "min": "MIN", "product": "PRODUCT"}
        if isinstance(reduce_op, str):
            name = reduce_op.lower()
        elif reduce_op is None:
            name = "sum"
        else:
            name = None
        if name is not None and name not in operations:
            raise unknown_choice("reduce_op", reduce_op, operations)
        result = tensor.detach().to(self.root_device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(result, getattr(dist.ReduceOp, operations[name]) if name else reduce_op, group)
        if name in ("mean", "avg"):
            result = result / dist.get_world_size(group)
        can_hold_it = result.dtype == tensor.dtype and not tensor.requires_grad and not tensor.is_inference()
        if can_hold_it:
            return tensor.copy_(result)
        return result.to(tensor.device)
