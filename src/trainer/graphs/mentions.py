"""The names that a body of code mentions, and the user's lines that do."""

import ast
import dis
import re
from collections.abc import Iterator
from types import CodeType

from .obstacle import Place
from .source import syntax_of, with_inner_code

_BY_STRING = {"getattr", "hasattr", "setattr", "delattr"}
_AS_A_DICT = {"vars", "__dict__", "attrgetter"}
_MEASURES = {"shape", "size", "ndim", "numel", "dtype"}


class Mentions:
    """Collects the names of attributes and globals.

    Attributes:
        in_code: Those that the code spells out.
        implied: Those that are read without being spelt out.
        strings: The strings in the code and its data.
        is_open: Whether the user's code takes attributes by names that cannot be foreseen.
    """

    def __init__(self) -> None:
        self.in_code: set[str] = set()
        self.implied: set[str] = set()
        self.strings: set[str] = set()
        self.is_open = False
        self._patterns: set[str] = set()
        self._functions: list[CodeType] = []
        self._user_code: list[CodeType] = []

    def add(self, code: CodeType, is_users: bool) -> None:
        """Take in a function."""
        codes = list(with_inner_code(code))
        names = {name for inner in codes for name in inner.co_names}
        constants = [constant for inner in codes for constant in inner.co_consts]
        items = [item for each in constants for item in (each if isinstance(each, tuple) else [each])]
        strings = {item for item in items if isinstance(item, str) and item.isidentifier()}
        self._functions.append(code)
        self.in_code |= names
        self.strings |= strings
        if is_users:
            self._user_code += codes
        if is_users and names & (_BY_STRING | _AS_A_DICT):
            self._add_lookups(syntax_of(code))
        elif names & _BY_STRING:
            self.implied |= strings

    def _add_lookups(self, tree: ast.AST | None) -> None:
        self.is_open |= tree is None
        if tree:
            for node in ast.walk(tree):
                match node:
                    case ast.Call(ast.Name(function), [_, ast.Constant(str(spelt)), *_]) if function in _BY_STRING:
                        self.in_code.add(spelt)
                        self.implied.add(spelt)
                    case ast.Call(ast.Name(function), [_, name, *_]) if function in _BY_STRING and _pattern(name):
                        self._patterns.add(_pattern(name))
                    case ast.Call(ast.Name(function), _) if function in _BY_STRING:
                        self.is_open = True
                    case ast.Call(ast.Name("vars"), [ast.Name()]) | ast.Attribute(ast.Name(), "__dict__"):
                        self.is_open = True
                    case ast.Name("attrgetter") | ast.Attribute(_, "attrgetter"):
                        self.is_open = True

    def __contains__(self, name: str) -> bool:
        if name in self.in_code or name in self.implied or (self.is_open and name in self.strings):
            return True
        return any(re.fullmatch(pattern, name) for pattern in self._patterns)

    def reads_contents(self, name: str) -> bool:
        """Whether the code may do more with an attribute or a variable than take its size."""
        if self.is_open or name in self.implied or any(re.fullmatch(pattern, name) for pattern in self._patterns):
            return True
        naming = (
            code
            for code in self._functions
            if any(name in inner.co_names + inner.co_freevars for inner in with_inner_code(code))
        )
        return not all(_only_measures(syntax_of(code), name) for code in naming)

    def place(self, path: str) -> Place | None:
        """A line that sets, or else one that names, the last possible part of a path such as `self.net.dropout.p`."""
        for name in reversed(re.findall(r"[^\W\d]\w*", path.removeprefix("self"))):
            places = sorted(self._places(name), key=lambda found: not found[0])
            if places:
                return places[0][1]
        return None

    def _places(self, name: str) -> Iterator[tuple[bool, Place]]:
        for code in self._user_code:
            starts = dict(dis.findlinestarts(code))
            line = code.co_firstlineno
            for instruction in dis.get_instructions(code):
                line = starts.get(instruction.offset) or line
                is_name = instruction.opname.startswith(("LOAD_", "STORE_")) and "FAST" not in instruction.opname
                if is_name and isinstance(instruction.argval, str) and instruction.argval == name:
                    yield instruction.opname.startswith("STORE_"), Place(code.co_filename, line)


def _only_measures(tree: ast.AST | None, name: str) -> bool:
    uses: set[ast.AST] = set()
    measured: set[ast.AST] = set()
    if tree:
        for node in ast.walk(tree):
            match node:
                case ast.Name(spelt) | ast.Attribute(_, spelt) if spelt == name:
                    uses.add(node)
                case ast.Call(ast.Name("len"), [inner]):
                    measured.add(inner)
                case ast.Attribute(inner, spelt) if spelt in _MEASURES:
                    measured.add(inner)
    return bool(uses) and uses <= measured


def _pattern(node: ast.expr) -> str:
    """What an f-string such as `f"{stage}_loss"` matches, or nothing if no part of the name is known."""
    parts = node.values if isinstance(node, ast.JoinedStr) else []
    known = [re.escape(str(part.value)) if isinstance(part, ast.Constant) else None for part in parts]
    if any(known):
        return "".join(part or ".*" for part in known)
    return ""
