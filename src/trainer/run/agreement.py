"""What the ranks have to decide together: stopping, preemption, timed events and per-step reductions."""

from enum import IntEnum

from ..metrics import Metrics
from ..state.settings import Settings
from .signals import Signals

_UNANIMITY_SECONDS = 1.0


class Flag(IntEnum):
    """What each of the step flags counts."""

    WITHOUT_LOSS = 0
    STOP = 1
    SIGNAL = 2
    CLOCK = 3
    STEP_METRICS = 4
    SURPLUS = 5


class Agreement:
    """Turns what one rank wants into what all ranks do.

    Wishes travel as step flags beside the gradients. Only when one is set do the ranks make a blocking collective.
    """

    def __init__(self, settings: Settings, metrics: Metrics, signals: Signals) -> None:
        self._settings = settings
        self._strategy = settings.strategy
        self._metrics = metrics
        self._signals = signals
        self.is_shared = self._strategy.ranks.is_distributed
        self._has_agreed_to_stop = False
        self._has_asked_to_stop = False
        self._signal: int | None = None
        self._is_clock_due = self._was_clock_heard = False
        self._syncs_metrics: dict[str, bool] = {}

    @property
    def should_stop(self) -> bool:
        """Whether all ranks know that `trainer.should_stop` was set."""
        return self._settings.should_stop and (self._has_agreed_to_stop or not self.is_shared)

    @property
    def signal(self) -> int | None:
        """The stop signal that all ranks know of."""
        if self.is_shared:
            return self._signal
        return self._signals.received

    def set_flags(self, without_loss: int = 0, has_surplus: bool = False) -> None:
        """Set this rank's step flags, just before they leave. The arguments are about its accumulation `Window`."""
        add = self._strategy.ranks.step_flags.add
        add(Flag.WITHOUT_LOSS, without_loss)
        add(Flag.SURPLUS, has_surplus)
        add(Flag.STOP, bool(self._settings.should_stop))
        add(Flag.SIGNAL, self._signals.received is not None)
        add(Flag.CLOCK, self._is_clock_due)
        add(Flag.STEP_METRICS, self._metrics.has_unsynced_steps)
        self._is_clock_due = False

    def send_flags(self) -> None:
        """For a step that has no backward pass to take the flags along."""
        self.set_flags()
        self._strategy.ranks.step_flags.start_all_reduce()

    def read_flags(self) -> tuple[float, bool]:
        """Act on the summed flags. Returns the ranks' mean of `without_loss`, and whether any has a surplus."""
        counts = self._strategy.ranks.step_flags.collect()
        self._was_clock_heard = bool(counts[Flag.CLOCK])
        if counts[Flag.STEP_METRICS]:
            self._syncs_metrics.clear()
        if counts[Flag.STOP] or counts[Flag.SIGNAL]:
            self.agree_on_stopping()
        return counts[Flag.WITHOUT_LOSS] / self._strategy.world_size, bool(counts[Flag.SURPLUS])

    def agree_on_stopping(self) -> None:
        """Do so now, at the price of a blocking collective."""
        if self.is_shared:
            wishes = self._strategy.ranks.all_gather_object((bool(self._settings.should_stop), self._signals.received))
            self._has_agreed_to_stop = any(stops for stops, _ in wishes)
            if self._has_agreed_to_stop and not self._settings.should_stop:
                self._settings.should_stop = True
            self._signal = next((number for _, number in wishes if number is not None), None)
            self._has_asked_to_stop = False

    def after_batch(self, batch_number: int) -> None:
        """If every rank has just set `should_stop`, stop now as one process would. Else it takes a step more."""
        if self._settings.should_stop and not self._has_agreed_to_stop and not self._has_asked_to_stop:
            self._has_asked_to_stop = True
            self._has_agreed_to_stop = self._strategy.ranks.all_arrive(f"stop/{batch_number}", _UNANIMITY_SECONDS)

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
            self._syncs_metrics[place] = self._metrics.reduce_steps()
