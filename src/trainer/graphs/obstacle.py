"""Why a step cannot be captured, and where in the user's code the cause is."""

from __future__ import annotations

import inspect
import linecache
import os
import sys
import sysconfig
import traceback
from typing import Any, NamedTuple

import torch

from ... import errors

_FRAMEWORK = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, errors.__file__))
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_GENERATED = ("<frozen", "<eval_with_key", "torchinductor")
_INSTALLED = ("site-packages", "dist-packages")
_LOOP = "fulmen.trainer.loops.fit"
_PLUMBING = ("fulmen.", "torch._", "torch.utils.", "warnings", "_py_warnings", "contextlib")


class Place(NamedTuple):
    """A line of source."""

    file: str
    line: int

    @classmethod
    def of(cls, function: Any) -> Place | None:
        """Where a function is defined."""
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None:
            return None
        return cls(code.co_filename, code.co_firstlineno)

    def __str__(self) -> str:
        return f'  File "{self.file}", line {self.line}\n    {linecache.getline(self.file, self.line).strip()}'


class Obstacle(Exception):
    """Something that a replay would get wrong, or that cannot be captured at all."""

    def __init__(self, cause: str, advice: str, place: Place | None = None) -> None:
        super().__init__(cause, advice, place)
        self.cause = cause
        self.advice = advice
        self.place = place


class Authors:
    """Tells the user's own code from libraries, and those from torch, Fulmen and Python itself.

    The packages that define `module`'s classes count as the user's, even if they are installed.
    """

    def __init__(self, module: object) -> None:
        packages = [sys.modules.get(base.__module__.partition(".")[0]) for base in type(module).__mro__]
        files = [file for package in packages if (file := getattr(package, "__file__", None))]
        self._own_prefixes = tuple(file.removesuffix("__init__.py") for file in files)

    @staticmethod
    def file_of(owner: Any) -> str:
        """The file of a class or a Python module."""
        module = owner if inspect.ismodule(owner) else sys.modules.get(owner.__module__)
        is_built_in = getattr(module, "__name__", None) in sys.builtin_module_names
        return getattr(module, "__file__", None) or (_STANDARD if is_built_in else "<interactive>")

    @staticmethod
    def is_framework(file: str) -> bool:
        """Whether the file belongs to torch, Fulmen or Python."""
        is_standard = file.startswith(_STANDARD) and not any(part in file for part in _INSTALLED)
        return is_standard or file.startswith(_FRAMEWORK) or any(part in file for part in _GENERATED)

    def is_user(self, file: str) -> bool:
        """Whether the user wrote the file."""
        is_installed = any(part in file for part in _INSTALLED)
        return not self.is_framework(file) and (not is_installed or file.startswith(self._own_prefixes))

    def here(self) -> Place | None:
        """The innermost line of the user's that is running inside the training step."""
        for frame, line in traceback.walk_stack(sys._getframe()):
            if self.is_user(frame.f_code.co_filename):
                return Place(frame.f_code.co_filename, line)
            if frame.f_globals.get("__name__") == _LOOP:
                break
        return None

    def library_here(self) -> str | None:
        """The innermost function of a library that the user's running line has called, if it has called one."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            module = str(frame.f_globals.get("__name__"))
            if self.is_user(frame.f_code.co_filename) or module == _LOOP:
                break
            if not module.startswith(_PLUMBING):
                return f"{module}.{frame.f_code.co_name}"
        return None

    def origin(self, error: BaseException) -> Place | None:
        """The innermost line of the user's that an exception came through."""
        places = [Place(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        return next((place for place in reversed(places) if self.is_user(place.file)), None)
