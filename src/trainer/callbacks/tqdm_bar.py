"""The tqdm classes behind the default progress bar."""

import io
import threading
from typing import TYPE_CHECKING, Any

from tqdm import std

from .screen import shows_widgets

if not TYPE_CHECKING and shows_widgets():
    from tqdm.notebook import tqdm
else:
    from tqdm.std import tqdm


class Tqdm(tqdm):  # type: ignore[type-arg]
    """A tqdm without a monitor thread or a process-wide semaphore, which forked and killed ranks would leak."""

    monitor_interval = 0


class _Nowhere(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


class UndrawnTqdm(std.tqdm):  # type: ignore[type-arg]
    """Holds a bar's title, count and metrics where they are printed as lines."""

    monitor_interval = 0

    def __init__(self, **options: Any) -> None:
        options["file"] = _Nowhere()
        super().__init__(**options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        pass


# With a lock of its own, a class never makes tqdm's default one, which holds the semaphore.
_LOCK = threading.RLock()
Tqdm.set_lock(_LOCK)
UndrawnTqdm.set_lock(_LOCK)
