"""The kinds of step that a run takes, such as one for each shape of batch, and how far each is trusted."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...utils.messages import rank_zero_warn
from .host_calls import Returns
from .trace import Trace

if TYPE_CHECKING:
    from .captured import CapturedStep

MOST_CASES = 8
FIRST_CHECK = 1000
"""The replays before a step is watched again. The gap then doubles a few times."""

_DOUBLINGS = 3
_TOO_MANY_SIGHTINGS = 32
_MOST_SIGHTINGS = 256


@dataclass
class Case:
    """Steps that one graph can stand for.

    They are traced until two in a row agree. One more runs untraced, as a capture will, since a few operations take
    another path under a trace.
    """

    trace: Trace | None = None
    returns: Returns | None = None
    written: set[int] = field(default_factory=set)
    """The positions of the batch's tensors that the step changes in place."""
    mismatches: int = 0
    is_steady: bool = False
    is_trusted: bool = False
    graph: CapturedStep | None = None
    replays: int = 0
    """Since the latest check."""
    checks: int = 0

    @property
    def is_check_due(self) -> bool:
        """Whether the next step is to be a real one, and watched."""
        return self.replays >= FIRST_CHECK << min(self.checks, _DOUBLINGS)

    def pass_check(self) -> None:
        """Note that a watched step was still the captured one."""
        self.checks = self.checks + 1
        self.replays = 0


class Cases:
    """A bounded table. A kind of step gets its place when it comes a second time, and keeps it."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Case] = {}
        self._sighted: set[Hashable] = set()
        self._has_warned = False

    def find(self, key: Hashable, explain: Callable[[], str]) -> Case | None:
        """The case for a step, or `None` if it is to run eagerly and unwatched. `explain` says why there are many."""
        case = self._known.get(key)
        if case is not None:
            return case
        if key in self._sighted and len(self._known) < MOST_CASES:
            return self._known.setdefault(key, Case())
        # Kinds can also be so many that none comes twice, and the table stays empty.
        if (key in self._sighted or len(self._sighted) >= _TOO_MANY_SIGHTINGS) and not self._has_warned:
            self._has_warned = True
            rank_zero_warn(
                f"cuda_graph keeps graphs for {MOST_CASES} kinds of step. This run has more, and further ones run "
                f"eagerly. {explain()}"
            )
        if len(self._sighted) == _MOST_SIGHTINGS:
            self._sighted.clear()
        self._sighted.add(key)
        return None

    def forget(self, also_sightings: bool) -> None:
        """Free the graphs, and trust nothing."""
        self._known.clear()
        if also_sightings:
            self._sighted.clear()


def explain_kinds(shapes: list[tuple[int, ...]], accumulation: int, ranks: int) -> str:
    """What makes a run's kinds of step many, and the cure. `shapes` are those that tell its batches apart."""
    examples = ", ".join(str(list(shape)) for shape in shapes[:3])
    if len(shapes) > 1:
        cause = f"Its batches have had {len(shapes)} shapes, such as {examples}."
    else:
        cause = ""
    cure = "Pad them to fewer lengths, as pad_to_multiple_of does, and pass drop_last=True."
    if accumulation > 1:
        cause += " Under accumulate_grad_batches, each shape is a kind for each place in a window: first, middle, last."
    if ranks > 1:
        cause += f" Each combination of the {ranks} ranks' shapes is a kind of its own."
        cure = "Pad all ranks' batches to one length, as padding='max_length' does, and pass drop_last=True."
    elif len(shapes) <= 1:
        cure = "Keep the parts of a batch that are no tensors, and a loss_weight that is none, the same in all steps."
    return f"{cause} {cure}".strip()
