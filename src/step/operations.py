"""Marks of the operations that a step runs, so that a change shows even if the autograd graph stays the same."""

import sys
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ..integrations.observing import Observer


class Operations(Observer):
    """Is entered for each micro-batch of one batch.

    Attributes:
        marks: Each place in the code that has called torch, with the places that its tensors have come from. A place
            whose Python numbers differ between micro-batches has a further mark: they may be statistics of those.
    """

    def __init__(self) -> None:
        super().__init__()
        self.marks: set[Hashable] = set()
        self._made_at: dict[int, Hashable] = {}
        self._numbers: dict[Hashable, list[float]] = {}
        self._first_numbers: dict[Hashable, list[float]] = {}

    def observe(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        outputs = [each for each in _flat([result]) if isinstance(each, Tensor)]
        if not outputs and name != "__setitem__":
            return
        caller = sys._getframe(2)
        place = (caller.f_code.co_filename, caller.f_lineno, name)
        sources = []
        for each in _flat([*args, *kwargs.values()]):
            if isinstance(each, Tensor):
                sources.append(self._made_at.get(id(each)))
            elif isinstance(each, int | float):
                self._numbers.setdefault(place, []).append(each)
        self.marks.add((place, *sources))
        for each in outputs:
            self._made_at[id(each)] = place

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        for place, numbers in self._numbers.items():
            if self._first_numbers.setdefault(place, numbers) != numbers:
                self.marks.add(("differs", place))
        self._made_at = {}
        self._numbers = {}


def _flat(values: list[Any]) -> list[Any]:
    """One level is enough for torch's functions, and much faster than a walk of any depth."""
    return [each for value in values for each in (value if isinstance(value, list | tuple) else (value,))]
