"""One of a Trainer's four kinds of data: where it comes from, and its feeds once it is loaded."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, SequentialSampler

from ...data.combined import CombinedLoader
from ...data.feed import Feed
from ...data.repeats import RankRepeats
from ...data.same_samples import check_same_samples, subset_marks
from ...data.sampling import (
    RankShare,
    in_fixed_order,
    is_map_style,
    order_seed,
    sampler_in_use,
    samplers_of,
    split_over_ranks,
)
from ...errors import MisconfigurationException
from ...utils.messages import rank_zero_warn
from ...utils.random_state import RandomState, generators_in, isolate_rng
from ..module_hooks import DataHooks
from .hooks import is_overridden

if TYPE_CHECKING:
    from .run import Run


class DataSplit:
    """The `"train"`, `"val"`, `"test"` or `"predict"` data of a Trainer."""

    def __init__(self, run: Run, kind: str) -> None:
        self._run = run
        self.kind = kind
        self._hook_name = f"{kind}_dataloader"
        self.attach(None)

    def attach(self, given: Any) -> None:
        """Take the data passed to the Trainer. Without any, the data module or the module provides it."""
        self.given: Any = given
        self.loaders: Any = None
        self.feeds: list[Feed] | None = None
        self.batch_counts: list[int | float] = []
        self.loader_counts: list[int | float] = []
        self.loaded_in_epoch = 0
        self.subsets: list[list[int]] = []
        self._random_state_at_load: RandomState | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "feeds": None, "loaders": None}

    def _provider(self) -> Any:
        providers = (self._run.datamodule, self._run.module)
        return next((each for each in providers if is_overridden(self._hook_name, each, DataHooks)), None)

    def is_defined(self) -> bool:
        """Whether there is such data."""
        return self.given is not None or self._provider() is not None

    @property
    def limit(self) -> int | float:
        """The Trainer's `limit_*_batches` for this data."""
        limit: int | float = getattr(self._run.settings, f"limit_{self.kind}_batches")
        return limit

    def needs_loading(self) -> bool:
        """Whether the loaders have yet to be built, or are due to be built again."""
        every = self._run.settings.reload_dataloaders_every_n_epochs
        return self.feeds is None or bool(every and self._run.progress.epoch - self.loaded_in_epoch >= every)

    def load(self, seeds: Iterable[int] = ()) -> list[Feed]:
        """Ask for the loaders, split them over the ranks, and apply the limit. `seeds` are a saved run's."""
        run = self._run
        trains = self.kind == "train"
        self.loaded_in_epoch = run.progress.epoch
        self._random_state_at_load = RandomState()
        data = self.given
        if data is None:
            data = run.hook(self._hook_name, self._provider())()
        is_nothing = data is None or (isinstance(data, list | tuple) and not data)
        combined = CombinedLoader.of(
            {} if is_nothing and not trains else data, "max_size_cycle" if trains else "sequential"
        )
        if trains and combined._mode == "sequential":
            raise MisconfigurationException(
                "Training takes one batch from every loader at each step, so CombinedLoader's mode cannot be "
                "'sequential'. Use 'max_size_cycle', 'max_size' or 'min_size', or chain the data sets."
            )
        loaders = combined.flattened
        self.subsets = [subset_marks(loader) for loader in loaders] if trains else []
        # Ranks that were seeded differently must still deal out the same order.
        self._seeds = list(islice(chain(seeds, run.strategy.broadcast(list(map(order_seed, loaders)))), len(loaders)))
        combined.flattened = list(map(run.strategy.process_dataloader, map(self._prepare, loaders, self._seeds)))
        splits = run.settings.use_distributed_sampler and run.strategy.ranks.is_distributed
        self.may_repeat = splits and len(run.strategy.ranks.data_ranks) > 1
        # One list on all ranks gives one process's updates, and is how small scripts try several ranks out.
        are_streams = not any(is_map_style(loader) or isinstance(loader, Sequence) for loader in loaders)
        self.repeats = RankRepeats(run.strategy, self.may_repeat and trains and are_streams)
        self.loaders = combined.iterables
        self.feeds = combined.feeds(trains, run.strategy)
        for feed in self.feeds:
            feed.set_limit(self.batch_limit(feed))
        self.count_batches()
        return self.feeds

    def load_as_before(self, state: dict[str, Any]) -> list[Feed]:
        """Build the loaders in the epoch and under the random state in which a saved run built them."""
        progress = self._run.progress
        epoch = progress.epoch
        progress.epoch = state["loaded_in_epoch"]
        try:
            with isolate_rng():
                RandomState.from_state_dict(state["random_state_at_load"]).restore()
                # Format 1 has no seeds, as all shares followed from this one.
                return self.load(state.get("seeds") or repeat(int(os.environ.get("PL_GLOBAL_SEED", 0))))
        finally:
            progress.epoch = epoch

    def count_batches(self) -> None:
        """Note the lengths of the feeds and of their loaders, which outlive them."""
        self.batch_counts = [math.inf if feed.length is None else feed.length for feed in self.feeds or []]
        self.loader_counts = [
            min(count for count in (source.length, feed.limit, math.inf) if count is not None)
            for feed in self.feeds or []
            for source in feed.sources
        ]

    @property
    def first_count(self) -> int | float:
        """The batches of the first feed: infinity if it has no length, or is not loaded yet."""
        return next(iter(self.batch_counts), math.inf)

    def _prepare(self, loader: Any, seed: int) -> Any:
        run = self._run
        trains = self.kind == "train"
        if not isinstance(loader, DataLoader):
            self._check_iterable(loader)
        overfits = bool(run.settings.overfit_batches) and self.kind in ("train", "val")
        loader = in_fixed_order(loader) if overfits else loader
        split = run.strategy.distributed_sampler_kwargs
        if split is None or not run.settings.use_distributed_sampler:
            return loader
        # Ranks that all share one split model stand for one process, which would not shuffle by itself.
        are_one = split["num_replicas"] == 1 < run.strategy.world_size and run.strategy.placed.hides_shards
        keeps_order = overfits or (are_one and isinstance(sampler_in_use(loader), SequentialSampler))
        whole = loader
        loader = split_over_ranks(whole, trains, trains and not keeps_order, seed, **split)
        if not (trains and self.loaded_in_epoch):  # a later epoch may well draw a new subset on each rank
            is_split = loader is not whole and not isinstance(sampler_in_use(whole), DistributedSampler)
            check_same_samples(whole if is_split else None, run.strategy, f"{self.kind} data")
        if any(isinstance(each, RankShare) for each in samplers_of(loader)):  # so must a sampler's own generators
            own = generators_in(*samplers_of(loader, also_wrapped=True))
            with isolate_rng(include_cuda=False):
                run.strategy.broadcast(RandomState(own)).restore(own)
        return loader

    def _check_iterable(self, loader: Any) -> None:
        if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset) and not hasattr(loader, "__len__"):
            raise MisconfigurationException(
                f"The {self.kind} data is a Dataset without an end. Wrap it in a DataLoader."
            )
        try:
            if not isinstance(loader, Iterator):
                iter(loader)
        except TypeError as error:
            if hasattr(loader, "__iter__"):
                raise
            raise MisconfigurationException(
                f"The {self.kind} data must be an iterable of batches, such as a DataLoader, but it is {loader!r}. "
                f"Check what is passed to the Trainer, or what {self._hook_name}() returns."
            ) from error

    def batch_limit(self, feed: Feed) -> int | None:
        """The number of batches that `limit_*_batches` allows a feed, if it sets a limit."""
        flag = f"limit_{self.kind}_batches"
        limit = self.limit
        if isinstance(limit, int) or limit in (0, 1):
            if isinstance(limit, float) and limit:
                return None
            return int(limit)
        if feed.full_length is None:
            raise MisconfigurationException(
                f"{flag}={limit} is a fraction, but the {self.kind} loader has no length. Give a number of batches."
            )
        longest = max(self._run.strategy.ranks.all_gather_object(feed.full_length))
        if longest and not int(longest * limit):
            raise MisconfigurationException(
                f"{flag}={limit} of {longest} batches is less than one batch. Use at least {flag}={1 / longest:.3g}, "
                "or a number of batches."
            )
        return int(longest * limit)

    def report_empty(self, index: int) -> None:
        """Say that an evaluation loader is skipped, or raise if it had batches before. All ranks have to call this."""
        sources = self.feeds[index].sources if self.feeds else []
        is_used_up = any(source.is_one_shot and source.consumed for source in sources)
        if self._run.strategy.reduce_boolean_decision(is_used_up, all=False):
            raise MisconfigurationException(
                f"The {self.kind} data is an iterator and is used up, so only its first pass had batches. Pass a "
                "DataLoader or a list, or put the generator in the __iter__ of an IterableDataset."
            )
        if len(self.batch_counts) < 2:
            which = f"{self.kind} loader"
        else:
            which = f"{self.kind} loader {index}"
        rank_zero_warn(f"The {which} gives no batches, so it is skipped.")

    def close(self) -> None:
        """End any passes, and their workers."""
        for feed in self.feeds or []:
            feed.close()

    def release(self) -> None:
        """As `close`, for loaders that this run is done with."""
        self.close()
        for source in (source for feed in self.feeds or [] for source in feed.sources):
            source.release()

    def state_dict(self, finished: int | None = None) -> dict[str, Any] | None:
        """The feeds' positions, and what building the same loaders again takes."""
        if self.feeds is None or self._random_state_at_load is None:
            return None
        return {
            "loaded_in_epoch": self.loaded_in_epoch,
            "seeds": self._seeds,
            "subsets": self.subsets,
            "random_state_at_load": self._random_state_at_load.state_dict(),
            "feeds": [feed.state_dict(finished) for feed in self.feeds],
        }
