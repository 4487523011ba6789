"""Fully sharded data parallelism on torch's `fully_shard` (FSDP2)."""

import inspect
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch

from ..errors import MisconfigurationException
from ..parallel.dtypes import Dtypes
from ..parallel.fsdp.units import check_policy
from ..parallel.plan import FSDPPlan, ParallelPlan
from ..plugins.accelerators import Accelerator
from ..plugins.environments import ClusterEnvironment
from ..plugins.io.checkpoint_io import CheckpointIO
from ..plugins.precision import Precision
from ..plugins.registry import Registry
from ..utils.keywords import takes_keywords
from ..utils.messages import unknown_choice
from . import fsdp_arguments
from .mesh import MeshStrategy
from .parallel import DEFAULT_TIMEOUT


class FSDPStrategy(MeshStrategy):
    """Parameters, gradients and optimizer state are sharded over the ranks; a unit is gathered only while it runs.

    A module that came whole is whole again after the run. One that was built on the meta device stays sharded.

    Args:
        cpu_offload: Whether shards and optimizer state stay on the host. FSDP1's `CPUOffload` works too.
        mixed_precision: A `MixedPrecision` or `MixedPrecisionPolicy` of torch, in place of the precision's dtypes.
        auto_wrap_policy: Chooses the units: a set of classes, a least number of parameters, a function of a module,
            or a policy of FSDP1. The default is the repeated blocks in `ModuleList`s and `Sequential`s. With an
            empty set the whole module is one unit.
        activation_checkpointing: A class or a list of classes; an older form of the next argument.
        activation_checkpointing_policy: Chooses, in the same ways, the submodules that run again in the backward
            pass rather than keep their activations.
        sharding_strategy: `"FULL_SHARD"`; `"SHARD_GRAD_OP"`, which keeps units gathered from forward to backward;
            `"NO_SHARD"`; or `"HYBRID_SHARD"`, which shards within a node and replicates across nodes.
        state_dict_type: `"full"` saves one file. `"sharded"` saves a folder with a shard from each rank.
        device_mesh: A `DeviceMesh` or its shape; `(replicas, shards)` under `"HYBRID_SHARD"`.
        kwargs: FSDP1's `ignored_modules`, `ignored_states`, `process_group`, `device_id`, `forward_prefetch`,
            `sync_module_states` (here true by default) and `param_init_fn`.
    """

    strategy_name = "fsdp"

    @takes_keywords(fsdp_arguments.KEYWORD_TYPES)
    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        cpu_offload: Any = None,
        mixed_precision: Any = None,
        auto_wrap_policy: Any = None,
        activation_checkpointing: Any = None,
        activation_checkpointing_policy: Any = None,
        sharding_strategy: Any = "FULL_SHARD",
        state_dict_type: str = "full",
        device_mesh: Any = None,
        start_method: str = "popen",
        *,
        precision: Precision | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision_plugin,
            process_group_backend,
            timeout,
            start_method,
            precision=precision,
        )
        self.kwargs = fsdp_arguments.read_keywords(kwargs, inspect.signature(FSDPStrategy).parameters)
        if state_dict_type not in ("full", "sharded"):
            raise unknown_choice("state_dict_type", state_dict_type, ("full", "sharded"))
        if activation_checkpointing is not None and activation_checkpointing_policy is not None:
            raise MisconfigurationException(
                "Give activation_checkpointing_policy or activation_checkpointing, not both."
            )
        if device_mesh is not None and "process_group" in self.kwargs:
            raise MisconfigurationException("Give device_mesh or process_group, not both.")
        self.auto_wrap_policy = auto_wrap_policy
        self.activation_checkpointing_policy = activation_checkpointing or activation_checkpointing_policy
        check_policy("auto_wrap_policy", self.auto_wrap_policy)
        if self.activation_checkpointing_policy is not True:
            check_policy("activation_checkpointing_policy", self.activation_checkpointing_policy)
        self.sharding_strategy = fsdp_arguments.read_sharding_strategy(sharding_strategy)
        self.cpu_offload, self._pins_memory = fsdp_arguments.read_offload(cpu_offload)
        self.mixed_precision = mixed_precision
        if mixed_precision is not None:
            Dtypes.of(mixed_precision)  # which raises if it is not valid
        self.saves_shards = state_dict_type == "sharded"
        self._given_mesh = self.kwargs.get("process_group", device_mesh)

    @classmethod
    def register_strategies(cls, strategy_registry: Registry) -> None:
        what = "Parameters, gradients and optimizer state sharded over the ranks"
        strategy_registry.register("fsdp", cls, what)
        strategy_registry.register("fsdp_spawn", cls, "As fsdp; ranks are spawned for each call", start_method="spawn")
        strategy_registry.register("fsdp_cpu_offload", cls, "As fsdp; the shards stay on the host", cpu_offload=True)

    @property
    def mixed_precision_config(self) -> Any:
        """The `mixed_precision` argument, or else the precision plugin's."""
        return self.mixed_precision or getattr(self.precision_plugin, "mixed_precision_config", None)

    def configure(self, devices: list[torch.device], num_nodes: int, environment: ClusterEnvironment) -> None:
        super().configure(devices, num_nodes, environment)
        fsdp_arguments.mesh_shape(self.sharding_strategy, self._given_mesh, self.world_size, num_nodes)
        if (given := self.kwargs.get("device_id")) is not None:
            device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
            if device.type != devices[0].type:
                raise MisconfigurationException(
                    f"device_id={given!r} is not a device of the accelerator, {devices[0].type!r}. Remove it."
                )
            if device.index is not None and device.type != "cpu":
                if len(devices) > 1 and not environment.creates_processes_externally:
                    raise MisconfigurationException(
                        f"device_id={given!r} would put all ranks of this node on one device. Remove it, or start the "
                        "ranks with torchrun and give each its own."
                    )
                self.parallel_devices = [device] * len(devices)

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.device_mesh is None:
            shape = fsdp_arguments.mesh_shape(self.sharding_strategy, self._given_mesh, self.world_size, self.num_nodes)
            self.device_mesh = fsdp_arguments.build_mesh(shape, self._given_mesh, self.root_device.type, self.timeout)

    def model_to_device(self) -> None:
        """Sharding has moved the module, unit by unit."""

    @property
    def plan(self) -> ParallelPlan:
        fsdp = FSDPPlan(
            units=self.auto_wrap_policy,
            reshards_after_forward=self.sharding_strategy in ("FULL_SHARD", "HYBRID_SHARD"),
            offloads=self.cpu_offload,
            pins_memory=self._pins_memory,
            ignored=(*self.kwargs.get("ignored_modules", ()), *self.kwargs.get("ignored_states", ())),
            prefetches=bool(self.kwargs.get("forward_prefetch")),
            synchronises=bool(self.kwargs.get("sync_module_states", True)),
            initialise=self.kwargs.get("param_init_fn"),
        )
        dtypes = Dtypes.under(self.precision_plugin, self.mixed_precision)
        return replace(super().plan, fsdp=fsdp, dtypes=dtypes, saves_shards=self.saves_shards)
