"""Step flags: a few counts that are summed over the ranks during a step, without a blocking collective."""

from typing import Any

import torch
import torch.distributed as dist

FLAG_COUNT = 6


class StepFlags:
    """Sums small counts over the ranks. What each one means is up to the caller.

    Counts leave with `start_all_reduce`, or with the gradients (`take` and `deliver`).
    """

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self._outgoing = [0] * FLAG_COUNT
        self._arrived = [0] * FLAG_COUNT
        self._under_way: list[tuple[torch.Tensor, Any]] = []

    def add(self, flag: int, count: int = 1) -> None:
        """Add to a count of the next message."""
        self._outgoing[flag] += count

    def take(self) -> list[int]:
        """Hand over the counts that have not left yet."""
        counts = self._outgoing
        self._outgoing = [0] * FLAG_COUNT
        return counts

    def deliver(self, sums: list[int]) -> None:
        """Receive counts that were summed over the ranks."""
        self._arrived = [old + new for old, new in zip(self._arrived, sums, strict=True)]

    def start_all_reduce(self) -> None:
        """Send the counts off. Every rank has to do so equally often."""
        message = torch.tensor(self.take(), device="cpu")
        self._under_way.append((message, dist.all_reduce(message, group=self._group, async_op=True)))

    def collect(self) -> list[int]:
        """The sums of all messages since the last call."""
        for message, work in self._under_way:
            work.wait()
            self.deliver(message.tolist())
        self._under_way.clear()
        sums = self._arrived
        self._arrived = [0] * FLAG_COUNT
        return sums
