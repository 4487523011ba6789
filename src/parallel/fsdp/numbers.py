"""Reading a number that was computed from shards, such as the norm of a gradient.

torch's `item`, `float` and `bool` give what this rank's shard has added to it, without a word.
"""

import sys
from collections import Counter
from contextlib import ExitStack
from types import FrameType
from typing import Any

from ...distributed.ranks import Ranks
from ...errors import MisconfigurationException
from ...integrations.dtensor import local_part, reading_numbers_with
from ...utils.shards import as_part_of, gather_whole


class ReducedNumbers:
    """Makes those give the number of the full tensor, until the stack is closed."""

    def __init__(self, ranks: Ranks, stack: ExitStack) -> None:
        self._ranks = ranks
        self._shared_calls: set[Any] = set()
        self._reads: Counter[str] = Counter()
        stack.enter_context(reading_numbers_with(self._read))

    def _read(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        (tensor,) = args
        if all(placement.is_replicate() for placement in tensor.placements):
            return local_part(tensor).item()
        self._check_all_read(tensor.device_mesh, _callers(sys._getframe(1)))
        part = local_part(tensor).to(tensor.device_mesh.device_type)  # an offloaded one is on the host
        return gather_whole(as_part_of(tensor, part)).item()

    def _check_all_read(self, mesh: Any, callers: tuple[tuple[str, int], ...]) -> None:
        """A rank that reduced alone would hang. Each way to get here is checked the first time it is taken."""
        if (mesh, callers) in self._shared_calls:
            return
        function, line = callers[0]
        ranks = mesh.mesh.flatten().tolist()
        place = f"number/{function}/{line}/{hash(tuple(ranks))}"
        self._reads[place] += 1
        if not self._ranks.all_call(f"{place}/{self._reads[place]}", len(ranks)):
            raise MisconfigurationException(
                f"Line {line}, in {function}, reads a number that was computed from a sharded weight or gradient, but "
                "not all ranks that hold a shard do. Read it on all ranks, and then use it on one."
            )
        self._shared_calls.add((mesh, callers))


def _callers(frame: FrameType | None) -> tuple[tuple[str, int], ...]:
    """Function and line of each call that is under way, from the innermost outside of torch up to Fulmen's."""
    callers = []
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "torch":
            callers.append((frame.f_code.co_name, frame.f_lineno))
        if package == "fulmen":
            break
        frame = frame.f_back
    return tuple(callers) or (("the backward pass", 0),)
