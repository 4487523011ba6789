"""The callbacks and loggers of a Trainer: those that were given, and the ones that its flags add."""

import sys
from collections.abc import Iterable
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import Any

from ...errors import MisconfigurationException
from ...loggers.csv_logs import CSVLogger
from ...loggers.logger import Logger
from ...loggers.tensorboard import TensorBoardLogger
from ...utils.messages import advice_if_lightnings, rank_zero_info, rank_zero_warn
from ..callbacks.callback import Callback, Checkpoint
from ..callbacks.model_checkpoint import ModelCheckpoint
from ..callbacks.model_summary import ModelSummary
from ..callbacks.progress_bar import ProgressBar
from ..callbacks.timer import Timer, as_timedelta
from ..callbacks.tqdm_progress_bar import TQDMProgressBar


def _list_of(kind: type, setting: str, given: Any) -> list[Any]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str | dict | kind)
    if is_several:
        items = list(given)
    elif given is None:
        items = []
    else:
        items = [given]
    for item in items:
        if isinstance(item, type) and issubclass(item, kind):
            raise MisconfigurationException(f"{setting} holds the class {item.__name__}. Pass {item.__name__}(...).")
        if not isinstance(item, kind):
            advice = advice_if_lightnings(item, "Pass one.")
            raise MisconfigurationException(f"{setting} holds {item!r}, which is no fulmen {kind.__name__}. {advice}")
    return items


def _savers_last(callbacks: list[Callback]) -> list[Callback]:
    return sorted(callbacks, key=lambda callback: isinstance(callback, Checkpoint))


@lru_cache(maxsize=1)
def _factories_on(path: tuple[str, ...]) -> tuple[EntryPoint, ...]:
    """Searching reads every installed package's metadata, so it is done anew only for another `sys.path`."""
    return tuple(entry_points(group="lightning.pytorch.callbacks_factory"))


def _installed_callbacks() -> list[Callback]:
    """Those that packages add to every Trainer."""
    callbacks = []
    for entry in _factories_on(tuple(sys.path)):
        try:
            callbacks += _list_of(Callback, f"What {entry.value} returned", entry.load()())
        except Exception as error:
            rank_zero_warn(f"The callbacks of the entry point {entry.name!r} are left out: {error}")
    if callbacks:
        rank_zero_info(f"Installed packages add {', '.join(type(each).__name__ for each in callbacks)}.")
    return callbacks


def complete_callbacks(given: Any, saves: bool, shows_bar: bool, summarises: bool, max_time: Any) -> list[Callback]:
    """The given callbacks, with a default one of each kind that is switched on and absent."""
    callbacks: list[Callback] = _list_of(Callback, "callbacks", given) + _installed_callbacks()

    def of(kind: type) -> list[str]:
        return [type(callback).__name__ for callback in callbacks if isinstance(callback, kind)]

    for flag, is_on, kind in (
        ("enable_checkpointing", saves, Checkpoint),
        ("enable_progress_bar", shows_bar, ProgressBar),
    ):
        if of(kind) and not is_on:
            raise MisconfigurationException(
                f"{flag}=False, but callbacks holds a {of(kind)[0]}. Remove one of the two."
            )
    if len(of(ProgressBar)) > 1:
        raise MisconfigurationException(f"callbacks holds the progress bars {of(ProgressBar)}. Keep one.")
    if max_time is not None:
        callbacks.append(Timer(as_timedelta("max_time", max_time)))
    if shows_bar and not of(ProgressBar):
        callbacks.append(TQDMProgressBar())
    if summarises and not of(ModelSummary):
        callbacks.append(ModelSummary())
    if saves and not of(Checkpoint):
        callbacks.append(ModelCheckpoint())
    return _savers_last(callbacks)


def with_module_callbacks(callbacks: list[Callback], given: Any) -> list[Callback]:
    """The Trainer's callbacks with those from `configure_callbacks`, which replace any of their class or its bases."""
    added = _list_of(Callback, "What configure_callbacks returned", given)
    replaced = [
        old for old in callbacks if type(old) is not Callback and any(isinstance(new, type(old)) for new in added)
    ]
    if replaced:
        rank_zero_info(
            f"configure_callbacks replaces the Trainer's {', '.join(type(old).__name__ for old in replaced)}."
        )
    return _savers_last([old for old in callbacks if not any(old is each for each in replaced)] + added)


def complete_loggers(given: Any, root: str) -> list[Logger]:
    """The loggers that `logger=` stands for. The default is TensorBoard's if that is installed, and else CSV."""
    if given is None or given is True:
        return [TensorBoardLogger(root) if find_spec("tensorboard") else CSVLogger(root)]
    if given is False:
        return []
    return _list_of(Logger, "logger", given)
