"""The ranks in one call of `save_weights`. They talk through the store, as a run's groups may be gone by then."""

import pickle
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

import torch.distributed as dist

from ..distributed import rendezvous
from ..errors import MisconfigurationException, RankError


class Writers:
    """Rank zero acts, and the others learn how it went. Without a store, this process is alone."""

    _calls: ClassVar[Counter[Any]] = Counter()

    def __init__(self, store: Any = None, place: str = "") -> None:
        self._store = store
        self._place = place
        self._key = ""
        self._told = 0
        self._rank = dist.get_rank() if store is not None else 0
        self._fault: Exception | None = None

    @classmethod
    def of_this_run(cls, caller: FrameType) -> "Writers":
        """For all ranks, if there are several."""
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return cls()
        world = dist.group.WORLD
        assert world is not None
        return cls(world.get_group_store(), f"{caller.f_code.co_name}:{caller.f_lineno}")

    @property
    def is_rank_zero(self) -> bool:
        return self._rank == 0

    def meet(self, must_all_come: bool) -> None:
        """Raise rather than hang if ranks are absent. Rank zero can write whole tensors alone."""
        if self._store is None:
            return
        # The path may differ by rank. A call that rank zero may make alone is known by its place in the code.
        place = "all" if must_all_come else self._place
        call = (id(dist.group.WORLD), place)
        self._calls[call] += 1
        self._key = f"fulmen/weights/{place}/{self._calls[call]}"
        store = self._store
        needed = dist.get_world_size() if must_all_come else 1
        key = f"{self._key}/arrived"
        deadline = time.monotonic() + rendezvous.patience_of(self._rank)
        store.add(f"{self._key}/inside", 1)
        arrived = store.add(key, int(must_all_come or self._rank == 0))
        while arrived < needed and time.monotonic() < deadline:
            time.sleep(0.002)
            arrived = store.add(key, 0)
        # The first verdict stands, so a rank that comes late cannot disagree with one that gave up.
        if store.compare_set(f"{self._key}/verdict", "", str(arrived >= needed)) != b"True":
            raise MisconfigurationException(
                "Not all ranks called save_weights. Every rank has to, so take it out of any "
                "`if trainer.is_global_zero`."
            )

    def leave(self) -> None:
        """The store may end with rank zero's process, so that one leaves last."""
        if self._store is None:
            return
        key = f"{self._key}/inside"
        inside = self._store.add(key, -1)
        deadline = time.monotonic() + rendezvous.PATIENCE_SECONDS
        while self.is_rank_zero and inside > 0 and time.monotonic() < deadline:
            time.sleep(0.002)
            inside = self._store.add(key, 0)

    def on_rank_zero(self, action: Callable[..., None], *args: Any, tells: bool = True) -> None:
        """Run `action` on rank zero. Its error is raised on all ranks, by the next call that `tells`."""
        if self._rank == 0 and self._fault is None:
            try:
                action(*args)
            except Exception as error:
                self._fault = error
        if tells and self._store is not None:
            self._told += 1
            key = f"{self._key}/{self._told}"
            if self._rank == 0:
                self._store.set(key, pickle.dumps(self._fault and _sendable(self._fault)))
            else:
                self._fault = pickle.loads(self._store.get(key))
        if tells and self._fault is not None:
            raise self._fault


def _sendable(error: Exception) -> Exception:
    is_plain = isinstance(error, MisconfigurationException) or type(error).__module__ == "builtins"
    if is_plain:
        return error
    return RankError(f"Rank 0 raised {error!r}")
