"""What the ranks have to decide together: stopping, preemption, timed events and per-step reductions."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..trainer import Trainer

_UNANIMITY_SECONDS = 1.0


class Slot(IntEnum):
    """What each count in the strategy's bulletin means."""

    ABSENT = 0
    STOP = 1
    SIGNAL = 2
    CLOCK = 3
    STEP_METRICS = 4


class Agreement:
    """Turns what one rank wants into what all ranks do.

    Wishes travel in the bulletin during a step, so the steps themselves wait for no extra collective.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._strategy = trainer, trainer.strategy
        self.is_shared = self._strategy.is_distributed
        self._has_agreed_to_stop = False
        self._has_asked_to_stop = False
        self._signal: int | None = None
        self._is_clock_due = self._was_clock_heard = False
        self._syncs_metrics: dict[str, bool] = {}

    @property
    def should_stop(self) -> bool:
        """Whether all ranks know that `trainer.should_stop` was set."""
        return self._trainer.should_stop and (self._has_agreed_to_stop or not self.is_shared)

    @property
    def signal(self) -> int | None:
        """The stop signal that all ranks know of."""
        return self._signal if self.is_shared else self._trainer._signals.received

    def announce(self) -> None:
        """Put this rank's wishes in the bulletin that is about to leave."""
        trainer, add = self._trainer, self._strategy.step_flags.add
        add(Slot.STOP, bool(trainer.should_stop))
        add(Slot.SIGNAL, trainer._signals.received is not None)
        add(Slot.CLOCK, self._is_clock_due)
        add(Slot.STEP_METRICS, trainer._metrics.has_unsynced_steps)
        self._is_clock_due = False

    def hear(self, counts: list[int]) -> None:
        """Take in the summed bulletin."""
        self._was_clock_heard = bool(counts[Slot.CLOCK])
        if counts[Slot.STEP_METRICS]:
            self._syncs_metrics.clear()
        if counts[Slot.STOP] or counts[Slot.SIGNAL]:
            self.confer()

    def send(self) -> None:
        """Before a step that has no gradients for the bulletin to travel with."""
        self.announce()
        self._strategy.step_flags.start_all_reduce()

    def receive(self) -> None:
        """After such a step."""
        self.hear(self._strategy.step_flags.collect())

    def confer(self) -> None:
        """Agree on stopping now, at the price of a blocking collective."""
        if self.is_shared:
            wishes = self._strategy.all_gather_object(
                (bool(self._trainer.should_stop), self._trainer._signals.received)
            )
            self._trainer.should_stop = self._has_agreed_to_stop = any(stops for stops, _ in wishes)
            self._signal = next((number for _, number in wishes if number is not None), None)
            self._has_asked_to_stop = False

    def after_batch(self, batch_number: int) -> None:
        """If every rank has just set `should_stop`, stop now as one process would. Else it takes a step more."""
        if self._trainer.should_stop and not self._has_agreed_to_stop and not self._has_asked_to_stop:
            self._has_asked_to_stop = True
            self._has_agreed_to_stop = self._strategy.all_arrive(f"stop/{batch_number}", _UNANIMITY_SECONDS)

    def is_time(self, by_own_clock: bool) -> bool:
        """Whether a timed event is due. Rank zero's clock decides, and all ranks hear of it a step later."""
        if not self.is_shared:
            return by_own_clock
        if self._was_clock_heard and self._strategy.broadcast(by_own_clock):
            return True
        self._is_clock_due |= by_own_clock and self._strategy.is_global_zero
        return False

    def reduce_step_metrics(self, place: str) -> None:
        """Reduce what was logged with `sync_dist`, for as long as some rank logs such values before `place`."""
        if self._syncs_metrics.get(place, True):
            self._syncs_metrics[place] = self._trainer._metrics.reduce_steps()
