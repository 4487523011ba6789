"""Reading a function's source and bytecode."""

import ast
import dis
import inspect
from collections.abc import Iterator
from types import CodeType


def syntax_of(code: CodeType) -> ast.AST | None:
    """A function's syntax tree with its true line numbers, or `None` if its source cannot be had."""
    try:
        lines, first = inspect.getsourcelines(code)
        header = ["if True:\n"] if lines[0][0].isspace() else []
        return ast.increment_lineno(ast.parse("".join(header + lines)), first - 1 - len(header))
    except (OSError, SyntaxError):
        return None


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_code(constant)


def operands(code: CodeType, operation: str) -> list[str]:
    """The names that a function's instructions work on, for those with `operation` in their own name."""
    instructions = (each for inner in with_inner_code(code) for each in dis.get_instructions(inner))
    found = [each.argval for each in instructions if operation in each.opname]
    return sorted({name for each in found for name in (each if isinstance(each, tuple) else [each])})
