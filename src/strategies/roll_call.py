"""For methods of the user's objects that a strategy has made collective, and that one rank may call alone."""

from .strategy import Strategy

PATIENCE_SECONDS = 20.0


def do_all_call(strategy: Strategy, place: str, count: int | None = None) -> bool:
    """Whether all ranks, or `count`, come to `place`. Rank zero is the one that writes, so it may be much later."""
    return strategy.all_arrive(place, PATIENCE_SECONDS * (1 if strategy.is_global_zero else 30), count)
