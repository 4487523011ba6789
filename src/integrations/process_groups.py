"""What torch counts of its process groups."""

from contextlib import suppress

import torch.distributed as dist


def collectives_started() -> dict[str, int]:
    """By the name of each group that this rank is in. It reads a counter on the host, and works from any thread."""
    counts: dict[str, int] = {}
    for group in list(dist.distributed_c10d._world.pg_map):
        with suppress(RuntimeError):  # a backend need not count
            counts[group.group_name] = int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return counts
