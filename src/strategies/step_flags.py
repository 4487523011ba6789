"""A few counters that all ranks add to and all ranks read, without a blocking collective."""

from typing import Any

import torch
import torch.distributed as dist

SLOTS = 6


class Bulletin:
    """Sums small counts over the ranks. What the slots mean is up to the caller.

    Counts leave with `post`, which does not wait, or with the gradients (`take` and `deliver`).
    """

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self._outgoing = [0] * SLOTS
        self._arrived = [0] * SLOTS
        self._under_way: list[tuple[torch.Tensor, Any]] = []

    def add(self, slot: int, count: int = 1) -> None:
        """Add to a count of the next message."""
        self._outgoing[slot] += count

    def take(self) -> list[int]:
        """Hand over the counts that have not left yet."""
        counts, self._outgoing = self._outgoing, [0] * SLOTS
        return counts

    def deliver(self, sums: list[int]) -> None:
        """Receive counts that were summed over the ranks."""
        self._arrived = [old + new for old, new in zip(self._arrived, sums, strict=True)]

    def post(self) -> None:
        """Send the counts off. Every rank has to post equally often."""
        message = torch.tensor(self.take(), device="cpu")
        self._under_way.append((message, dist.all_reduce(message, group=self._group, async_op=True)))

    def collect(self) -> list[int]:
        """The sums of all messages since the last call."""
        for message, work in self._under_way:
            work.wait()
            self.deliver(message.tolist())
        self._under_way.clear()
        sums, self._arrived = self._arrived, [0] * SLOTS
        return sums
