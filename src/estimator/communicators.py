"""Counting the NCCL communicators that a rank would hold. Each takes memory on the device from the start."""

from typing import Any

import torch.distributed as dist

COMMUNICATOR_BYTES = 5 * 10**8
"""An assumption: NCCL's buffers take about 9 MB for each direction of each of up to 32 channels."""


class Communicators:
    """Counts the default group, and those that are made from now on."""

    def __init__(self, world_size: int) -> None:
        self.count = int(world_size > 1)
        c10d: Any = dist.distributed_c10d
        new_group = c10d._new_process_group_helper

        def counting(size: int, rank: int | None, ranks: list[int], backend: Any, *args: Any, **kwargs: Any) -> Any:
            is_member = rank is not None
            self.count += is_member and size > 1 and backend != "gloo"
            return new_group(size, rank, ranks, backend, *args, **kwargs)

        c10d._new_process_group_helper = counting
