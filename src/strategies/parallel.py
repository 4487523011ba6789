"""The base class of strategies with one process for each device: launching, ranks and collectives."""

import atexit
import multiprocessing
import os
import pickle
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, ClassVar, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed import groups
from ..distributed.gathering import all_gather_nested
from ..distributed.shipping import ForOwnGPU
from ..distributed.step_flags import StepFlags
from ..distributed.topology import DATA
from ..errors import MisconfigurationException, Preempted, RankError
from ..plugins.accelerators import Accelerator
from ..plugins.environments import ClusterEnvironment, LightningEnvironment
from ..plugins.io.checkpoint_io import CheckpointIO
from ..plugins.precision import Precision
from ..utils.messages import is_interactive, set_process_rank, unknown_choice
from ..utils.torch_internals import require
from .launchers.launcher import Launcher
from .launchers.meeting import meet
from .launchers.script import ScriptLauncher
from .launchers.spawn import SpawnLauncher
from .strategy import Strategy

T = TypeVar("T")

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

    _host_groups: ClassVar[dict[Any, Any]] = {}
    _own_world: ClassVar[Callable[[], Any] | None] = None  # a group that the script started is the script's to end
    _side_groups: ClassVar[dict[tuple[Any, str], Any]] = {}
    _runs_started = 0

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
        self._run_number = 0

    @property
    def world_size(self) -> int:
        return self.cluster_environment.world_size() if self.cluster_environment else 1

    @property
    def global_rank(self) -> int:
        return self.cluster_environment.global_rank() if self.cluster_environment else 0

    @property
    def local_rank(self) -> int:
        return self.cluster_environment.local_rank() if self.cluster_environment else 0

    @property
    def node_rank(self) -> int:
        return self.cluster_environment.node_rank() if self.cluster_environment else 0

    @property
    def num_processes(self) -> int:
        """The number of processes on this node."""
        return len(self.parallel_devices)

    @property
    def is_distributed(self) -> bool:
        return dist.is_initialized() and self.world_size > 1

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int] | None:
        return {"num_replicas": self.topology.size(DATA), "rank": self.topology.index(DATA)}

    @property
    def host_group(self) -> Any:
        """A gloo group for flags and objects, which then neither wait for the device nor mix with gradients."""
        world = dist.group.WORLD
        if world not in self._host_groups:
            self._host_groups.clear()
            self._host_groups[world] = groups.new_group("gloo", self.timeout)
        return self._host_groups[world]

    @property
    def subgroup(self) -> Any:
        """The ranks that train together, if the user has chosen only some."""
        return None

    def side_group(self, purpose: str, backend: str | None = "gloo") -> Any:
        """A group for messages that are under way beside others, with which they must not be paired."""
        key = (dist.group.WORLD, purpose)
        if key not in self._side_groups:
            self._side_groups[key] = groups.new_group(backend, self.timeout)
        return self._side_groups[key]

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
        self.parallel_devices, self.num_nodes, self.cluster_environment = devices, num_nodes, environment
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
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            torch.set_num_threads(max(1, min(torch.get_num_threads(), cores // max(self.num_processes, 1))))
        groups.raise_open_file_limit(self.world_size)
        if not dist.is_initialized():
            device = groups.device_to_bind(self.process_group_backend, self.root_device)
            meet(environment, self.process_group_backend, self.num_nodes, self.timeout, device)
            ParallelStrategy._own_world = weakref.ref(dist.group.WORLD)
        elif dist.get_world_size() != self.world_size:
            raise MisconfigurationException(
                f"This script runs as {dist.get_world_size()} processes already, but this Trainer asks for "
                f"{self.world_size}. Give every Trainer of a script the same devices and num_nodes."
            )
        groups.check_bound_device(self.root_device)
        if self.subgroup is None or self.lightning_module is not None:  # else the other ranks may never come here
            self.step_flags = StepFlags(self.host_group)
        self._run_number = ParallelStrategy._runs_started = ParallelStrategy._runs_started + 1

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
        self.step_flags = StepFlags()  # so that the host group can end
        atexit.unregister(_end_groups)
        if isinstance(sys.exc_info()[1], Preempted | None):  # after a failure, ending it could wait for other ranks
            atexit.register(_end_groups)
        super().teardown()

    def end_at_exit(self) -> None:
        self.step_flags = StepFlags()
        atexit.unregister(_end_groups_of_good_run)
        atexit.register(_end_groups_of_good_run)

    def barrier(self, name: str | None = None) -> None:
        if self.is_distributed:
            try:
                dist.barrier(self.host_group)
            except RuntimeError as error:
                raise RuntimeError(f"Not all ranks reached the barrier {name or ''}: {error}") from error

    def broadcast(self, obj: T, src: int = 0) -> T:
        if not self.is_distributed:
            return obj
        box = [self._to_send(obj)]
        dist.broadcast_object_list(box, src, group=self.host_group)
        return obj if self.global_rank == src else cast(T, box[0])

    def _to_send(self, obj: Any) -> Any:
        return ForOwnGPU(obj) if self.root_device.type == "cuda" else obj

    def all_gather_object(self, obj: T) -> list[T]:
        if not self.is_distributed:
            return [obj]
        gathered = [obj] * self.world_size
        dist.all_gather_object(gathered, self._to_send(obj), group=self.host_group)
        return gathered

    def gather_object(self, obj: T) -> list[T]:
        if not self.is_distributed:
            return [obj]
        gathered = [obj] * self.world_size if self.is_global_zero else None
        dist.gather_object(self._to_send(obj), gathered, dst=0, group=self.host_group)
        return gathered or [obj]

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        if not dist.is_initialized():
            return super().all_gather(tensor, group, sync_grads)
        synced = self.synced_gathers if sync_grads else None
        if synced and group is None:
            synced.group = self.side_group("gathers", backend=None)
        gathered = all_gather_nested(tensor, group, self.host_group, self.root_device, synced, not self.is_filling)
        if self.filling is not None:
            self.filling(gathered)
        return gathered

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not self.is_distributed:
            return tensor
        if not isinstance(tensor, Tensor):
            return self.reduce(torch.tensor(tensor, dtype=torch.float64), group, reduce_op).tolist()
        operations = {"mean": "SUM", "avg": "SUM", "sum": "SUM", "max": "MAX", "min": "MIN", "product": "PRODUCT"}
        name = reduce_op.lower() if isinstance(reduce_op, str) else "sum" if reduce_op is None else None
        if name is not None and name not in operations:
            raise unknown_choice("reduce_op", reduce_op, operations)
        result = tensor.detach().to(self.root_device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(result, getattr(dist.ReduceOp, operations[name]) if name else reduce_op, group)
        if name in ("mean", "avg"):
            result = result / dist.get_world_size(group)
        can_hold_it = result.dtype == tensor.dtype and not tensor.requires_grad and not tensor.is_inference()
        return tensor.copy_(result) if can_hold_it else result.to(tensor.device)

    def sum_on_host(self, *numbers: float) -> list[float]:
        if not self.is_distributed:
            return list(numbers)
        message = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        dist.all_reduce(message, group=self.host_group)
        return message.tolist()

    def all_arrive(self, place: str, seconds: float, count: int | None = None) -> bool:
        if not self.is_distributed:
            return True
        store, key = self.host_group.get_group_store(), f"fulmen/{self._run_number}/{place}"
        expected = count or self.world_size
        start = time.monotonic()
        arrived = store.add(key, 1)
        while arrived < expected and (waited := time.monotonic() - start) < seconds:
            if store.check([f"{key}/verdict"]):
                break
            time.sleep(min(0.002 + waited / 20, 1.0))
            arrived = store.add(key, 0)
        # The first verdict stands, so a rank that comes late cannot disagree with one that gave up.
        return bool(store.compare_set(f"{key}/verdict", "", str(arrived == expected)) == b"True")

    def stay_away(self, place: str) -> None:
        if self.is_distributed:
            self.host_group.get_group_store().set(f"fulmen/{self._run_number}/{place}/verdict", "False")

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        result: Any = None
        if self.is_global_zero:
            try:
                result = action()
            except Exception as error:
                self.broadcast((None, _sendable(error)))
                raise
        result, failure = self.broadcast((result, None))
        if failure is not None:
            raise failure
        return result  # type: ignore[no-any-return]


def _end_groups() -> None:
    """Join their threads while Python still runs. One that frees a tensor after that aborts the process."""
    while ParallelStrategy._host_groups:
        world, group = ParallelStrategy._host_groups.popitem()
        if world is dist.group.WORLD:
            dist.destroy_process_group(group)
    if dist.is_initialized() and ParallelStrategy._own_world and ParallelStrategy._own_world() is dist.group.WORLD:
        dist.destroy_process_group()


def _end_groups_of_good_run() -> None:
    if not hasattr(sys, "last_value"):  # after a failure, ending them could wait for other ranks
        _end_groups()


def _sendable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RankError(f"Rank 0 raised {error!r}")
    return error
