"""Finding out from its source whether a function uses an argument, such as `batch_idx`, or only hands it on."""

from __future__ import annotations

import ast
import inspect
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from ...integrations.compiler import without_compile_wrapper
from .obstacle import Authors, Place
from .source import operands, syntax_of

Argument = int | str
"""The position or the keyword under which an argument is passed."""


class ArgumentSearch:
    """Follows an argument through calls. Whatever cannot be followed counts as a use."""

    def __init__(self, authors: Authors) -> None:
        self._authors = authors
        self._followed: set[tuple[CodeType, Argument, int]] = set()

    def first_use(
        self, callee: Any, argument: Argument, caller: Place | None = None, owner: Any = None
    ) -> Place | None:
        """The line that uses the argument, if there is one. `owner` is what `self` stands for."""
        function, argument, owner = self._unwrapped(callee, argument, owner)
        if not isinstance(function, FunctionType):
            return caller or Place(repr(callee), 0)
        code = function.__code__
        if (code, argument, id(owner)) in self._followed:
            return None
        self._followed.add((code, argument, id(owner)))
        name, inner = _parameter(code, argument)
        if name is None or name not in (*code.co_cellvars, *operands(code, "LOAD_FAST")):
            return None
        use = self._search(function, name, inner, owner)
        if use is None or caller is None or self._authors.is_user(use.file):
            return use
        return caller

    def _unwrapped(self, callee: Any, argument: Argument, owner: Any) -> tuple[Any, Argument, Any]:
        if isinstance(callee, nn.Module):
            return self._unwrapped(without_compile_wrapper(callee).forward, argument, owner)
        if isinstance(callee, partial):
            return self._unwrapped(callee.func, _shifted(argument, len(callee.args)), owner)
        if isinstance(callee, MethodType):
            return self._unwrapped(callee.__func__, _shifted(argument, 1), callee.__self__)
        is_decorated = isinstance(callee, FunctionType) and hasattr(callee, "__wrapped__")
        if is_decorated and self._authors.is_framework(callee.__code__.co_filename):
            return self._unwrapped(callee.__wrapped__, argument, owner)
        return callee, argument, owner

    def _search(self, function: FunctionType, name: str, inner: Argument | None, owner: Any) -> Place | None:
        code = function.__code__
        loads, parents = _loads_of(name, code)
        if not loads:  # there is no source
            return Place(code.co_filename, code.co_firstlineno)
        for load in loads:
            place = Place(code.co_filename, load.lineno)
            parent = parents[load]
            index = getattr(parent, "slice", None)
            if inner is not None and isinstance(index, ast.Constant) and index.value != inner:
                continue  # another item of `*args` or `**kwargs`
            call = parent if isinstance(parent, ast.Call) else parents.get(parent)
            argument = _argument_in(call, load, inner) if isinstance(call, ast.Call) else None
            if argument is None or not isinstance(call, ast.Call):
                return place
            if use := self.first_use(_resolved(call.func, function, owner), argument, place, owner):
                return use
        return None


def _shifted(argument: Argument, by: int) -> Argument:
    if isinstance(argument, int):
        return argument + by
    return argument


def _parameter(code: CodeType, argument: Argument) -> tuple[str | None, Argument | None]:
    """The variable that takes the argument and, if that is `*args` or `**kwargs`, the argument's place in it."""
    arguments = inspect.getargs(code)
    if isinstance(argument, str):
        if argument in arguments.args:
            return (argument, None)
        return (arguments.varkw, argument)
    if argument < code.co_argcount:
        return (arguments.args[argument], None)
    return (arguments.varargs, argument - code.co_argcount)


def _loads_of(name: str, code: CodeType) -> tuple[list[ast.Name], dict[ast.AST, ast.AST]]:
    """Where the source of `code` names a variable, in order, and the parent of each node."""
    tree = syntax_of(code)
    if tree is None:
        return [], {}
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    names = [node for node in parents if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Del)]
    return sorted((node for node in names if node.id == name), key=lambda node: node.lineno), parents


def _argument_in(call: ast.Call, load: ast.Name, inner: Argument | None) -> Argument | None:
    """Where a call passes the argument on unchanged, if it does."""
    for position, given in enumerate(call.args):
        if isinstance(given, ast.Starred):
            if given.value is load and isinstance(inner, int):
                return position + inner
            break  # later positions are unknown
        if given is load and inner is None:
            return position
    for keyword in call.keywords:
        if keyword.value is load and inner is None:
            return keyword.arg
        if keyword.value is load and keyword.arg is None and isinstance(inner, str):
            return inner
    return None


def _resolved(node: ast.expr, function: FunctionType, owner: Any) -> Any:
    """The value of a dotted name inside `function`, or `None` if it is only known when that runs."""
    code = function.__code__
    outer = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    try:
        match node:
            case ast.Attribute(value, attribute):
                return getattr(_resolved(value, function, owner), attribute, None)
            case ast.Call(ast.Name("super"), []):
                return super(outer["__class__"].cell_contents, owner)
            case ast.Name("self"):
                return owner
            case ast.Name(name) if name in outer:
                return outer[name].cell_contents
            case ast.Name(name) if name not in code.co_varnames + code.co_cellvars:
                return function.__globals__.get(name)
    except (KeyError, TypeError, ValueError):
        pass
    return None
