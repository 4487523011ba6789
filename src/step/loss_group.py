"""The ranks whose losses make up one update."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..distributed.topology import DATA, PIPELINE
from ..strategies import Strategy
from .window import Number, widest_dtype


class LossGroup:
    """Sums over the ranks that compute a loss at the same time. All ranks have to make one together.

    In a pipeline those are the last stage's, as the others are at other micro-batches.

    Attributes:
        size: How many there are. It is 1 where all ranks read the same batch.
    """

    def __init__(self, strategy: Strategy, is_pipelined: bool) -> None:
        self.device: torch.device = strategy.root_device
        self.size = 1
        self._host_group = self._device_group = None
        if not strategy.ranks.is_distributed or len(strategy.ranks.data_ranks) == 1:
            return
        if is_pipelined:
            topology = strategy.topology
            self._host_group = strategy.ranks.group_along((DATA,), "gloo", "weights")
            self._device_group = strategy.ranks.group_along((DATA,))
            if topology.index(PIPELINE) == topology.size(PIPELINE) - 1:
                self.size = topology.size(DATA)
        else:
            self._host_group = strategy.ranks.host_group
            self.size = strategy.world_size

    def sum_on_host(self, *numbers: float) -> list[float]:
        """It waits for the other ranks, but not for the device."""
        if self.size == 1:
            return list(numbers)
        message = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        dist.all_reduce(message, group=self._host_group)
        return message.tolist()

    def start_sum(self, *numbers: Number) -> tuple[Tensor, dist.Work]:
        """The tensor that the sums arrive in. On a GPU, waiting for the work holds only the stream."""
        message = on_device(numbers, self.device)
        return message, dist.all_reduce(message, group=self._device_group, async_op=True)

    def sum(self, *numbers: Number) -> list[Number]:
        """On the device, so the host does not wait unless that is the CPU."""
        if self.size == 1:
            return list(numbers)
        message, work = self.start_sum(*numbers)
        work.wait()
        return message.tolist() if message.is_cpu else list(message)


def mean_of_all_ranks(strategy: Strategy, number: Number) -> Number:
    """The mean of a number that every stage of a pipeline has, without waiting for a GPU."""
    (mean,) = strategy.reduce(on_device([number], strategy.root_device), reduce_op="mean")
    return float(mean) if mean.is_cpu else mean


def on_device(numbers: Any, device: torch.device) -> Tensor:
    """The numbers in one tensor. Python's are filled in, as copying them to a GPU would make the host wait."""
    dtype = widest_dtype(device)
    if device.type == "cpu":
        return torch.tensor(numbers, dtype=dtype, device=device)
    message = torch.empty(len(numbers), dtype=dtype, device=device)
    for entry, number in zip(message, numbers, strict=True):
        entry.fill_(number)
    return message
