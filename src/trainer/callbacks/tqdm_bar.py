"""The tqdm class that draws the default progress bar."""

import threading

from tqdm.auto import tqdm


class Tqdm(tqdm):  # type: ignore[type-arg]
    """A tqdm without a monitor thread or a process-wide semaphore, which forked and killed ranks would leak."""

    monitor_interval = 0
    _lock = threading.RLock()
