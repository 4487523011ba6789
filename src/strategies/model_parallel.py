"""Tensor parallelism and FSDP together, on a two-dimensional device mesh."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

from ..errors import MisconfigurationException
from ..plugins.environments import ClusterEnvironment
from ..plugins.precision import Precision
from ..utils.metric_objects import is_metric
from ..utils.random_state import RandomState
from ..utils.shards import broadcast_part, is_sharded
from .parallel import DEFAULT_TIMEOUT
from .sharded.lockstep import is_spread_over
from .sharded.mesh import MeshStrategy
from .sharded.mesh_model import MeshModel
from .sharded.meta_init import Materialiser, children_first
from .topology import DATA, TENSOR, Topology

F = TypeVar("F", bound=Callable[..., None])


class _SplitByUser(MeshModel):
    """A module that its `configure_model` has split and sharded."""

    _metrics: tuple[Any, ...] = ()

    def split(self, training: bool) -> None:
        if self.strategy.parallelize_fn is not None and not any(map(is_sharded, self.module.parameters())):
            _synchronise(self.module, self.strategy)
            result = self.strategy.parallelize_fn(self.module, self.strategy.device_mesh)
            if not isinstance(result, nn.Module):
                raise MisconfigurationException(f"parallelize_fn returned {result!r}. Return the module.")
            self.module = self.wrapper = result
        if self.strategy.topology.size(TENSOR) > 1 and not any(map(is_sharded, self.module.parameters())):
            raise MisconfigurationException(
                "No parameter is sharded, so the tensor-parallel ranks would all do the same work. Define "
                "configure_model, and call parallelize_module there with self.device_mesh['tensor_parallel'], or "
                "give the strategy a parallelize_fn that does."
            )

    def shard(self, training: bool) -> None:
        data_group = self.strategy.device_mesh.get_group(DATA)
        self._metrics = tuple(each for each in self.module.modules() if is_metric(each) and each.process_group is None)
        for metric in self._metrics:
            metric.process_group = data_group  # else it would count each sample once for every peer

    def fill(self, training: bool) -> None:
        strategy, device = self.strategy, self.strategy.root_device
        materialise = Materialiser.agreed(self.module, strategy)
        for path, each in children_first(self.module):
            materialise(path, each)
        self.to_device()
        _synchronise(self.module, strategy)
        # Peers compute the same activations, so they need the same dropout and augmentations.
        states = strategy.all_gather_object(RandomState(device=device).state_dict())
        RandomState.from_state_dict(states[strategy.topology.batch_peers[0]]).restore(device=device)
        self.watch(strategy.device_mesh.get_group(DATA))

    def release(self) -> None:
        for metric in self._metrics:
            metric.process_group = None
        self._metrics = ()
        super().release()


def _taking_function_first(init: F) -> F:
    """Code written for Lightning's Fabric passes `parallelize_fn` before the sizes."""

    @functools.wraps(init)
    def either_order(self: Any, *args: Any, **kwargs: Any) -> None:
        first = {"parallelize_fn": args[0]} if args and callable(args[0]) else {}
        init(self, *args[len(first) :], **first, **kwargs)

    return cast(F, either_order)


class ModelParallelStrategy(MeshStrategy):
    """Gives `configure_model` a mesh, `self.device_mesh`, on which it applies `parallelize_module` and `fully_shard`.

    The mesh's dimensions are `"data_parallel"` and `"tensor_parallel"`. Tensor-parallel peers read the same data.
    Gradients that `fully_shard` does not average over the data-parallel ranks, the strategy does.

    Args:
        data_parallel_size: The number of parts of the data. `"auto"` is the number of nodes, or what is left.
        tensor_parallel_size: The number of peers. `"auto"` is the devices of a node, or what is left.
        save_distributed_checkpoint: Whether a checkpoint is a folder with a shard from each rank, or one file.
        parallelize_fn: Takes a module and the mesh, and returns the module split, in place of `configure_model`. It
            may also come as the first argument.
    """

    placed_class = _SplitByUser

    @_taking_function_first
    def __init__(
        self,
        data_parallel_size: int | str = "auto",
        tensor_parallel_size: int | str = "auto",
        save_distributed_checkpoint: bool = True,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        start_method: str = "popen",
        *,
        parallelize_fn: Callable[[nn.Module, Any], nn.Module] | None = None,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(
            process_group_backend=process_group_backend, timeout=timeout, start_method=start_method, precision=precision
        )
        self.parallelize_fn = parallelize_fn
        for name, size in (("data_parallel_size", data_parallel_size), ("tensor_parallel_size", tensor_parallel_size)):
            if size != "auto" and (type(size) is not int or size < 1):
                raise MisconfigurationException(f"{name}={size!r} is not valid. Give a whole number from 1, or 'auto'.")
        self._sizes: tuple[Any, Any] = (data_parallel_size, tensor_parallel_size)
        self.saves_shards = save_distributed_checkpoint
        self.device_mesh: Any = None

    def _mesh_shape(self, world_size: int) -> tuple[int, int]:
        parts, peers = self._sizes
        if parts == "auto":
            parts = self.num_nodes if peers == "auto" else max(world_size // peers, 1)
        if peers == "auto":
            peers = max(world_size // parts, 1)
        if parts * peers != world_size:
            raise MisconfigurationException(
                f"data_parallel_size={parts} times tensor_parallel_size={peers} must be the number of ranks, "
                f"{world_size}. Change one of them, or devices or num_nodes."
            )
        return parts, peers

    @property
    def topology(self) -> Topology:
        return Topology(self.global_rank, dict(zip((DATA, TENSOR), self._mesh_shape(self.world_size), strict=True)))

    def configure(self, devices: list[torch.device], num_nodes: int, environment: ClusterEnvironment) -> None:
        super().configure(devices, num_nodes, environment)
        self._mesh_shape(len(devices) * num_nodes)
        if self.sync_batchnorm:
            raise MisconfigurationException(
                "ModelParallelStrategy takes no sync_batchnorm. Remove it, and convert the layers in configure_model."
            )

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.device_mesh is None:
            from torch.distributed.device_mesh import init_device_mesh

            names, shape = zip(*self.topology.sizes.items(), strict=True)
            self.device_mesh = init_device_mesh(self.root_device.type, shape, mesh_dim_names=names)

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        if self.device_mesh is not None:
            _synchronise(self.lightning_module, self)  # `fully_shard` would keep a slice of each rank's own weights
        with super().model_sharded_context():
            yield


def _synchronise(module: nn.Module, strategy: ModelParallelStrategy) -> None:
    """Give all ranks that hold the same part of a tensor the same values."""
    data_group = strategy.device_mesh.get_group(DATA)
    tensor: Any
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            continue
        if not is_spread_over(tensor, data_group):
            broadcast_part(tensor, strategy.root_device, data_group if is_sharded(tensor) else dist.group.WORLD)
        for dimension, placement in enumerate(getattr(tensor, "placements", ())):
            if placement.is_replicate():
                broadcast_part(tensor, strategy.root_device, tensor.device_mesh.get_group(dimension))
