"""Lightning's samplers and collectives for programs that split or reduce by themselves."""

import os
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler

from ..strategies import Strategy
from ..utils import storage


class UnrepeatedDistributedSampler(DistributedSampler[int]):
    """Repeats no sample to even out the ranks, so that some may have one fewer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.total_size, self.drop_last = len(self.dataset), True  # type: ignore[arg-type]
        self.num_samples = len(range(self.rank, self.total_size, self.num_replicas))


class DistributedSamplerWrapper(DistributedSampler[Any]):
    """This rank's share of what another sampler gives."""

    def __init__(self, sampler: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(range(len(sampler)), *args, **kwargs)  # type: ignore[arg-type]
        self.sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return map(list(self.sampler).__getitem__, super().__iter__())


class UnrepeatedDistributedSamplerWrapper(DistributedSamplerWrapper, UnrepeatedDistributedSampler):
    """Both of those."""


def _distributed_is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def _sync_ddp_if_available(result: Tensor, group: Any = None, reduce_op: Any = None) -> Tensor:
    if not _distributed_is_initialized():
        return result
    name = reduce_op.upper() if isinstance(reduce_op, str) else None
    averages = name in ("AVG", "MEAN")
    if averages or reduce_op is None:
        operation = dist.ReduceOp.SUM
    else:
        operation = getattr(dist.ReduceOp, name or "", reduce_op)
    dist.all_reduce(result, operation, group)
    if averages:
        return result.copy_(result / dist.get_world_size(group))
    return result


def _all_gather_ddp_if_available(tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
    if not _distributed_is_initialized():
        return tensor
    from torch.distributed.nn.functional import all_gather

    with torch.set_grad_enabled(sync_grads):
        return torch.stack(all_gather(tensor, group or dist.group.WORLD))


def is_shared_filesystem(strategy: Strategy, path: storage.Path | None = None, timeout: int = 3) -> bool:
    """Whether, within `timeout` seconds, all ranks see a file that rank zero writes into this folder."""
    folder = os.fspath(path or os.getcwd())
    folder = os.path.dirname(os.path.abspath(folder)) if os.path.isfile(folder) else folder
    probe = os.path.join(folder, strategy.broadcast(f".{uuid.uuid4().hex}"))
    strategy.ranks.on_rank_zero(lambda: open(probe, "x").close())
    deadline = time.monotonic() + timeout
    while not os.path.exists(probe) and time.monotonic() < deadline:
        time.sleep(0.1)
    is_shared = strategy.reduce_boolean_decision(os.path.exists(probe))
    strategy.ranks.on_rank_zero(lambda: os.remove(probe))
    return is_shared
