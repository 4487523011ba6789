"""Changing entries of a dict, such as an object's attributes, for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replacing(entries: dict[str, Any], /, **values: Any) -> Iterator[None]:
    """Set `values` inside the block. Afterwards each key is as it was, or gone if it was absent."""
    before = {name: entries[name] for name in values if name in entries}
    entries.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            entries.pop(name, None)
        entries.update(before)


@contextmanager
def replacing_on_class(owner: type, name: str, value: Any) -> Iterator[None]:
    """The same for an attribute of a class, whose dict cannot be written to."""
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
