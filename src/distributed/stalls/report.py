"""What the whereabouts of all ranks mean, in words. Ranks in the same place share a line."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from .whereabouts import Whereabouts

Answers = Sequence[Whereabouts | None]
"""By rank. One that has not answered has `None`."""

_MOST_LINES = 12
_MOST_RUNS = 8


def waits(answers: Answers) -> dict[int, str]:
    """The ranks that wait for others, with what they wait in."""
    fewest: dict[str, int] = {}
    most: dict[str, int] = {}
    for answer in filter(None, answers):
        for group, count in answer.started.items():
            fewest[group] = min(fewest.get(group, count), count)
            most[group] = max(most.get(group, count), count)
    is_one_silent = None in answers

    waiting = {}
    for rank, each in enumerate(answers):
        if each is None or each.has_left or each.error is not None:
            continue
        is_ahead = any(count > fewest[group] for group, count in each.started.items())
        is_behind = any(count < most[group] for group, count in each.started.items())
        if each.collective is not None:
            waiting[rank] = each.collective
        elif each.possible_wait is not None and (is_ahead or is_one_silent):
            waiting[rank] = each.possible_wait
        elif each.has_gpu and (is_ahead or is_one_silent) and not is_behind:
            waiting[rank] = "a collective on the GPU"
    return waiting


def describe(answers: Answers) -> str:
    """Those that hold the others up come first."""
    waiting = waits(answers)
    lines: dict[tuple[int, str, str], list[int]] = defaultdict(list)
    for rank, each in enumerate(answers):
        lines[_line_for(each, waiting.get(rank), has_company=bool(waiting) or _has_given_up(answers))].append(rank)

    texts = []
    for (_, of_one, of_several), ranks in sorted(lines.items(), key=lambda item: (item[0][0], len(item[1]))):
        texts.append(f"  {name_ranks(ranks)} {of_one if len(ranks) == 1 else of_several}")
    if len(texts) > _MOST_LINES:
        texts[_MOST_LINES - 2 : -1] = [f"  Further ranks are in {len(texts) - _MOST_LINES + 1} other places."]
    if len(waiting) == len(answers) and len(lines) > 1:
        texts.append("  No rank is late, so they wait for each other. Look for a call that only some of them make.")
    return "\n".join(texts)


def _has_given_up(answers: Answers) -> bool:
    return any(each.is_consequence for each in filter(None, answers))


def _line_for(answer: Whereabouts | None, collective: str | None, has_company: bool) -> tuple[int, str, str]:
    """Its turn, and its text for one rank and for several."""
    if answer is None:
        cause = "not answer: killed, suspended, or busy in code that holds Python's lock."
        return 0, f"does {cause}", f"do {cause}"
    if answer.error is not None and not answer.is_consequence:
        return 1, f"has failed with {answer.error}", f"have failed with {answer.error}"
    if answer.error is not None:
        return 5, "has given up waiting.", "have given up waiting."
    if answer.has_left:
        return 2, "has left the script.", "have left the script."
    if collective is not None:
        return 4, f"waits in {collective}, from {answer.place}", f"wait in {collective}, from {answer.place}"
    place = f"{'late, ' if has_company else ''}at {answer.place}"
    if answer.inside:
        place += f" (now in {answer.inside})"
    return 3, f"is {place}", f"are {place}"


def name_ranks(ranks: Iterable[int]) -> str:
    """As `"Ranks 0-6, 8"`."""
    ordered = sorted(ranks)
    runs = []
    for _, items in itertools.groupby(enumerate(ordered), key=lambda item: item[1] - item[0]):
        first, *others = (rank for _, rank in items)
        runs.append(f"{first}-{others[-1]}" if others else str(first))
    if len(ordered) == 1:
        return f"Rank {runs[0]}"
    if len(runs) > _MOST_RUNS:
        return f"{len(ordered)} ranks ({', '.join(runs[: _MOST_RUNS - 1])}, ..., {runs[-1]})"
    return f"Ranks {', '.join(runs)}"
