"""The batches of one or several loaders, combined, limited, and with the last one known as such."""

from collections.abc import Callable, Iterator
from typing import Any

from ..errors import MisconfigurationException
from ..utils.digests import batch_checksum
from ..utils.random_state import RandomState
from .sampling import is_stream
from .source import END, Source


class Feed:
    """Gives the batches of a pass.

    Where the length is unknown it fetches one batch ahead. The saved position is then the one from before that
    fetch, so that it counts consumed batches only.

    Args:
        sources: The loaders.
        mode: How several are combined: `"min_size"`, `"max_size"` or `"max_size_cycle"`.
        assemble: Makes a batch from the list of each source's.
        is_resumable: Whether `state_dict` will be needed.

    Attributes:
        samples: How many samples the first loader has put into the latest batch, if it knows.
        longest: The length on the rank that has most, where this rank goes on with padding batches until then.
    """

    samples: int | None = None
    longest: int | None = None

    def __init__(
        self, sources: list[Source], mode: str, assemble: Callable[[list[Any]], Any], is_resumable: bool = False
    ) -> None:
        self.sources = sources
        self._mode = mode
        self._assemble = assemble
        self._is_resumable = is_resumable
        self._only = sources[0] if len(sources) == 1 and assemble([END]) is END else None
        self.limit: int | None = None
        self.is_open = False
        self.delivered = 0
        self.is_exhausted = False
        self._offset = 0
        self._reserved: list[RandomState] = []
        self._ahead: Any = END
        self._before_ahead: list[dict[str, Any]] | None = None
        self._measure()

    def _measure(self) -> None:
        lengths = [source.length for source in self.sources if source.length is not None]
        is_known = len(lengths) == len(self.sources)
        self.full_length: int | None = None
        if is_known and self._mode == "min_size":
            self.full_length = self._offset + min(lengths)
        elif is_known:
            self.full_length = self._offset + max(lengths)
        self._end = min((count for count in (self.full_length, self.limit) if count is not None), default=None)

    @property
    def length(self) -> int | None:
        """The most batches that a pass gives, if that is known."""
        return self._end if self.longest is None else self.longest

    @property
    def has_sure_length(self) -> bool:
        """Whether a pass gives exactly `length` batches. A stream may end before the length that it states."""
        return self.full_length is not None and not any(is_stream(source.loader) for source in self.sources)

    @property
    def generators(self) -> list[Any]:
        """The random generators that the loaders hold."""
        return [generator for source in self.sources for generator in source._generators]

    def set_limit(self, limit: int | None) -> None:
        """End each pass after this many batches."""
        self.limit = limit
        self._measure()

    def set_epoch(self, epoch: int) -> None:
        """Tell the samplers and streams which epoch comes."""
        for source in self.sources:
            source.set_epoch(epoch)

    def reserve(self) -> None:
        """Draw the random numbers now with which the next pass begins. It is opened later, after hooks have run."""
        before = RandomState(self.generators)
        for source in self.sources:
            source.draw_seeds()
        self._reserved = [before, RandomState(self.generators)]

    def open(self) -> None:
        """Begin a pass."""
        if not self._reserved:
            self._open()
            return
        (before, after), self._reserved, now = self._reserved, [], RandomState(self.generators)
        before.restore(self.generators)
        self._open()
        now.restore(self.generators, unless_as_in=after)  # those that hooks have drawn from go on from there

    def _open(self) -> None:
        if self.is_open and not self.delivered and any(source.is_one_shot for source in self.sources):
            return  # starting over would lose the batch that was fetched ahead
        self.is_open = True
        self.delivered = 0
        self._offset = 0
        for source in self.sources:
            source.has_ended = False
            source.open()
        self._measure()
        self._look_ahead()

    def close(self) -> None:
        """End the pass."""
        self.is_open = False
        self._ahead = END
        self._before_ahead = None
        for source in self.sources:
            source.close()

    def batches(self) -> Iterator[Any]:
        """The rest of the pass."""
        while (batch := self.fetch()) is not END:
            yield batch

    def fetch(self) -> Any:
        """The next batch, or `END`. Afterwards `is_exhausted` says whether it was the last."""
        if self.is_exhausted:
            return END
        if self.full_length is None:
            batch = self._ahead
            self.samples = self.sources[0].latest_samples
            self.delivered += 1
            self._look_ahead()
            return batch
        batch = self._only.fetch() if self._only else self._combine()
        self.samples = self.sources[0].latest_samples
        self.delivered += batch is not END
        if self.delivered == self._end:  # a stream may only now find that it has more
            self._measure()
        self.is_exhausted = batch is END or self.delivered == self._end
        return batch

    def _look_ahead(self) -> None:
        self._ahead = END
        self._before_ahead = None
        self.is_exhausted = self._end is not None and self.delivered >= self._end
        if self.full_length is None and not self.is_exhausted:
            self._before_ahead = [source.position() for source in self.sources] if self._is_resumable else None
            self._ahead = self._combine()
            self.is_exhausted = self._ahead is END

    def _combine(self) -> Any:
        batches = []
        for source in self.sources:
            batch = END if source.has_ended and self._mode == "max_size" else source.fetch()
            if batch is END:
                if self._mode == "min_size" or all(other.has_ended for other in self.sources):
                    return END
                if self._mode == "max_size_cycle":
                    source.open()
                    if (batch := source.fetch()) is END:
                        raise MisconfigurationException(
                            f"A {type(source.loader).__name__} has to start over while longer loaders go on, but gives "
                            "no batch. Make it repeatable and not empty, or use CombinedLoader(..., mode='min_size')."
                        )
            batches.append(None if batch is END else batch)
        return self._assemble(batches)

    def state_dict(self, finished: int | None = None) -> dict[str, Any]:
        """The position after `finished` batches: all that were delivered, or all but the one in the works."""
        repeats = self.is_open and finished is not None and finished < self.delivered
        positions = self._before_ahead or [source.position() for source in self.sources]
        is_complete = self.is_exhausted and not repeats
        return {
            "is_open": self.is_open,
            "is_complete": is_complete,
            "repeats": repeats,
            "delivered": self.delivered - repeats,
            "offset": self._offset,
            "reserved": [each.state_dict() for each in self._reserved],
            "next_batch": None if repeats or self._ahead is END else batch_checksum(self._ahead),
            "sources": [
                source.state_dict(source.position() if is_complete else position, repeats)
                for source, position in zip(self.sources, positions, strict=True)
            ],
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Go to a saved position, and tell whether the data has the order that it had. This moves the generators."""
        self.is_open = state["is_open"]
        self.delivered = state["delivered"]
        self._offset = state["offset"]
        self._reserved = [RandomState.from_state_dict(each) for each in state.get("reserved", ())]
        has_more = self.is_open and not state["is_complete"]
        for source, saved in zip(self.sources, state["sources"], strict=True):
            source.load_state_dict(saved, has_more)
        self._measure()
        if not has_more:
            self.is_exhausted = True
            return True
        self._look_ahead()
        is_next_same = state["next_batch"] is None or state["next_batch"] == batch_checksum(self._ahead)
        return is_next_same and all(source.is_in_saved_order for source in self.sources)

    def state_for_new_layout(self, states: list[dict[str, Any]], finished: int) -> tuple[dict[str, Any], bool]:
        """The nearest position to that of ranks with another layout, and whether it uses each sample once."""
        first = states[0]
        has_more = any(state["is_open"] and not state["is_complete"] for state in states)
        by_source = [
            [state["sources"][min(index, len(state["sources"]) - 1)] for state in states]
            for index in range(len(self.sources))
        ]
        leaves_out = has_more and len(self.sources) == 1 and self.sources[0].can_leave_out(by_source[0])
        sources = [
            source.state_for_new_layout(saved, leaves_out)
            for source, saved in zip(self.sources, by_source, strict=True)
        ]
        for source in sources:
            source["passes"] = int(has_more)
            source["moments"].setdefault("open", RandomState().state_dict())
        offset = finished - max(source["consumed"] for source in sources)
        state = {
            **first,
            "is_complete": not has_more,
            "delivered": finished,
            "offset": offset if has_more else 0,
            "next_batch": None,
            "sources": sources,
        }
        pairs = zip(self.sources, by_source, strict=True)
        return state, leaves_out or not has_more or all(source.keeps_position(saved) for source, saved in pairs)
