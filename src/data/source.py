"""One loader, and the position in it."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler

from ..distributed.topology import DATA
from ..integrations.dataloader import index_sampler, refresh_persistent_sampler, shut_down_workers
from ..integrations.datasets import forget_saved_position
from ..strategies import Strategy
from ..utils.nesting import tensors_by_place
from ..utils.random_state import RandomState, generators_in, mix
from .counting import StreamCount
from .indices import IndexStream, OrderDraws, SeenSamples, plain_indices
from .repeats import WorkerRepeats, checksum, once_for_workers
from .sampling import RankShare, is_map_style, is_stream, sampler_in_use, samplers_of, share_of
from .whole_batches import index_whole_batches
from .workers import WorkerSetup, holding_stop_signals

END: Any = object()
"""Stands in the place of a batch when there is none left."""


def length_of(loader: object) -> int | None:
    """The number of batches, or `None` if the loader cannot tell."""
    try:
        return len(loader)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        return None


def _generators_of(loader: Any) -> list[Any]:
    """The random generators that a loader, its samplers and its data set hold as attributes."""
    owners = [loader, *samplers_of(loader, also_wrapped=True)]
    dataset = getattr(loader, "dataset", None)
    while dataset is not None and len(owners) < 16:  # through `Subset` and its like
        owners.append(dataset)
        dataset = getattr(dataset, "__dict__", {}).get("dataset")
    return generators_in(*owners)


def _has_own_state(loader: Any) -> bool:
    """Whether the loader can save something that skipping indices would not bring back."""
    if not (hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")):
        return False
    # A StatefulDataLoader skips indices too, but under whichever random state there is.
    only_counts = is_map_style(loader) and str(loader.state_dict.__module__).startswith("torchdata.")
    parts = (getattr(loader, "dataset", None), *samplers_of(loader, also_wrapped=True))
    return not only_counts or any(hasattr(part, "state_dict") for part in parts)


class Source:
    """Iterates over a loader in passes, as a `for` loop would, and can take a pass up again where it was.

    To resume, it starts the pass under the random state that it began with, so that the order is the same, and then
    skips indices. A loader without indices is replayed, and one with its own `state_dict` is given that.

    Attributes:
        latest_samples: How many samples the latest batch was made of, if the loader tells.
        is_in_saved_order: After `load_state_dict`, whether the pass has begun as the saved one did.
    """

    latest_samples: int | None = None
    is_in_saved_order = True

    def __init__(self, loader: Any, trains: bool, strategy: Strategy) -> None:
        self.loader = loader
        self.length = length_of(loader)
        self.passes = 0
        self.consumed = 0
        self.has_ended = False
        self.is_one_shot = isinstance(loader, Iterator)
        self.latest_indices: Any = None
        self._strategy = strategy
        self._iterator: Iterator[Any] | None = None
        self._generators = _generators_of(loader)
        self._has_own_state = _has_own_state(loader)
        self._has_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
        self._is_persistent = self._has_workers and loader.persistent_workers
        self._seeds_batches = is_map_style(loader) and self._has_workers and (trains or self._is_persistent)
        self._tracks_indices = is_map_style(loader)
        self._sample_count = (length_of(loader.dataset) or 0) if is_map_style(loader) else None
        self._indices: IndexStream | None = None
        self._seen = SeenSamples(0)
        self._left_out: torch.Tensor | None = None
        self._left_out_draws = 0
        self._is_dealt_out = trains and isinstance(sampler_in_use(loader), RankShare)
        self._stream = getattr(loader, "dataset", loader) if trains and is_stream(loader) else None
        # In shared memory, as persistent workers have their own copies of the stream.
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu")
        self._moments: dict[str, RandomState] = {}
        self._trains = trains
        self._stream_workers = loader.num_workers if self._has_workers and is_stream(loader) else 0
        self._worker_repeats = WorkerRepeats(self._stream_workers if trains else 0)
        self._first: int | None = None
        is_batched_stream = isinstance(loader, DataLoader) and is_stream(loader)
        self._stream_count = StreamCount(loader.batch_size if is_batched_stream else None)

    def another(self) -> "Source":
        """A source for the next pass, which can run while this one's is still open."""
        following = copy.copy(self)
        following._moments = dict(self._moments)
        following.has_ended = False
        following.close()
        return following

    # Iterating

    def measure(self) -> None:
        """Read the lengths again, as hooks may change them between two passes."""
        self.length = length_of(self.loader)
        self._sample_count = None if self._sample_count is None else length_of(self.loader.dataset) or 0

    def set_epoch(self, epoch: int) -> None:
        """Tell the samplers, or a training stream, which epoch comes."""
        self._epoch.fill_(epoch)
        for owner in (*samplers_of(self.loader), self._stream):
            if callable(set_epoch := getattr(owner, "set_epoch", None)):
                set_epoch(epoch)

    def draw_seeds(self) -> None:
        """Draw what torch's loader does when a pass begins: the workers' seed, and for them its shuffle's."""
        if isinstance(self.loader, DataLoader):
            sampler = sampler_in_use(self.loader)
            shuffles_at_once = self._has_workers and type(sampler) is RandomSampler and sampler.generator is None
            for generator in (self.loader.generator, *[None] * shuffles_at_once):
                torch.empty((), dtype=torch.int64, device=getattr(generator, "device", "cpu")).random_(
                    generator=generator
                )

    def open(self) -> None:
        """Begin a pass."""
        self.passes += 1
        self.consumed = self.consumed if self.is_one_shot else 0
        self._left_out = None
        self._left_out_draws = 0
        self._first = None
        forget_saved_position(self._stream if self.passes > 1 else None)
        self.measure()
        self._seen = SeenSamples(self._sample_count or 0)
        self.latest_indices = None
        self._moments["open"] = RandomState(self._generators)
        self._moments.setdefault("first open", self._moments["open"])
        for name in ("first batch", OrderDraws.ITERATOR, OrderDraws.FIRST_INDEX):
            self._moments.pop(name, None)
        self._start(self._index_stream())
        if self._worker_repeats.is_on:
            self._worker_repeats = WorkerRepeats(self._stream_workers)
        elif self._stream_workers > 1 and not self._trains:
            assert self._iterator is not None
            self._iterator = once_for_workers(self._iterator, self._stream_workers)

    def fetch(self) -> Any:
        """The next batch, or `END`."""
        assert self._iterator is not None
        if self.consumed:
            batch = next(self._iterator, END)
        else:
            self._moments["first batch"] = RandomState(self._generators)
            with self._adapted():  # a subclass's `__iter__` may be a generator, which only runs now
                batch = next(self._iterator, END)
        if batch is END:
            self.has_ended = True
            self.latest_samples = None
            self._worker_repeats.judge(has_ended=True)
            return END
        self.consumed += 1
        if self._indices is not None and self._indices.current is not None and self._indices.current.issued:
            if self.latest_indices is not None:
                self._seen.add(self.latest_indices)
            self.latest_indices = self._indices.current.issued.popleft()
            if type(self.latest_indices) is list and self.loader.batch_sampler is not None:
                self.latest_samples = len(self.latest_indices)
        if self._stream_count.is_on:
            self.latest_samples = self._stream_count.of(batch)
        if self.consumed == 1 and self._trains:
            self._first = self._mark_of_order(batch, self.latest_indices)
        if self._worker_repeats.is_on:
            self._worker_repeats.compare(batch)
            self._worker_repeats.judge(has_ended=self.consumed == self.length)
        if self._stream_workers > 1 and self.consumed == self.length:
            self._count_short_batches()
        if self._has_own_state and self.consumed == self.length:
            self._iterator = chain([*islice(self._iterator, 1)], self._iterator)  # lets it note that the pass is over
        return batch

    def _count_short_batches(self) -> None:
        """Each worker ends with a short batch of its own, where a stream's length counts one for all."""
        if self._has_own_state or (self.loader.batch_size or 1) == 1 or self.loader.drop_last:
            return
        assert self._iterator is not None
        further = list(islice(self._iterator, self._stream_workers))
        self._iterator = chain(further, self._iterator)
        if len(further) < self._stream_workers:  # else the length is meant to cut a longer stream into epochs
            self.length = self.consumed + len(further)

    def _mark_of_order(self, batch: Any, indices: Any) -> int | None:
        """A checksum of a pass's first batch or its indices. With another one, the same position has other samples."""
        if self._has_own_state or isinstance(self.loader, Sequence):
            return None
        if self._indices is not None and self._indices.current is not None:
            plain = plain_indices(indices)
            return None if plain is None else checksum(plain)
        # Reading a tensor on a device would make the host wait, and one of another class may run any code.
        is_plain = all(type(tensor) is torch.Tensor and tensor.is_cpu for _, tensor in tensors_by_place(batch))
        return checksum(batch) if is_plain else None

    def close(self) -> None:
        """End the pass, and with it any workers that are not persistent."""
        self._iterator = self._indices = None

    def release(self) -> None:
        """End the workers that a loader holds on to. Left to the cycle collector, each would stall for five seconds."""
        self.close()
        if self._has_workers:
            # A stateful loader keeps its state in its iterator. A persistent one would use it again, without workers.
            shut_down_workers(self.loader, keeps_iterator=not self._is_persistent)

    def _index_stream(self, sampler: Any = None, ahead: Any = (), resumes: bool = False) -> IndexStream | None:
        if not self._tracks_indices:
            return None
        seed = None
        if self._seeds_batches:
            own = [generator for generator in self._generators if generator is self.loader.generator]
            peek = (own[0] if own else torch.default_generator).clone_state()  # drawing would shift the run's stream
            seed = mix(
                int(torch.randint(1 << 62, (), generator=peek, device=peek.device)),
                self.passes,
                self._strategy.topology.first_model_parallel_rank,
            )
        if sampler is None:
            sampler = index_sampler(self.loader)
        generators = () if hasattr(sampler, "state_dict") else self._generators  # its state has the last word on those
        draws = OrderDraws(self._moments, generators, resumes) if self._has_own_state else None
        return IndexStream(sampler, seed, self.consumed, draws, ahead)

    def _start(self, indices: IndexStream | None) -> None:
        self._indices = indices
        with self._adapted():
            self._iterator = iter(self.loader)
        index_whole_batches(self.loader, self._iterator)

    @contextmanager
    def _adapted(self) -> Iterator[None]:
        """Lend the loader our sampler and worker set-up while it builds its iterator."""
        loader = self.loader
        changes = dict[str, Any]()
        if self._indices is not None:
            changes["sampler" if loader.batch_sampler is None else "batch_sampler"] = self._indices
        if self._has_workers:
            first_pass = self.passes - 1 if self._is_persistent and not is_map_style(loader) else None
            if first_pass is not None and self._stream is not None:
                epoch = self._epoch.share_memory_()
            else:
                epoch = None
            changes["worker_init_fn"] = WorkerSetup(
                loader.worker_init_fn, self._strategy.topology.first_model_parallel_rank, first_pass, epoch
            )
        if not changes:
            yield
            return
        originals = {name: getattr(loader, name) for name in changes}
        vars(loader).update(changes)
        refresh_persistent_sampler(loader)
        try:
            with holding_stop_signals() if self._has_workers else nullcontext():
                yield
        finally:
            vars(loader).update(originals)
            refresh_persistent_sampler(loader)

    # Saving and resuming

    @property
    def layout(self) -> dict[str, Any]:
        """What has to stay the same for a position to mean the same."""
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        batching = self.loader if batch_sampler is None else batch_sampler
        return {
            "batch size": plain_indices(getattr(batching, "batch_size", None)),
            "number of samples": self._sample_count,
            "number of batches": length_of(self.loader),
            **({"order of the shares": "the sampler's"} if self._is_dealt_out else {}),
        }

    def position(self) -> dict[str, Any]:
        """Where the pass stands. It is cheap enough to take at every step."""
        if self._indices is not None and self._indices.current:
            issued = self._indices.current.issued
        else:
            issued = deque()
        return {
            "passes": self.passes,
            "consumed": self.consumed,
            "has_ended": self.has_ended,
            "moments": {**self._moments, "now": RandomState(self._generators)},
            "own": copy.deepcopy(self.loader.state_dict()) if self._has_own_state and self.passes else None,
            "ahead": list(issued),
            "first": self._first,
            "latest": self.latest_indices,
        }

    def state_dict(self, position: dict[str, Any], repeats_latest: bool) -> dict[str, Any]:
        """A `position` in the form for a checkpoint. With `repeats_latest`, the latest batch counts as not consumed."""
        position = dict(position)
        latest = position.pop("latest")  # the source itself may have fetched a batch ahead since
        repeated = [latest] if repeats_latest and latest is not None else []
        ahead = [plain_indices(indices) for indices in (*repeated, *position["ahead"])]
        is_tracked = self._indices is not None and self._sample_count
        return {
            **position,
            "consumed": max(position["consumed"] - repeats_latest, 0),
            "moments": {name: moment.state_dict() for name, moment in position["moments"].items()},
            "ahead": [] if None in ahead else ahead,
            "seen": self._seen.packed(latest, is_used=not repeats_latest) if is_tracked else None,
            "left_out": self._left_out,
            "left_out_draws": self._left_out_draws,
            "layout": self.layout,
        }

    def load_state_dict(self, state: dict[str, Any], is_open: bool) -> None:
        """Go to a saved position. This leaves the global generators as they were there."""
        state = state if self._has_own_state else state | {"own": None}
        moments = {name: RandomState.from_state_dict(moment) for name, moment in state["moments"].items()}
        self._moments = {name: moment for name, moment in moments.items() if name != "now"}
        is_open = (is_open or self.is_one_shot) and "open" in moments
        self.passes = state["passes"] - is_open
        self.consumed = 0
        self.has_ended = state["has_ended"]
        if (
            self.passes
            and isinstance(self.loader, DataLoader)
            and (self._is_persistent or (not is_open and state["own"]))
        ):
            self._run_up(None if is_open else state["own"])
        elif state["own"] is not None and not is_open:
            self.loader.load_state_dict(state["own"])
        self.passes = state["passes"]
        self.is_in_saved_order = True
        if is_open:
            self._reopen(state)
        if "now" in moments:
            moments["now"].restore(self._generators)

    def _run_up(self, own_state: Any) -> None:
        """Start a pass and drop it: a loader that keeps its iterator draws other random numbers the first time."""
        if own_state is not None:
            self.loader.load_state_dict(own_state)
        self._moments["first open"].restore(self._generators)
        self._start(IndexStream([], None) if self._tracks_indices and own_state is None else None)
        self.close()

    def _reopen(self, state: dict[str, Any]) -> None:
        self._moments.setdefault("open", RandomState(self._generators)).restore(self._generators)
        self.consumed = state["consumed"]
        self._left_out = state["left_out"]
        self._left_out_draws = state.get("left_out_draws", 0)
        self._first = state.get("first")
        if self.consumed:  # the workers' turns are no longer known
            self._worker_repeats.is_on = False
        self._seen = SeenSamples.from_packed(self._sample_count or 0, state["seen"])
        if state["own"] is not None:
            self.loader.load_state_dict(state["own"])
        self._start(self._index_stream(self._remaining_batches(), state["ahead"], resumes=True))
        if "first batch" in self._moments:
            self._moments["first batch"].restore(self._generators)
        if self._indices is not None and self._indices.current is not None:
            self._indices.current.catch_up(draws=state["own"] is not None and bool(self.consumed))
            if self._indices.draws:
                self._indices.draws.repeats = False
            if self.consumed:
                self._compare_order(None, self._indices.current.first_skipped)
            return
        if state["own"] is not None:
            return
        from tqdm.auto import tqdm

        assert self._iterator is not None
        is_quiet = not self._strategy.is_global_zero
        self._indices = None
        with self._adapted():
            for number in tqdm(
                range(self.consumed), "Replaying data to resume", delay=1, leave=False, disable=is_quiet or None
            ):
                batch = next(self._iterator, None)
                if number == 0:
                    self._compare_order(batch, None)
        if self._stream_workers > 1 and self.length is not None and self.consumed >= self.length:
            self._count_short_batches()

    def _compare_order(self, batch: Any, indices: Any) -> None:
        mark = self._mark_of_order(batch, indices)
        self.is_in_saved_order = None in (mark, self._first) or mark == self._first

    def keeps_position(self, states: list[dict[str, Any]]) -> bool:
        """Whether `state_for_new_layout` finds the very sample that comes next, without leaving any out."""
        return self._exact_position(states) is not None

    def _exact_position(self, states: list[dict[str, Any]]) -> dict[str, Any] | None:
        """This rank's count of batches and its random states, if a pass in the saved order can be replayed to there."""
        own = states[self._strategy.topology.index(DATA) % len(states)]
        layout = own.get("layout", {})
        size = self.layout["batch size"]
        if isinstance(self.loader, Sequence):  # with the same length, its batches are other parts of the same ones
            if layout.get("number of batches") == len(self.loader):
                return own
            return None
        has_same_shares = len(states) == len(self._strategy.ranks.data_ranks)
        if not (has_same_shares and is_stream(self.loader)) or self._has_own_state or self._stream_workers > 1:
            return None
        samples = own["consumed"] * (layout.get("batch size") or 0)
        if not (size and layout.get("batch size")) or samples % size:
            return None
        return {**own, "consumed": samples // size}

    def can_leave_out(self, states: list[dict[str, Any]]) -> bool:
        """Whether a pass of this loader can go on with just the samples that the ranks of `states` had not used."""
        is_known = all(state["seen"] is not None for state in states)
        return is_known and self._tracks_indices and not self._has_own_state and bool(self.layout["batch size"])

    def _remaining_batches(self) -> list[list[int]] | None:
        """This rank's batches of a pass that leaves samples out, because it began under another layout."""
        if self._left_out is None:
            return None
        size = self.layout["batch size"]
        batch_sampler = self.loader.batch_sampler
        orders = self._strategy.ranks.all_gather_object([int(index) for indices in batch_sampler for index in indices])
        split = self._strategy.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        left_out = SeenSamples.from_packed(self._sample_count or 0, self._left_out)
        own = share_of(
            left_out.unseen([orders[rank] for rank in self._strategy.ranks.data_ranks], self._left_out_draws),
            pads=True,
            **split,
        )
        batches = [own[start : start + size] for start in range(0, len(own), size)]
        if batches and len(batches[-1]) < size and getattr(batch_sampler, "drop_last", False):
            batches.pop()
        self.length = len(batches)
        return batches

    def state_for_new_layout(self, states: list[dict[str, Any]], leaves_out: bool) -> dict[str, Any]:
        """The nearest thing to the position that ranks with another layout had reached."""
        fresh = {
            "passes": 1,
            "has_ended": False,
            "moments": {},
            "own": None,
            "ahead": [],
            "seen": None,
            "left_out": None,
        }
        if leaves_out:
            seen = SeenSamples.from_packed(self._sample_count or 0, *(state["seen"] for state in states)).packed()
            draws = sum(state["consumed"] * (state["layout"]["batch size"] or 1) for state in states)
            draws += states[0].get("left_out_draws", 0)
            return {**fresh, "consumed": 0, "seen": seen, "left_out": seen, "left_out_draws": draws}
        if (exact := self._exact_position(states)) is not None:
            return {**fresh, "consumed": exact["consumed"], "moments": dict(exact["moments"])}
        old_size = states[0].get("layout", {}).get("batch size")
        new_size = self.layout["batch size"]
        ratio = old_size / new_size if old_size and new_size else 1
        consumed = int(sum(state["consumed"] for state in states) * ratio / len(self._strategy.ranks.data_ranks))
        moments = {name: moment for name, moment in states[0]["moments"].items() if name != "now"}
        return {**fresh, "consumed": consumed, "moments": moments}
