"""Finding ranks that are about to enter different collectives, before they hang or the backend aborts.

The ranks compare notes before each of FSDP's collectives, until a kind of pass has gone the same way several times.
From then on a rank that keeps to that order asks nobody, and one that leaves it waits for all others to do the same.
"""

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...distributed import rendezvous
from ...distributed.ranks import Ranks
from ...errors import MisconfigurationException
from ...integrations.fsdp.callbacks import before_collectives
from ...integrations.fsdp.units import is_unit, parameter_groups

_PASSES_TO_SETTLE = 8
_END = 0
_names = itertools.count()


class CollectiveOrder:
    """Watches the units, which come with their names, until the stack is closed. Every rank has to make one."""

    def __init__(self, units: dict[nn.Module, str], ranks: Ranks, stack: ExitStack) -> None:
        self._ranks = ranks
        self._group = ranks.side_group("order")
        self._name = next(_names)
        self._store = self._group.get_group_store()
        self._actions = ["is at the end"]
        self._expected: dict[str, list[int]] = {}
        self._repeats: Counter[str] = Counter()
        self._kind = ""
        self._passes = 0
        self._seen: list[int] = []
        groups = {group: name for unit, name in units.items() if is_unit(unit) for group in parameter_groups(unit)}
        for group, name in groups.items():
            gathers = len(self._actions)
            reduces = gathers + 1
            self._actions += [f"gathers {name}", f"reduces the gradients of {name}"]
            before_collectives(group, partial(self._come_to, gathers), partial(self._come_to, reduces), stack)

    def before_exchange(self, name: str) -> None:
        """Before the tokens for these experts are sent."""
        action = f"sends tokens to {name}"
        if action not in self._actions:
            self._actions.append(action)
        self._come_to(self._actions.index(action))

    @property
    def is_open(self) -> bool:
        """Whether a pass is under way."""
        return bool(self._kind)

    def begin(self, kind: str) -> None:
        """Start a pass of this kind, such as `"backward"`."""
        self._kind = kind
        self._seen = []
        self._passes += 1
        self._store.set(f"{self._name}/pass/{self._group.rank()}", str(self._passes))  # nobody waits for this

    def end(self) -> None:
        """End the pass."""
        self._come_to(_END)
        kind = self._kind
        self._kind = ""
        if self._seen == self._expected.get(kind):
            self._repeats[kind] += 1
        else:
            self._repeats[kind] = 1
        self._expected[kind] = self._seen

    @contextmanager
    def of(self, kind: str) -> Iterator[None]:
        """The context of a pass."""
        self.begin(kind)
        try:
            yield
            self.end()
        finally:
            self._kind = ""

    def _come_to(self, action: int) -> None:
        """Before a collective, or at the end of a pass: raise unless all ranks come to the same."""
        kind = self._kind
        if not kind:
            return
        self._seen.append(action)
        if self._repeats[kind] >= _PASSES_TO_SETTLE:
            if action == self._expected[kind][len(self._seen) - 1]:
                return
            if not self._do_all_leave_the_order():
                usual = self._actions[self._expected[kind][len(self._seen) - 1]]
                raise self._refusal({f"rank {self._group.rank()}": self._describe(), "another": usual})
            self._repeats[kind] = 0
        code = self._name * 2**32 + action
        # The maximum of the code and that of its negative cancel only if all ranks have the same.
        extremes = torch.tensor([code, -code], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group)
        if extremes.sum():
            everyone: list[Any] = [None] * self._group.size()
            dist.all_gather_object(everyone, self._describe(), self._group)
            raise self._refusal({f"rank {everyone.index(action)}": action for action in everyone})

    def _do_all_leave_the_order(self) -> bool:
        deadline = time.monotonic() + (self._ranks.timeout or dist.default_pg_timeout).total_seconds()
        for key in (f"{self._name}/pass/{rank}" for rank in range(self._group.size())):
            # A rank may be late for the pass by any time, as when it waits for data.
            while int(self._store.get(key)) < self._passes and time.monotonic() < deadline:
                time.sleep(0.002)
        place = f"order/{self._name}/{self._passes}/{len(self._seen)}"
        return self._ranks.all_arrive(place, rendezvous.PATIENCE_SECONDS)

    def _describe(self) -> str:
        names = {self._actions[action] for action in self._seen} - {"gathers the root"}
        if self._kind == "training_step" and names == {self._actions[_END]}:
            return (
                f"has left it: training_step returned on rank {self._group.rank()} without running the model (run "
                "the forward pass on every rank, and return None after it to leave a batch out)"
            )
        return self._actions[self._seen[-1]]

    def _refusal(self, actions: dict[str, str]) -> MisconfigurationException:
        kind = self._kind
        self._kind = ""
        return MisconfigurationException(
            f"The ranks ran different sharded units in {kind}, though each needs the shards of all: "
            f"{', while '.join(f'{who} {action}' for who, action in actions.items())}. Keep a branch that depends on "
            "the batch inside one unit, by giving auto_wrap_policy the class that holds all its arms, or set()."
        )
