"""Giving a `DataLoader` another sampler: one rank's share of the data, or a fixed order."""

import copy
import math
from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
)

from ..errors import MisconfigurationException
from ..integrations.dataloader import copy_without_workers
from ..utils.messages import rank_zero_warn
from ..utils.random_state import isolate_rng, seed_all


def is_map_style(loader: object) -> bool:
    """Whether `loader` is a `DataLoader` that fetches samples by index."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def is_stream(loader: object) -> bool:
    """Whether `loader` is an `IterableDataset`, or a loader over one."""
    return isinstance(getattr(loader, "dataset", loader), IterableDataset)


def samplers_of(loader: object, also_wrapped: bool = False) -> list[Any]:
    """The distinct samplers and batch samplers of a loader, and if asked those that a `RankShare` deals out."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    found = [getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    for share in [each for each in found if also_wrapped and isinstance(each, RankShare)]:
        found += [share.sampler, getattr(share.sampler, "sampler", None)]
    return list({id(sampler): sampler for sampler in found if sampler is not None}.values())


class RankShare(Sampler[Any]):
    """Every `num_replicas`-th item of another sampler, in its order.

    Args:
        pads: Whether the first items are repeated to give each rank equally many.
        seed: Shared by all ranks. The sampler draws under it, so that the shares fit together.
    """

    def __init__(self, sampler: Any, num_replicas: int, rank: int, pads: bool, seed: int) -> None:
        self.sampler = sampler
        self.num_replicas = num_replicas
        self.rank = rank
        self.pads = pads
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for inner in (self.sampler, getattr(self.sampler, "sampler", None)):
            if callable(set_epoch := getattr(inner, "set_epoch", None)):
                set_epoch(epoch)

    def __len__(self) -> int:
        return math.ceil((len(self.sampler) - (0 if self.pads else self.rank)) / self.num_replicas)

    def __iter__(self) -> Iterator[Any]:
        with isolate_rng(include_cuda=False):
            seed_all(self.seed, self.epoch)
            items = list(self.sampler)
        # As a generator, this draws only when it is read: a StatefulDataLoader makes iterators that it then drops.
        yield from share_of(items, self.num_replicas, self.rank, self.pads)


def share_of(items: list[Any], num_replicas: int, rank: int, pads: bool) -> list[Any]:
    """One rank's items when they are dealt out in turn."""
    dealt = math.ceil(len(items) / num_replicas) * num_replicas if pads else len(items)
    return list(islice(cycle(items), rank, dealt, num_replicas))


class UnpaddedSampler(DistributedSampler[int]):
    """A `DistributedSampler` that repeats no sample, so that some ranks get one fewer."""

    def __len__(self) -> int:
        return math.ceil((min(self.total_size, len(self.dataset)) - self.rank) / self.num_replicas)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[int]:
        return islice(super().__iter__(), len(self))


def _with_sampler(loader: Any, sampler: Iterable[Any]) -> Any:
    # A copy, rather than a call of `__init__`, works for any subclass of the loader or its batch sampler.
    changed = copy_without_workers(loader)
    vars(changed)["sampler"] = sampler
    if loader.batch_sampler is not None:
        vars(changed)["batch_sampler"] = copy.copy(loader.batch_sampler)
        changed.batch_sampler.sampler = sampler
    return changed


def sampler_in_use(loader: Any) -> Any:
    """The sampler that a loader's batches are made from, or `None` if its batch sampler needs none."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    return getattr(loader if batch_sampler is None else batch_sampler, "sampler", None)


def order_seed(loader: Any) -> int:
    """The seed from which the loader's order follows: that of its sampler's generator, or else torch's."""
    generator = getattr(sampler_in_use(loader), "generator", None)
    return (generator if isinstance(generator, torch.Generator) else torch.default_generator).initial_seed() % 2**63


def split_over_ranks(loader: Any, trains: bool, shuffles: bool, seed: int, num_replicas: int, rank: int) -> Any:
    """A loader of this rank's share. Training shares are padded to one length; evaluation shares are not."""
    if not is_map_style(loader):
        return loader
    sampler = sampler_in_use(loader)
    if type(sampler) is DistributedSampler and not trains:
        own = sampler
        return _with_sampler(
            loader, UnpaddedSampler(own.dataset, own.num_replicas, own.rank, own.shuffle, own.seed, own.drop_last)
        )
    if any(isinstance(each, DistributedSampler | RankShare) for each in samplers_of(loader)):
        return loader
    if not hasattr(loader.batch_sampler if sampler is None else sampler, "__len__"):
        raise MisconfigurationException(
            "A sampler without a length cannot be split over ranks. Give it __len__, or split the data yourself and "
            "pass use_distributed_sampler=False."
        )
    if sampler is None or not _follows_its_sampler(loader.batch_sampler):
        changed = copy_without_workers(loader)
        share = RankShare(loader.batch_sampler, num_replicas, rank, trains, seed)
        vars(changed)["batch_sampler"] = share
        return changed
    if _takes_each_sample_once(sampler, loader.dataset):
        kind = DistributedSampler if trains else UnpaddedSampler
        return _with_sampler(loader, kind(loader.dataset, num_replicas, rank, shuffle=shuffles, seed=seed))
    return _with_sampler(loader, RankShare(sampler, num_replicas, rank, trains, seed))


class _WasRead(Exception):
    pass


class _Tripwire:
    """Stands in for a sampler, and raises when its indices are asked for."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[Any]:
        raise _WasRead

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


def _follows_its_sampler(batch_sampler: Any) -> bool:
    """One that made its batches in `__init__` does not, and with a new sampler would give every rank all of them."""
    if batch_sampler is None or type(batch_sampler) is BatchSampler:
        return True
    probe = copy.copy(batch_sampler)
    probe.sampler = _Tripwire(batch_sampler.sampler)
    try:
        with isolate_rng(include_cuda=False):
            next(iter(probe), None)
    except _WasRead:
        return True
    return False


def _takes_each_sample_once(sampler: Any, dataset: Any) -> bool:
    is_plain = type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement)
    return is_plain and len(sampler) == len(dataset)


def in_fixed_order(loader: Any) -> Any:
    """The loader without shuffling, so that `overfit_batches` sees the same batches in every epoch."""
    if not is_map_style(loader) or isinstance(sampler_in_use(loader), SequentialSampler | None):
        return loader
    rank_zero_warn("overfit_batches repeats the same batches, so the loader's sampler is replaced by a sequential one.")
    return _with_sampler(loader, SequentialSampler(loader.dataset))


def deals_out_samples(loader: Any) -> bool:
    """Whether the ranks took turns at single samples, rather than at whole batches."""
    if not is_map_style(loader) or isinstance(loader.batch_sampler, RankShare | None):
        return False
    return isinstance(sampler_in_use(loader), DistributedSampler | RankShare)
