"""What `Fabric.setup_dataloaders` returns in place of a loader."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler

from ..data.same_samples import check_same_samples
from ..data.sampling import RankShare, is_map_style, order_seed, sampler_in_use, samplers_of, split_over_ranks
from ..data.source import END, Source
from ..distributed.topology import DATA
from ..errors import MisconfigurationException
from ..strategies import Strategy
from ..utils.random_state import RandomState, generators_in, isolate_rng

_OURS = "fulmen"


def share_of_rank(loader: Any, strategy: Strategy) -> Any:
    """A loader of this rank's samples. Shares are padded to one length, so that ranks take equally many steps."""
    split = strategy.distributed_sampler_kwargs
    if split is None or not is_map_style(loader):
        return loader
    shuffles = isinstance(sampler_in_use(loader), RandomSampler)
    shared = split_over_ranks(loader, True, shuffles, 0, **split)
    if shared is loader or not (shuffles or any(isinstance(each, RankShare) for each in samplers_of(shared))):
        return shared
    check_same_samples(loader, strategy, "data set")
    # Loops often seed each rank differently, but the shares must come from one order.
    own = generators_in(*samplers_of(shared, also_wrapped=True))
    seed, state = strategy.broadcast((order_seed(loader), RandomState(own).state_dict()))
    with isolate_rng(include_cuda=False):
        RandomState.from_state_dict(state).restore(own)
    return split_over_ranks(loader, True, shuffles, seed, **split)


class FabricDataLoader:
    """Stands for a loader. It moves batches to the device, shuffles anew in each pass, and can save its position.

    Attributes:
        allow_inexact_resume: Whether a pass may be resumed although some samples will be lost, and others repeated.
    """

    allow_inexact_resume = False

    def __init__(self, dataloader: Any, strategy: Strategy, moves: bool = True) -> None:
        self._dataloader = dataloader
        self._strategy = strategy
        self._moves = moves
        self._latest = Source(dataloader, True, strategy)
        self._open: list[Source] = []
        self._left_at: dict[str, Any] | None = None
        self._to_resume: dict[str, Any] | None = None
        self._epoch_told = self._epoch_of_sampler()
        self._next_epoch = 0

    @property
    def device(self) -> torch.device | None:
        """Where batches are moved to, if anywhere."""
        return self._strategy.root_device if self._moves else None

    def __len__(self) -> int:
        return len(self._dataloader)

    def __getattr__(self, name: str) -> Any:
        if "_dataloader" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dataloader, name)

    def __iter__(self) -> Iterator[Any]:
        source = self._begin_pass()
        move = self._strategy.batch_to_device
        self._open.append(source)
        try:
            while (batch := source.fetch()) is not END:
                yield move(batch) if self._moves else batch
        finally:
            self._open.remove(source)
            has_more = not source.has_ended and source.consumed != source.length
            if has_more and source is self._latest:
                self._left_at = self._position(source, True)
            source.close()

    def _begin_pass(self) -> Source:
        source = self._latest = self._latest.another()
        saved = self._to_resume
        self._to_resume = None
        self._left_at = None
        goes_on = saved is not None and saved["is_open"]
        if saved is not None and goes_on:
            self._tell_epoch(saved["epoch"])
        if saved is not None:
            with isolate_rng(include_cuda=False):  # the global generators are the loop's to restore
                source.load_state_dict(saved["source"], goes_on)
            if not source.is_in_saved_order:
                self._check_inexact("its data comes in another order than before", "Seed the data's randomness")
        if not goes_on:
            found = self._epoch_of_sampler()
            self._tell_epoch(self._next_epoch if found in (None, self._epoch_told) else found)  # the loop's own wins
            self._next_epoch = self._epoch_told + 1
            source.open()
        return source

    def _epoch_of_sampler(self) -> Any:
        return next((each.epoch for each in samplers_of(self._dataloader) if hasattr(each, "epoch")), None)

    def _tell_epoch(self, epoch: int) -> None:
        self._epoch_told = epoch
        for sampler in samplers_of(self._dataloader):
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                set_epoch(epoch)

    # Saving and resuming

    def _shares(self) -> list[Any]:
        return [each for each in samplers_of(self._dataloader) if isinstance(each, DistributedSampler | RankShare)]

    def _position(self, source: Source, is_open: bool) -> dict[str, Any]:
        return {"is_open": is_open, "epoch": self._epoch_told, "source": source.state_dict(source.position(), False)}

    def state_dict(self) -> dict[str, Any]:
        """This rank's position. A pass that was left early, as by `break`, counts as still open."""
        position: dict[str, Any] | None
        if self._open:
            position = self._position(self._open[-1], True)
        else:
            position = self._to_resume or self._left_at
        position = position or self._position(self._latest, False)
        ours = {**position, "next_epoch": self._next_epoch, "parts": len(self._strategy.ranks.data_ranks)}
        ours["seeds"] = [each.seed for each in self._shares()]
        own = position["source"]["own"]
        return {**(own if isinstance(own, dict) else {}), _OURS: ours}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have the next pass go on from a saved position."""
        if _OURS in state_dict:
            self.load_states([state_dict], is_own=True)
        else:  # it was saved from the loader itself
            self._dataloader.load_state_dict(state_dict)

    def load_states(self, of_ranks: list[dict[str, Any]], is_own: bool = False) -> None:
        """As `load_state_dict`, given the states of all ranks that read different data, however many they were."""
        states = [each[_OURS] for each in of_ranks]
        strategy = self._strategy
        part = 0 if is_own else strategy.topology.index(DATA)
        saved = states[part % len(states)]
        sources = [each["source"] for each in states]
        for share, seed in zip(self._shares(), saved["seeds"], strict=False):
            share.seed = seed  # the script may have been seeded differently this time
        is_same = saved["parts"] == len(strategy.ranks.data_ranks) and saved["source"]["layout"] == self._latest.layout
        if not is_same:
            leaves_out = saved["is_open"] and len(states) == saved["parts"] and self._latest.can_leave_out(sources)
            source = self._latest.state_for_new_layout(sources, leaves_out)
            source["moments"].setdefault("open", RandomState().state_dict())
            source["layout"] = self._latest.layout
            source["passes"] = int(saved["is_open"])
            saved = {**saved, "source": source}
            is_exact = leaves_out or (len(states) == saved["parts"] and self._latest.keeps_position(sources))
            if saved["is_open"] and not is_exact:
                self._check_inexact(
                    "the data, batch size or number of ranks has changed",
                    "Resume with the set-up that it was saved with",
                )
        self._to_resume = saved
        self._next_epoch = saved["next_epoch"]
        self._left_at = None
        self._epoch_told = self._epoch_of_sampler()

    def _check_inexact(self, change: str, remedy: str) -> None:
        if not self.allow_inexact_resume:
            raise MisconfigurationException(
                f"The loader's position was saved inside a pass, and {change}. Going on would lose some samples and "
                f"repeat others. {remedy}. If about the same place will do, set `allow_inexact_resume = True` on what "
                "setup_dataloaders returns, before loading."
            )
