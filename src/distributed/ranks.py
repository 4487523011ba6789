"""This process among the ranks of a run: its groups, and the collectives that Fulmen itself uses."""

import copy
import itertools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol, TypeVar, cast

import torch
import torch.distributed as dist

from ..errors import RankError
from . import rendezvous, shared_groups
from .gathering import SyncedGathers
from .groups import new_mesh
from .shipping import ForOwnGPU
from .stalls.watchdog import Watchdog
from .step_flags import StepFlags
from .topology import CONTEXT, DATA, EXPERT, Topology

T = TypeVar("T")

_run_numbers = itertools.count(1)


class Position(Protocol):
    """Where a process stands. That changes when ranks are started, so `Ranks` asks each time."""

    @property
    def world_size(self) -> int: ...
    @property
    def global_rank(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def root_device(self) -> torch.device: ...
    @property
    def topology(self) -> Topology: ...


@dataclass
class PipelineState:
    """What all stages of a run's pipelines know alike.

    Attributes:
        batches: How many have run, so that each draws other random numbers.
        runs_batches_whole: Whether micro-batches were found to change the result. A resumed run keeps to that.
        obstacle: Why the stages take turns even on micro-batches, if they do. The same holds for that.
        is_under_way: Whether a batch is running, so that the stages are at different micro-batches.
    """

    batches: int = 0
    runs_batches_whole: bool = False
    obstacle: str | None = None
    is_under_way: bool = False


class Ranks:
    """In one process, each collective returns at once. Objects travel over gloo, so none waits for a device.

    Attributes:
        mesh: The `DeviceMesh` of a sharded or split model, once the ranks have met.
        step_flags: The counts that are summed during a step.
        synced_gathers: The calls of `all_gather` whose gradients are still to be sent back.
        on_padding_gather: Set during a padding batch. It is told what `all_gather` returns.
        gather_refusal: Set while a rank may break off a pass. It says why `all_gather` cannot be called then.
    """

    def __init__(self, position: Position) -> None:
        self._position = position
        self._run_number = 0
        self._object_group: Any = None
        self._weight_mesh: Any = None
        self._expert_mesh: Any = None
        self.mesh: Any = None
        self.step_flags = StepFlags()
        self.synced_gathers = SyncedGathers()
        self.pipeline = PipelineState()
        self.on_padding_gather: Callable[[Any], None] | None = None
        self.gather_refusal: str | None = None

    @property
    def size(self) -> int:
        return self._position.world_size

    @property
    def rank(self) -> int:
        return self._position.global_rank

    @property
    def local_rank(self) -> int:
        return self._position.local_rank

    @property
    def device(self) -> torch.device:
        return self._position.root_device

    @property
    def topology(self) -> Topology:
        return self._position.topology

    @property
    def timeout(self) -> timedelta | None:
        """How long a collective waits for the other ranks."""
        return getattr(self._position, "timeout", None)

    @property
    def is_distributed(self) -> bool:
        """Whether this process is one of several right now. The parent of spawned ranks is not."""
        return self.size > 1 and dist.is_initialized()

    @property
    def data_ranks(self) -> list[int]:
        """One rank for each part of the data. Those that are left out repeat another's batches."""
        return self.topology.data_ranks

    def begin_run(self, sends_flags: bool) -> None:
        """Once the default group exists."""
        if sends_flags:
            self.step_flags = StepFlags(self.host_group)
        self._run_number = next(_run_numbers)

    def end_run(self) -> None:
        """Let go of the groups, so that they can end."""
        self.step_flags = StepFlags()
        self.synced_gathers = SyncedGathers()

    # Groups. All ranks have to ask for one together, the first time.

    @property
    def host_group(self) -> Any:
        """A gloo group for flags and objects, which then neither wait for the device nor mix with gradients."""
        return shared_groups.host_group(self.timeout)

    def side_group(self, purpose: str, backend: str | None = "gloo") -> Any:
        """A group for messages that are under way beside others, with which they must not be paired."""
        return shared_groups.side_group(purpose, backend, self.timeout)

    def group_along(
        self, dimensions: Sequence[str], backend: str | None = None, purpose: str = "", among: Any = None
    ) -> Any:
        """The ranks that differ from this one only in these dimensions, or those `among` them."""
        topology = self.topology
        parts = topology.groups_along(dimensions)
        if among is not None:
            parts = [[ranks[index] for index in among] for ranks in parts]
        if backend is None:  # each further communicator would take memory on the device
            for name in topology.sizes:
                if topology.groups_along((name,)) == parts:
                    return self.mesh.get_group(name)
        return shared_groups.side_group(f"{purpose} {backend} {parts}", backend, self.timeout, parts)

    @property
    def weight_mesh(self) -> Any:
        """As `mesh`, but with the context-parallel ranks among the data-parallel ones, as they share weights alike."""
        sizes = dict(self.topology.sizes)
        if CONTEXT not in sizes:
            return self.mesh
        if self._weight_mesh is None:
            sizes[DATA] *= sizes.pop(CONTEXT)
            self._weight_mesh = new_mesh(self.device.type, sizes, self.timeout)
        return self._weight_mesh

    def expert_mesh(self, size: int) -> tuple[Any, Any]:
        """The mesh of `Topology.of_experts`, and this rank's expert-parallel group over gloo."""
        topology = self.topology.of_experts(size)
        if self._expert_mesh is None:
            self._expert_mesh = new_mesh(self.device.type, topology.sizes, self.timeout)
        parts = topology.groups_along((EXPERT,))
        return self._expert_mesh, shared_groups.side_group(f"experts {parts}", "gloo", self.timeout, parts)

    def gathering_within(self, group: Any) -> "Ranks":
        """These ranks, but `all_gather_object` involves only those of the group."""
        narrowed = copy.copy(self)
        narrowed._object_group = group
        return narrowed

    # Collectives

    def barrier(self, name: str | None = None) -> None:
        """Wait for all ranks. `name` shows in the error if some never come."""
        if not self.is_distributed:
            return
        try:
            dist.barrier(self.host_group)
        except RuntimeError as error:
            raise RuntimeError(f"Not all ranks reached the barrier {name or ''}: {error}") from error

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Return rank `src`'s object on every rank."""
        if not self.is_distributed:
            return obj
        box = [self._to_send(obj)]
        dist.broadcast_object_list(box, src, group=self.host_group)
        return obj if self.rank == src else cast(T, box[0])

    def all_gather_object(self, obj: T) -> list[T]:
        """Return the objects of all ranks, in their order."""
        if not self.is_distributed:
            return [obj]
        group = self._object_group or self.host_group
        gathered = [obj] * group.size()
        dist.all_gather_object(gathered, self._to_send(obj), group=group)
        return gathered

    def gather_object(self, obj: T) -> list[T]:
        """As `all_gather_object`, but ranks other than zero get only their own object."""
        if not self.is_distributed:
            return [obj]
        gathered = [obj] * self.size if self.rank == 0 else None
        dist.gather_object(self._to_send(obj), gathered, dst=0, group=self.host_group)
        return gathered or [obj]

    def _to_send(self, obj: Any) -> Any:
        return ForOwnGPU(obj) if self.device.type == "cuda" else obj

    def sum_on_host(self, *numbers: float) -> list[float]:
        """Sum a few Python numbers over all ranks."""
        if not self.is_distributed:
            return list(numbers)
        message = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        dist.all_reduce(message, group=self.host_group)
        return message.tolist()

    def all(self, decision: bool) -> bool:
        """Whether all ranks say yes."""
        return not self.any(not decision)

    def any(self, decision: bool) -> bool:
        """Whether any rank says yes."""
        return self.sum_on_host(bool(decision))[0] > 0

    # Errors

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Run `action` on rank zero. Every rank gets its result, or raises its error."""
        if not self.is_distributed:
            return action()
        result: Any = None
        if self.rank == 0:
            try:
                result = action()
            except Exception as error:
                self.broadcast((None, _sendable(error)))
                raise
        result, failure = self.broadcast((result, None))
        if failure is not None:
            raise failure
        return cast(T, result)

    def raise_together(self, error: Exception | None) -> None:
        """If any rank has an error, raise on all: this rank's own, or else that of the first."""
        for each in self.all_gather_object(error and _sendable(error)):
            if each is not None:
                raise error or each

    # Calls that only some ranks may make

    def all_arrive(self, place: str, seconds: float, count: int | None = None) -> bool:
        """Whether all ranks, or `count`, call this for `place` in time."""
        if not self.is_distributed:
            return True
        store = self.host_group.get_group_store()
        return rendezvous.all_arrive(store, self._key(place), count or self.size, seconds, lambda: bool(_deadlock()))

    def all_call(self, place: str, count: int | None = None) -> bool:
        """The same for a method of the user's that a strategy has made collective."""
        return self.all_arrive(place, rendezvous.patience_of(self.rank), count)

    def where_else(self, place: str, count: int) -> str | None:
        """`None` if that many ranks come to `place`, however late. If they never will, it says where they are."""
        if Watchdog.current() is None:
            return None if self.all_call(place, count) else ""
        reports = [""]

        def gives_up() -> bool:
            reports[0] = _deadlock() or ""
            return bool(reports[0])

        seconds = (self.timeout or dist.default_pg_timeout).total_seconds()
        if rendezvous.all_arrive(self.host_group.get_group_store(), self._key(place), count, seconds, gives_up):
            return None
        return reports[0]

    def decline(self, place: str) -> None:
        """Say that this rank will not come to `place`, so that none waits for it."""
        if self.is_distributed:
            rendezvous.decline(self.host_group.get_group_store(), self._key(place))

    def _key(self, place: str) -> str:
        return f"fulmen/{self._run_number}/{place}"


def _deadlock() -> str | None:
    watchdog = Watchdog.current()
    return None if watchdog is None else watchdog.find_deadlock()


def _sendable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RankError(f"Another rank raised {error!r}")
    return error
