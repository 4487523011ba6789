"""The transforms for a module that the user splits and shards, in `configure_model` or in a `parallelize_fn`."""

from typing import Any

import torch.distributed as dist
from torch import nn

from ..distributed.ranks import Ranks
from ..distributed.topology import DATA, TENSOR
from ..errors import MisconfigurationException
from ..integrations.dtensor import is_sharded
from ..utils.shards import broadcast_part
from ..weights.meta_init import Materialiser, children_first
from .fsdp.lockstep import is_spread_over
from .fsdp.sharded_weights import ShardedWeights
from .plan import ModelParallelPlan
from .transform import Transform


def is_split_by_hand(module: nn.Module, plan: ModelParallelPlan) -> bool:
    """Whether the strategy leaves the module to the user. It raises for arguments that would then be ignored."""
    if ShardedWeights.of(module) is not None or plan.needs_blocks or plan.expert_size > 1:
        return False
    is_users = plan.parallelize_fn is not None or any(map(is_sharded, module.parameters()))
    if plan.size(TENSOR) > 1 and not is_users:
        return False
    ignored = [name for name in plan.asks_for_own_split if is_users or name != "tensor_parallel_plan"]
    if ignored == ["mixed_precision"]:
        raise MisconfigurationException(
            "mixed_precision applies only where the strategy splits the model, but here that is left to "
            "configure_model. Give it to fully_shard there, as mp_policy."
        )
    if ignored:
        raise MisconfigurationException(
            "tensor_parallel_plan and sharding_strategy apply only where the strategy splits the model, but here "
            "that is left to configure_model. Remove them; to shard over the data alone, use strategy='fsdp'."
        )
    return True


class CallParallelizeFn(Transform):
    """Runs the user's function, if there is one."""

    stage = "split"

    def apply(self, training: bool) -> None:
        model = self.model
        plan = self.model.plan.model_parallel
        assert plan is not None
        if plan.parallelize_fn is not None and not any(map(is_sharded, model.module.parameters())):
            synchronise(model.module, model.ranks)
            result = plan.parallelize_fn(model.module, model.ranks.mesh)
            if not isinstance(result, nn.Module):
                raise MisconfigurationException(f"parallelize_fn returned {result!r}. Return the module.")
            model.module = model.wrapper = result
        if plan.size(TENSOR) > 1 and not any(map(is_sharded, model.module.parameters())):
            raise MisconfigurationException(
                "No parameter is sharded, so the tensor-parallel ranks would all do the same work. In parallelize_fn, "
                "call parallelize_module with mesh['tensor_parallel']."
            )


class FillUsersShards(Transform):
    """Gives values to the tensors that have none yet, and the same ones to all ranks."""

    stage = "fill"

    def apply(self, training: bool) -> None:
        model = self.model
        materialise = Materialiser.agreed(model.module, model.ranks)
        for path, each in children_first(model.module):
            materialise(path, each)
        model.to_device()
        synchronise(model.module, model.ranks)


def synchronise(module: nn.Module, ranks: Ranks) -> None:
    """Give all ranks that hold the same part of a tensor the same values."""
    data_group = ranks.mesh.get_group(DATA)
    tensor: Any
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            continue
        if not is_spread_over(tensor, data_group):
            broadcast_part(tensor, ranks.device, data_group if is_sharded(tensor) else dist.group.WORLD)
        for dimension, placement in enumerate(getattr(tensor, "placements", ())):
            if placement.is_replicate():
                broadcast_part(tensor, ranks.device, tensor.device_mesh.get_group(dimension))
