"""The names that a body of code mentions, and the user's lines that do."""

import dis
import re
from collections.abc import Iterator
from types import CodeType

from .obstacle import Place


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_code(constant)


def global_names(code: CodeType) -> set[str]:
    """The global variables that a function reads or sets."""
    instructions = (each for inner in with_inner_code(code) for each in dis.get_instructions(inner))
    return {each.argval for each in instructions if each.opname.endswith("_GLOBAL")}


class Mentions:
    """Collects names.

    Attributes:
        in_code: Those of attributes and globals.
        quoted: The strings in the code, which may be names too.
        strings: Any others that may be used as names.
    """

    def __init__(self) -> None:
        self.in_code: set[str] = set()
        self.quoted: set[str] = set()
        self.strings: set[str] = set()
        self._user_code: list[CodeType] = []

    def add(self, code: CodeType, is_users: bool) -> None:
        """Take in a function."""
        for inner in with_inner_code(code):
            self.in_code.update(inner.co_names)
            constants = [each for held in inner.co_consts for each in (held if isinstance(held, tuple) else [held])]
            self.quoted.update(each for each in constants if isinstance(each, str) and each.isidentifier())
            if is_users:
                self._user_code.append(inner)

    def __contains__(self, name: str) -> bool:
        return name in self.in_code or name in self.quoted or name in self.strings

    def may_build(self, name: str) -> bool:
        """Whether the code may put a name together, as in `getattr(self, f"{stage}_loss")`."""
        if "vars" in self.in_code or "__dict__" in self.in_code:
            return True
        parts = tuple(part for part in self.quoted if len(part) > 1) if "getattr" in self.in_code else ()
        return name.startswith(parts) or name.endswith(parts)

    def place(self, path: str) -> Place | None:
        """A line that sets, or else one that names, the last possible part of a path such as `self.net.dropout.p`."""
        for name in reversed(re.findall(r"[^\W\d]\w*", path.removeprefix("self"))):
            places = sorted(self._places(name), key=lambda found: not found[0])
            if places:
                return places[0][1]
        return None

    def _places(self, name: str) -> Iterator[tuple[bool, Place]]:
        for code in self._user_code:
            starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
            for instruction in dis.get_instructions(code):
                line = starts.get(instruction.offset) or line
                is_name = instruction.opname.startswith(("LOAD_", "STORE_")) and "FAST" not in instruction.opname
                if is_name and isinstance(instruction.argval, str) and instruction.argval == name:
                    yield instruction.opname.startswith("STORE_"), Place(code.co_filename, line)
