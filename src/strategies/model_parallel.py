"""Tensor, pipeline, context and expert parallelism, with each other and with FSDP, on a device mesh."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer

from ..distributed.groups import new_mesh
from ..distributed.topology import CONTEXT, DATA, EXPERT, PIPELINE, TENSOR, Topology
from ..errors import MisconfigurationException
from ..parallel.by_hand import synchronise
from ..parallel.coupling import check_uncoupled
from ..parallel.dtypes import Dtypes
from ..parallel.fsdp.sharded_weights import ShardedWeights
from ..parallel.plan import FSDPPlan, ModelParallelPlan, ParallelPlan
from ..parallel.tensor.styles import check_plan
from ..plugins.environments import ClusterEnvironment
from ..plugins.precision import Precision
from ..plugins.registry import Registry
from ..utils.messages import unknown_choice
from ..utils.shards import source_rank
from .mesh import MeshStrategy
from .parallel import DEFAULT_TIMEOUT
from .submodule_plans import read_submodule_plans

F = TypeVar("F", bound=Callable[..., None])


_SHARDING = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")


def _taking_function_first(init: F) -> F:
    """Code written for Lightning's Fabric passes `parallelize_fn` before the sizes."""

    @functools.wraps(init)
    def either_order(self: Any, *args: Any, **kwargs: Any) -> None:
        first = {"parallelize_fn": args[0]} if args and callable(args[0]) else {}
        init(self, *args[len(first) :], **first, **kwargs)

    return cast(F, either_order)


def _names(argument: str, given: str | Sequence[str] | None) -> list[str] | None:
    if given is None:
        return None
    names = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str) for name in names):
        raise MisconfigurationException(f"{argument}={given!r} is not valid. Give a submodule's name, or several.")
    return names  # type: ignore[return-value]


