"""Host data that is too large to compare before every replay, and whether a step may read it all the same."""

from __future__ import annotations

import re
from types import FunctionType
from typing import Any

from .mentions import Mentions
from .obstacle import Authors


class Oversized:
    """Collects such data. A step may hold it, or take its size, as it does that of a data set.

    Attributes:
        owners: By path, the classes of objects whose attributes were all followed, whether or not code names them.
    """

    def __init__(self) -> None:
        self.owners: dict[str, type] = {}
        self._paths: dict[int, list[str]] = {}

    def add(self, path: str, value: Any) -> None:
        """Note data whose contents are not guarded."""
        self._paths[id(value)] = [path]

    def meet_again(self, path: str, value: Any) -> None:
        """Note one more way to a value, if it is such data."""
        if id(value) in self._paths:
            self._paths[id(value)].append(path)

    def read_by(self, mentions: Mentions) -> list[str]:
        """The paths of the data whose contents the code may read."""
        return [path for paths in self._paths.values() for path in paths if self._may_be_read(path, mentions)]

    def _may_be_read(self, path: str, mentions: Mentions) -> bool:
        owner, _, name = path.rpartition(".")
        if not re.fullmatch(r"\w+", name):  # an item of a container, which code takes without naming it
            return True
        return mentions.reads_contents(name) or name in _names_in_framework(self.owners.get(owner, object))


def _names_in_framework(kind: type) -> set[str]:
    """The names in the methods that a class has from torch or Python, whose code `Mentions` is not given."""
    bases = [base for base in kind.__mro__ if Authors.is_framework(Authors.file_of(base))]
    methods = [each for base in bases for each in vars(base).values() if isinstance(each, FunctionType)]
    return {name for method in methods for name in method.__code__.co_names}
