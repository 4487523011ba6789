"""What standard output leads to: a terminal, a notebook or a file."""

import multiprocessing
import os
import sys
from importlib.util import find_spec

from ...utils.messages import unknown_choice


def _is_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


def shows_widgets() -> bool:
    """Whether this is a notebook's own process, with what tqdm's display there needs."""
    return _is_notebook() and multiprocessing.parent_process() is None and find_spec("ipywidgets") is not None


def can_redraw() -> bool:
    """Whether a bar can be drawn over its earlier self."""
    if chosen := os.environ.get("FULMEN_PROGRESS"):
        if chosen not in ("bar", "lines"):
            raise unknown_choice("FULMEN_PROGRESS", chosen, ("bar", "lines"))
        return chosen == "bar"
    if _is_notebook():
        return shows_widgets()
    is_terminal = getattr(sys.stdout, "isatty", bool)() and os.environ.get("TERM") != "dumb"
    return is_terminal or "PYCHARM_HOSTED" in os.environ