class ModelParallelStrategy(MeshStrategy):
    """Splits the work on each batch between the ranks of a model-parallel group, which read the same data.

    The sizes multiply to the number of ranks. A module whose `configure_model` applies `parallelize_module` or
    `fully_shard` on `self.device_mesh` is taken as it is; gradients that FSDP does not average, the strategy does.

    Args:
        data_parallel_size: The number of parts of the data. `"auto"` is the number of nodes, or what is left.
        tensor_parallel_size: Between how many ranks the matrices of a block are split. `"auto"` is the devices of a
            node, or what is left. Beside the next three sizes it is 1, unless `data_parallel_size` is a number.
        save_distributed_checkpoint: Whether a checkpoint is a folder with a shard from each rank, or one file.
        pipeline_parallel_size: Into how many stages the blocks are cut. `"auto"` is what is left.
        context_parallel_size: Between how many ranks the sequence is split. `"auto"` is what is left.
        expert_parallel_size: Between how many ranks the experts are divided. They read different batches, and shard
            all other weights as the data-parallel ranks do. `"auto"` is what is left.
        sharding_strategy: What the data-parallel and context-parallel ranks do with their weights: `"FULL_SHARD"` or
            `"SHARD_GRAD_OP"` as under FSDP, or with `"NO_SHARD"` each keeps a copy.
        tensor_parallel_plan: Styles by patterns of names, such as `{"blocks.*.up": "colwise", "blocks.*.down":
            "rowwise"}`. It adds to the plan of a Hugging Face model, and to a module's attribute of this name.
        experts: A pattern of the names of the experts' lists, such as `"blocks.*.moe.mlps"`, or several patterns. By
            default they are the packed experts of transformers, and each list that is called `experts`.
        blocks: The name of the list of blocks, or the names of several in the order in which they run. For context
            parallelism alone it may name one module, which takes the sequence and returns it.
        pipeline_cuts: The name of the first block of each stage after the first. By default stages are equally large.
        submodule_plans: The names of submodules, such as a frozen teacher, whose blocks are cut over the stages too.
            As a dict, it gives each its own `blocks` and `pipeline_cuts`: `{"teacher": {"blocks": "teacher.layers"}}`.
        parallelize_fn: Takes a module and the mesh, and returns the module split, in place of `configure_model`. It
            may also come as the first argument.
        mixed_precision: Where the weights are sharded, as for `FSDPStrategy`.
    """

    mixed_precision: Any = None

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
        pipeline_parallel_size: int | str = 1,
        context_parallel_size: int | str = 1,
        expert_parallel_size: int | str = 1,
        sharding_strategy: str = "FULL_SHARD",
        tensor_parallel_plan: Mapping[str, str] | None = None,
        experts: str | Sequence[str] | None = None,
        blocks: str | Sequence[str] | None = None,
        pipeline_cuts: Sequence[str] | None = None,
        submodule_plans: Sequence[str] | Mapping[str, Mapping[str, Any]] | None = None,
        parallelize_fn: Callable[[nn.Module, Any], nn.Module] | None = None,
        mixed_precision: Any = None,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(
            process_group_backend=process_group_backend, timeout=timeout, start_method=start_method, precision=precision
        )
        self._sizes: dict[str, Any] = {
            PIPELINE: pipeline_parallel_size,
            DATA: data_parallel_size,
            EXPERT: expert_parallel_size,
            CONTEXT: context_parallel_size,
            TENSOR: tensor_parallel_size,
        }
        for name, size in self._sizes.items():
            if size != "auto" and (type(size) is not int or size < 1):
                raise MisconfigurationException(
                    f"{name}_size={size!r} is not valid. Give a whole number from 1, or 'auto'."
                )
        if sharding_strategy not in _SHARDING:
            raise unknown_choice("sharding_strategy", sharding_strategy, _SHARDING)
        if tensor_parallel_plan is not None:
            check_plan(tensor_parallel_plan)
        if expert_parallel_size != 1 and sharding_strategy == "NO_SHARD":
            raise MisconfigurationException(
                "Expert parallelism shards the weights outside of the experts, so it cannot go with 'NO_SHARD'. "
                "sharding_strategy='SHARD_GRAD_OP' gathers them only once a step."
            )
        splits_itself = tensor_parallel_plan is not None or self._has_other_dimensions
        if parallelize_fn is not None and (splits_itself or sharding_strategy != "FULL_SHARD"):
            raise MisconfigurationException(
                "parallelize_fn splits and shards the model by hand, so it cannot go with tensor_parallel_plan, "
                "sharding_strategy, or a pipeline, context or expert size. Remove either it or those."
            )
        if mixed_precision is not None:
            Dtypes.of(mixed_precision)  # which raises if it is not valid
        self.mixed_precision = mixed_precision
        self.parallelize_fn = parallelize_fn
        self.sharding_strategy = sharding_strategy
        self.tensor_parallel_plan = tensor_parallel_plan
        self.experts = _names("experts", experts)
        self.blocks = _names("blocks", blocks)
        self.pipeline_cuts = _names("pipeline_cuts", pipeline_cuts)
        self.submodule_plans = read_submodule_plans(submodule_plans, self.blocks or ())
        self.saves_shards = save_distributed_checkpoint

    @classmethod
    def register_strategies(cls, strategy_registry: Registry) -> None:
        parts = {TENSOR: "matrices of each block", PIPELINE: "blocks", CONTEXT: "sequence", EXPERT: "experts"}
        for name, what in parts.items():
            sizes: dict[str, Any] = {f"{DATA}_size": 1, f"{TENSOR}_size": 1, f"{name}_size": "auto"}
            strategy_registry.register(name, cls, f"The {what} split over the ranks", **sizes)
            spawned = f"As {name}; ranks are spawned for each call"
            strategy_registry.register(f"{name}_spawn", cls, spawned, start_method="spawn", **sizes)

    # The mesh

    @property
    def _has_other_dimensions(self) -> bool:
        """Whether there are any but the two that Lightning has."""
        return any(self._sizes[name] != 1 for name in (PIPELINE, CONTEXT, EXPERT))

    def _mesh_shape(self, world_size: int) -> dict[str, int]:
        """The ranks that divide the experts read different batches, so they lie along the data dimension."""
        sizes = self._resolved_sizes(world_size)
        sizes[DATA] *= sizes.pop(EXPERT, 1)
        return sizes

    def _resolved_sizes(self, world_size: int) -> dict[str, int]:
        """The sizes, outermost first. But for those of data and tensor parallelism, they are left out if they are 1."""
        sizes = dict(self._sizes)
        if sizes[DATA] == sizes[TENSOR] == "auto":
            sizes |= {TENSOR: 1} if self._has_other_dimensions else {DATA: self.num_nodes}
        for name in (PIPELINE, CONTEXT, EXPERT, DATA, TENSOR):
            if sizes[name] == "auto":
                sizes[name] = max(world_size // math.prod(each for each in sizes.values() if each != "auto"), 1)
        sizes = {name: size for name, size in sizes.items() if size > 1 or name in (DATA, TENSOR)}
        if math.prod(sizes.values()) != world_size:
            raise MisconfigurationException(
                f"{' times '.join(f'{name}_size={size}' for name, size in sizes.items())} must be the number of ranks, "
                f"{world_size}. Change one of them, or devices or num_nodes."
            )
        return sizes

    @property
    def topology(self) -> Topology:
        return Topology(self.global_rank, self._mesh_shape(self.world_size))

    @property
    def plan(self) -> ParallelPlan:
        given = {
            "tensor_parallel_plan": self.tensor_parallel_plan is not None,
            "sharding_strategy": self.sharding_strategy != "FULL_SHARD",
            "mixed_precision": self.mixed_precision is not None,
        }
        split = ModelParallelPlan(
            sizes=self.topology.sizes,
            styles=self.tensor_parallel_plan,
            blocks=self.blocks,
            pipeline_cuts=self.pipeline_cuts,
            expert_size=self._resolved_sizes(self.world_size).get(EXPERT, 1),
            experts=self.experts,
            parallelize_fn=self.parallelize_fn,
            asks_for_own_split=tuple(name for name, is_given in given.items() if is_given),
        )
        fsdp = None
        dtypes = Dtypes.under(self.precision_plugin, self.mixed_precision)
        if split.has_weight_copies and self.sharding_strategy != "NO_SHARD":
            fsdp = FSDPPlan(reshards_after_forward=self.sharding_strategy == "FULL_SHARD")
        else:  # weights that are not gathered stay as they are stored
            dtypes = Dtypes(shards=dtypes.shards)
        return replace(
            super().plan,
            model_parallel=split,
            fsdp=fsdp,
            dtypes=dtypes,
            submodules=self.submodule_plans,
            saves_shards=self.saves_shards,
        )

    def configure(self, devices: list[torch.device], num_nodes: int, environment: ClusterEnvironment) -> None:
        super().configure(devices, num_nodes, environment)
        sizes = self._mesh_shape(len(devices) * num_nodes)
        for option, is_given, needs in (
            ("tensor_parallel_plan", self.tensor_parallel_plan is not None, [TENSOR]),
            ("pipeline_cuts", self.pipeline_cuts is not None, [PIPELINE]),
            ("experts", self.experts is not None, [EXPERT, TENSOR]),
            ("blocks", self.blocks is not None, [PIPELINE, CONTEXT]),
        ):
            if is_given and all(self._sizes[name] == 1 for name in needs):
                raise MisconfigurationException(f"{option} has no effect with the sizes {sizes}. Set {needs[0]}_size.")
        if self.submodule_plans and PIPELINE not in sizes:
            raise MisconfigurationException(
                f"submodule_plans has no effect with the sizes {sizes}. Set {PIPELINE}_size, or remove it: the other "
                "dimensions split or shard a submodule with the rest of the model."
            )
        if self.mixed_precision is not None and (
            self.sharding_strategy == "NO_SHARD" or sizes[DATA] * sizes.get(CONTEXT, 1) == 1
        ):
            raise MisconfigurationException(
                f"mixed_precision has no effect with the sizes {sizes} and {self.sharding_strategy!r}, as no weights "
                "are gathered. Remove it."
            )
        if self.sync_batchnorm:
            raise MisconfigurationException(
                "ModelParallelStrategy takes no sync_batchnorm. Remove it, and convert the layers in configure_model."
            )

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.device_mesh is None:
            self.device_mesh = new_mesh(self.root_device.type, self.topology.sizes, self.timeout)

    # Models

    def setup_optimizer(self, optimizer: Optimizer) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        if self.topology.size(PIPELINE) > 1 or any(source_rank(each) is not None for each in parameters):
            check_uncoupled(optimizer, self.models, "strategy='fsdp' or 'ddp'")
        super().setup_optimizer(optimizer)

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        # As the step is written for one process, a batch counts once.
        if group is None and self.device_mesh is not None and any(each.hides_shards for each in self.models):
            group = self.device_mesh.get_group(DATA)
        return super().all_gather(tensor, group, sync_grads)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if group is None and self.ranks.pipeline.is_under_way:
            group = self.device_mesh.get_group(DATA)  # the other stages are at other micro-batches
        return super().reduce(tensor, group, reduce_op)

    def teardown(self) -> None:
        modules = [each.module for each in self.models]
        super().teardown()
        for sharded in map(ShardedWeights.of, modules):
            if sharded is not None and sharded.cuts is not None:  # it stays split, and its buffers have moved
                sharded.cuts.mark_holders()

    def state_dict(self) -> dict[str, Any]:
        pipeline = self.ranks.pipeline
        if not pipeline.batches:
            return {}
        return {
            "pipelined_batches": pipeline.batches,
            "runs_batches_whole": pipeline.runs_batches_whole,
            "pipeline_obstacle": pipeline.obstacle,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.ranks.pipeline.batches = state_dict.get("pipelined_batches", 0)
        self.ranks.pipeline.runs_batches_whole = state_dict.get("runs_batches_whole", False)
        self.ranks.pipeline.obstacle = state_dict.get("pipeline_obstacle")

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        if self.device_mesh is not None and ShardedWeights.of(self.lightning_module) is None:
            synchronise(
                self.lightning_module, self.ranks
            )  # `fully_shard` would keep a slice of each rank's own weights
        with super().model_sharded_context():
            yield
