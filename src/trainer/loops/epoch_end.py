"""Ending a training epoch on all ranks at the same batch, however long their data is."""

from typing import Any

from ...data.source import END
from ...utils.messages import rank_zero_warn
from ..run.run import Run


class EpochEnd:
    """Cuts each rank's epoch to the shortest: ahead of time if all know their length, and else batch by batch."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.needs_agreement = False
        self._has_warned = False

    def measure(self) -> None:
        """Compare the ranks' lengths for the coming pass."""
        split, feed, strategy = self._run.data["train"], self._run.train_feed, self._run.strategy
        self.needs_agreement = False
        if strategy.is_distributed:
            feed.set_limit(split.batch_limit(feed))
            lengths, are_sure = zip(*strategy.all_gather_object((feed.length, feed.has_sure_length)), strict=True)
            self.needs_agreement = not all(are_sure)
            if None not in lengths and len(set(lengths)) > 1:
                self._warn(f"The ranks have {list(lengths)} training batches")
                feed.set_limit(min(lengths))
        split.count_batches()

    def agree(self, batch: Any, is_last: bool) -> tuple[Any, bool]:
        """The batch, or `END` if some rank has none, and whether it is some rank's last."""
        strategy = self._run.strategy
        ended, ending = strategy.sum_on_host(batch is END, is_last)
        if 0 < (ended or ending) < strategy.world_size:
            self._warn("The training data ends sooner on some ranks than on others")
        return END if ended else batch, bool(ending)

    def _warn(self, finding: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            rank_zero_warn(
                f"{finding}, so each epoch ends with the shortest, and the others' further batches are left out."
            )
