"""A barrier with a timeout, through a store. Unlike a collective, it is safe if some ranks never come."""

import time
from collections.abc import Callable

from torch.distributed import Store  # type: ignore[attr-defined]

PATIENCE_SECONDS = 20.0
"""How long rank zero waits for the others at a call that all ranks have to make."""


def patience_of(rank: int) -> float:
    """Rank zero is the one that writes, so it may be much later than the others."""
    if rank == 0:
        return PATIENCE_SECONDS
    return 30 * PATIENCE_SECONDS


def all_arrive(store: Store, key: str, count: int, seconds: float, gives_up: Callable[[], bool] = bool) -> bool:
    """Whether that many ranks call this for the key in time. All that do get the same answer.

    `gives_up` is asked meanwhile whether waiting is of no use.
    """
    start = time.monotonic()
    arrived = store.add(key, 1)
    while arrived < count:
        waited = time.monotonic() - start
        if waited >= seconds or store.check([f"{key}/verdict"]) or (waited > 1 and gives_up()):
            break
        time.sleep(min(0.0005 + waited / 20, 1.0))
        arrived = store.add(key, 0)
    # The first verdict stands, so a rank that comes late cannot disagree with one that gave up.
    return bool(store.compare_set(f"{key}/verdict", "", str(arrived == count)) == b"True")


def decline(store: Store, key: str) -> None:
    """Say that this rank will not come, so that none waits for it."""
    store.set(f"{key}/verdict", "False")
