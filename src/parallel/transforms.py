"""Which transforms a plan asks for, in the order in which they are applied."""

from ..distributed.topology import CONTEXT, PIPELINE, TENSOR
from .by_hand import CallParallelizeFn, FillUsersShards, is_split_by_hand
from .ddp import DDP
from .language_model import LanguageModel
from .model_parallel_group import KeepGroupAlike
from .replicas import Replicas
from .sharded_sync import ShardedSync
from .sharding import (
    ContextParallel,
    DecideShards,
    ExpertParallel,
    PipelineParallel,
    ShardWeights,
    TakeOverShards,
    TensorParallel,
)
from .split_sync import SplitSync
from .transform import Placement, Transform
from .whole import Convert, PlaceWhole, Recompute


def transforms_for(model: Placement) -> list[type[Transform]]:
    """They are undone in the opposite order. At most one is also a `GradientSync`."""
    plan = model.plan
    split = model.plan.model_parallel
    convert: list[type[Transform]] = [Convert]
    if plan.is_sharded and (split is None or not is_split_by_hand(model.module, split)):
        convert = [TakeOverShards, Convert, DecideShards]
    if plan.language_model.fused_loss or plan.language_model.skip_padding:
        convert.append(LanguageModel)

    if plan.replica_devices is not None:
        return [*convert, Recompute, Replicas, PlaceWhole]
    if plan.ddp is not None:
        return [*convert, Recompute, DDP]
    if not plan.is_sharded:
        return [*convert, Recompute, PlaceWhole]
    if split is None:
        return [*convert, Recompute, ShardWeights, ShardedSync]
    if DecideShards not in convert:
        return [*convert, CallParallelizeFn, Recompute, FillUsersShards, KeepGroupAlike, ShardedSync]

    transforms = convert
    if split.size(TENSOR) > 1:
        transforms.append(TensorParallel)
    if split.size(TENSOR) > 1 or split.expert_size > 1:
        transforms.append(ExpertParallel)
    if split.size(CONTEXT) > 1:
        transforms.append(ContextParallel)
    if split.size(PIPELINE) > 1:
        transforms.append(PipelineParallel)
    return [*transforms, Recompute, ShardWeights, KeepGroupAlike, SplitSync]
