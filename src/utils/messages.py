"""Talking to the user: notes and warnings from rank zero, and the parts that error messages share."""

import contextlib
import difflib
import importlib
import logging
import os
import sys
import warnings
from collections import deque
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only as rank_zero_only

from ..errors import MisconfigurationException, PossibleUserWarning, without_passwords

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_recent_warnings: deque[str] = deque(maxlen=32)

log = logging.getLogger("fulmen")
log.setLevel(logging.INFO)


class _StderrFallback(logging.Handler):
    """Prints notes as long as the program has not set up logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:
            print(self.format(record), file=sys.stderr)


log.addHandler(_StderrFallback())


def set_process_rank(rank: int) -> None:
    """Tell `rank_zero_only` which rank this process is."""
    rank_zero_only.rank = rank  # type: ignore[attr-defined]


def process_rank() -> int:
    """This process's global rank, as far as it is known."""
    return int(rank_zero_only.rank)  # type: ignore[attr-defined]


if getattr(rank_zero_only, "rank", None) is None:
    set_process_rank(int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or os.environ.get("LOCAL_RANK") or 0))


def _above_progress_bars() -> contextlib.AbstractContextManager[Any]:
    """Takes open bars off the screen and draws them again, as text would else go on in a bar's line."""
    tqdm = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    if tqdm is None:
        return contextlib.nullcontext()
    paused: contextlib.AbstractContextManager[Any] = tqdm.external_write_mode(sys.stderr, nolock=True)
    return paused


@rank_zero_only
def rank_zero_info(message: object, *args: Any, **kwargs: Any) -> None:
    """Write a note to the `fulmen` logger, on rank zero only."""
    if isinstance(message, str):
        message = without_passwords(message)
    with _above_progress_bars():
        log.info(message, *args, **kwargs)


@rank_zero_only
def rank_zero_warn(message: str, category: type[Warning] = UserWarning, stacklevel: int | None = None) -> None:
    """Warn on rank zero only. By default the warning points at the nearest line outside Fulmen."""
    if category is PossibleUserWarning and os.environ.get("POSSIBLE_USER_WARNINGS", "").lower() in ("0", "off"):
        return
    if stacklevel is None:
        stacklevel = 3
        frame = sys._getframe(2)
        while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE_FOLDER, contextlib.__file__)):
            stacklevel = stacklevel + 1
            frame = frame.f_back
    if isinstance(message, str):
        message = without_passwords(message)
    is_repeated = message in _recent_warnings  # Python shows it once, and a step should not pay for a redraw each time
    _recent_warnings.append(message)
    with contextlib.nullcontext() if is_repeated else _above_progress_bars():
        warnings.warn(message, category, stacklevel=stacklevel)


class SaidOnce:
    """Writes each note only the first time, or only the first note on a topic."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._topics:
            self._topics.add(topic or message)
            rank_zero_info(message)


def nearest(given: object, names: Iterable[object]) -> str:
    """A sentence that suggests the name closest to `given`, or nothing when none is close."""
    by_lower_case = {str(name).lower(): name for name in names}
    close = difflib.get_close_matches(str(given).lower(), by_lower_case, n=1, cutoff=0.5)
    if close:
        return f" Did you mean {by_lower_case[close[0]]!r}?"
    return ""


def unknown_choice(setting: str, given: object, choices: Iterable[object]) -> MisconfigurationException:
    """The error for a value that is none of the allowed ones."""
    choices = list(choices)
    listed = ", ".join(map(repr, choices))
    return MisconfigurationException(
        f"{setting}={given!r} is not known.{nearest(given, choices)} Use one of: {listed}."
    )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ModuleNotFoundError(
            f"{module} is needed here, but importing it failed ({error}). "
            f'In your clone of Fulmen, run: pip install ".[{extra}]"'
        ) from error


def advice_if_lightnings(value: object, otherwise: str) -> str:
    """What to tell a user whose object has the wrong class, perhaps because it is built on Lightning's."""
    is_lightnings = any("lightning" in base.__module__.partition(".")[0] for base in type(value).__mro__)
    if is_lightnings:
        return "Import its class from fulmen, or start the script with `fulmen run`."
    return otherwise


def is_interactive() -> bool:
    """Whether Python runs in a notebook or at a prompt, where there is no script to start again."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive) or "ipykernel" in sys.modules


def serves_lightning() -> bool:
    """Whether the program has imported Lightning, and got Fulmen."""
    roots = map(sys.modules.get, ("lightning", "pytorch_lightning", "lightning_fabric"))
    return any(type(root).__module__.startswith("fulmen.") for root in roots)
