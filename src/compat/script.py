"""`fulmen run`."""

import os
import runpy
import sys

from .finder import install

_USAGE = """usage: fulmen run SCRIPT [ARGUMENT ...]
       fulmen run -m MODULE [ARGUMENT ...]

Runs a Python program with Lightning's imports served by Fulmen."""


def run(argv: list[str]) -> int:
    """Run `SCRIPT ARGUMENTS` or `-m MODULE ARGUMENTS` as `python` would, after `install`. Returns the exit code."""
    if argv[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    is_module = argv[:1] == ["-m"]
    arguments = argv[is_module:]
    if not arguments or arguments[0].startswith("-"):
        print(_USAGE, file=sys.stderr)
        return 2
    if not is_module and not os.path.exists(arguments[0]):
        print(f"fulmen run: there is no file {arguments[0]}. For a module, use: fulmen run -m MODULE", file=sys.stderr)
        return 2
    install()
    sys.argv[:] = arguments
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(arguments[0]))
    try:
        if is_module:
            runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            raise
        return stop.code or 0
    return 0
