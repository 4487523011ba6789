"""Standing in for the ranks that are not run.

Ranks that do the same work on other data need the same memory, so one of them is run, and the rest are taken to send
what it sends. Ranks that do different work, as the stages of a pipeline, are all run, and talk through a store.
"""

import functools
import pickle
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork, HashStore, _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ..distributed.topology import CONTEXT, DATA, TENSOR, Topology
from ..plugins.environments import ClusterEnvironment
from .fake_tensors import SMALL, is_fake, leave_unknown
from .traffic import group_of, named_arguments

_SAME_WORK = (DATA, CONTEXT, TENSOR)
_REDUCTIONS = {"SUM": torch.sum, "PRODUCT": torch.prod, "MIN": torch.amin, "MAX": torch.amax}


def representatives(topology: Topology, wanted: int = 0) -> list[int]:
    """For each rank, the one that is run in its place. The `wanted` one is run, with those that it hands work to."""
    representative_of = {}
    for alike in topology.groups_along(_SAME_WORK):
        representative_of.update(dict.fromkeys(alike, alike[0]))
    others = [name for name in topology.sizes if name not in _SAME_WORK]
    line = next(group for group in topology.groups_along(others) if wanted in group)
    representative_of.update({rank: rank for rank in line})
    return [representative_of[rank] for rank in range(len(representative_of))]


class ImaginedCluster(ClusterEnvironment):
    """One rank of a job that nobody has started."""

    creates_processes_externally = True
    main_port = 0

    def __init__(self, rank: int, ranks: int, ranks_per_node: int) -> None:
        self._rank = rank
        self._ranks = ranks
        self._ranks_per_node = ranks_per_node

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self._ranks

    def global_rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        return self._rank % self._ranks_per_node

    def node_rank(self) -> int:
        return self._rank // self._ranks_per_node


