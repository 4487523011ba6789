"""Ending a training epoch on all ranks at the same batch, however long their data is."""

from typing import Any, NamedTuple

from torch import nn

from ...data.source import END
from ...errors import MisconfigurationException
from ..run.run import Run


class Turn(NamedTuple):
    """What a rank trains on next.

    Attributes:
        batch: Its own batch, another rank's as padding, or `END` once no rank has any.
        is_last: Whether no rank has a batch after this one.
        is_padding: Whether the batch is another rank's.
        share: The share of the ranks that have a batch of their own.
    """

    batch: Any
    is_last: bool
    is_padding: bool = False
    share: float = 1.0


class EpochEnd:
    """Lets an epoch last until the longest data has ended. A rank that has run out goes on with weight zero.

    Attributes:
        agrees_from: The number of the first batch that may be the last on some ranks only, if there is one.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.agrees_from: int | None = None

    def measure(self) -> None:
        """Compare the ranks' lengths for the coming pass."""
        split = self._run.data["train"]
        feed = self._run.train_feed
        strategy = self._run.strategy
        self.agrees_from = None
        if strategy.ranks.is_distributed:
            feed.longest = None
            feed.set_limit(split.batch_limit(feed))
            lengths, are_sure = zip(*strategy.ranks.all_gather_object((feed.length, feed.has_sure_length)), strict=True)
            if None not in lengths:
                feed.longest = max(lengths)
            if not all(are_sure):
                self.agrees_from = 0
            elif len(set(lengths)) > 1:
                self.agrees_from = min(lengths)
        split.count_batches()

    def agree(self, batch: Any, is_last: bool) -> Turn:
        """This rank's turn, given what it has fetched. Every rank has to call this."""
        strategy = self._run.strategy
        ended, ending = strategy.ranks.sum_on_host(batch is END, is_last)
        is_last = ending == strategy.world_size
        if ended in (0, strategy.world_size):
            return Turn(batch, is_last)
        lender = strategy.ranks.all_gather_object(batch is END).index(False)
        lent = strategy.broadcast(batch if strategy.global_rank == lender else None, src=lender)
        share = 1 - ended / strategy.world_size
        if batch is END:
            return Turn(lent, is_last, True, share)
        return Turn(batch, is_last, False, share)

    def obstacle(self) -> MisconfigurationException | None:
        """The error to raise if a padding batch would change the other ranks' results."""
        if not any(isinstance(each, nn.SyncBatchNorm) and each.training for each in self._run.module.modules()):
            return None
        return MisconfigurationException(
            "The training data has ended on some ranks only, but SyncBatchNorm needs a batch from each. Give all ranks "
            "equally many batches, or set limit_train_batches to the number that the shortest has, which is "
            f"{self._run.progress.batches} in this epoch."
        )