class FakeRanks:
    """Answers this process's collectives.

    Args:
        rank: This process's rank in the imagined job.
        representatives: What the function of that name returns.
        store: Shared by the ranks that are run.
    """

    def __init__(self, rank: int, representatives: list[int], store: Any) -> None:
        self._rank = rank
        self._representatives = representatives
        self._store = store
        self._messages: Counter[Any] = Counter()
        self._awaited: list[_Receiving] = []  # torch holds only their C++ halves

    def join(self) -> None:
        """Make every process group of this process a fake one, for good."""
        import torch.testing._internal.distributed.fake_pg  # noqa: F401  (which registers the backend)

        c10d: Any = dist.distributed_c10d
        new_group = c10d._new_process_group_helper

        def new_fake_group(size: int, rank: int, ranks: list[int], backend: Any, *args: Any, **kwargs: Any) -> Any:
            return new_group(size, rank, ranks, dist.Backend("fake"), *args, **kwargs)

        c10d._new_process_group_helper = new_fake_group
        dist.init_process_group("fake", store=HashStore(), rank=self._rank, world_size=len(self._representatives))

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Carry out an operation of torch's `c10d` library."""
        schema = func._schema
        name = func.overloadpacket.__name__
        given = named_arguments(func, args, kwargs)
        group = group_of(given)
        if name == "recv_":
            work = self._receive(group, dist.get_global_rank(group, given["src"]), given["tag"], args[0][0]).boxed()
        else:
            self._move(name, group, args, given)
            work = (_done_with(args[0]) if name == "allreduce_" else FakeWork()).boxed()
        if not schema.returns:
            return None
        if len(schema.returns) == 1:
            return work
        return (args[0], work)

    def _move(self, name: str, group: Any, args: Any, given: dict[str, Any]) -> None:
        ranks = dist.get_process_group_ranks(group)
        targets = tree_leaves(args[0])
        # A rank that does not wait for a message may hold up its sender, so it is told only its own.
        of_all = functools.partial(self._of_all, group, ranks, waits=not given.get("async_op", False))
        if name == "send":
            if self._travels(targets[0], other := ranks[given["dst"]]):
                self._store.set(self._key(group, self._rank, other, given["tag"]), pickle.dumps(_values(targets[0])))
        elif name == "allreduce_":
            operation = str(dist.ReduceOp.RedOpType(given["reduce_op"].op())).rpartition(".")[2]
            if operation in _REDUCTIONS:
                for tensor in filter(_is_message, targets):
                    tensor.copy_(_REDUCTIONS[operation](torch.stack(of_all(tensor)), 0))  # type: ignore[operator]
        elif name == "broadcast_":
            for tensor in filter(_is_message, targets):
                _fill(tensor, of_all(tensor)[given["root_rank"]])
        elif name in ("allgather_", "gather_", "_allgather_base_") and _is_message(own := tree_leaves(args[1])[0]):
            parts = of_all(own)
            for target, part in zip(targets, [torch.stack(parts)] if "base" in name else parts, strict=False):
                _fill(target, part)
        elif name == "alltoall_base_" and args[1].dtype == torch.int64 and given["input_split_sizes"]:
            # These are numbers of tokens. The others send this rank as many as it sends to itself.
            own = _values(args[1]).split(list(given["input_split_sizes"]))[group.rank()]
            _fill(args[0], own.repeat(len(ranks)))
        elif "barrier" not in name:
            for target in targets:
                leave_unknown(target)

    def _of_all(self, group: Any, ranks: list[int], tensor: Tensor, waits: bool) -> list[Tensor]:
        """What each rank of the group puts in."""
        own = _values(tensor)
        if waits:
            others = {self._representatives[rank] for rank in ranks}.intersection(ranks) - {self._rank}
        else:
            others = set()
        for other in others:
            self._store.set(self._key(group, self._rank, other), pickle.dumps(own))
        heard = {other: pickle.loads(self._store.get(self._key(group, other, self._rank))) for other in others}
        return [heard.get(self._representatives[rank], own) for rank in ranks]

    def _travels(self, tensor: Tensor, other: int) -> bool:
        """Only integers steer the receiver, as shapes and pickles do."""
        return self._representatives[other] == other and not tensor.is_floating_point() and _is_message(tensor)

    def _receive(self, group: Any, sender: int, tag: int, tensor: Tensor) -> Any:
        if not self._travels(tensor, sender):
            leave_unknown(tensor)
            return FakeWork()
        key = self._key(group, sender, self._rank, tag)

        def read() -> None:
            with _disable_current_modes():
                _fill(tensor, pickle.loads(self._store.get(key)))

        self._awaited = [*(each for each in self._awaited if each.read), _Receiving(read)]
        return self._awaited[-1]

    def _key(self, group: Any, sender: int, receiver: int, tag: int | None = None) -> str:
        self._messages[line := (group.group_name, sender, receiver, tag)] += 1
        return f"estimate/{line}/{self._messages[line]}"


class _Receiving(dist.Work):
    """It reads its message only when it is waited for, as two ranks may both begin to receive before they send."""

    def __init__(self, read: Callable[[], None]) -> None:
        super().__init__()
        self.read: Callable[[], None] | None = read

    def wait(self, timeout: Any = None) -> bool:
        read = self.read
        self.read = None
        if read is not None:
            read()
        return True


def _done_with(result: list[Tensor]) -> Any:
    """DDP takes its averaged buckets from the future."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _values(tensor: Tensor) -> Tensor:
    if is_fake(tensor):
        return torch.zeros_like(tensor)
    return tensor.detach().clone()


def _is_message(tensor: Tensor) -> bool:
    """Whether its values may steer the program. All ranks have to come to the same answer."""
    may_be_gradient = tensor.is_floating_point() and tensor.dtype != torch.float64  # counts are sent in that
    return tensor.layout == torch.strided and tensor.nbytes <= (1 << 10 if may_be_gradient else SMALL << 6)


def _fill(target: Tensor, values: Tensor) -> None:
    if not is_fake(target):
        target.copy_(values.view(target.shape))
