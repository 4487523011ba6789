"""Asking all ranks where they are, through the store. It works while they are stuck in collectives."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch.distributed as dist

from .whereabouts import Whereabouts

POLL_SECONDS = 0.5
ANSWER_SECONDS = 2.0
"""How long a rank has to answer, in a small run."""

_STOP = 1 << 40  # added to the number of the survey, so that a poll is one read
_CLOSED = 1 << 50


class Survey:
    """One rank's end. Its thread answers the others.

    Args:
        store: A connection of its own, as the rank's main thread may be blocking the usual one.
        on_stop: Is called when a rank has decided that the run has to end.

    Attributes:
        farewell: What the rank that held the store has said as it left.
    """

    def __init__(
        self, store: Any, rank: int, size: int, locate: Callable[[], Whereabouts], on_stop: Callable[[], None]
    ) -> None:
        self._store = dist.PrefixStore("fulmen/stalls", store)  # type: ignore[attr-defined]
        self._rank = rank
        self._keys = [f"answer/{each}" for each in range(size)]
        self._locate = locate
        self._on_stop = on_stop
        self._answered = 0
        self.farewell: str | None = None
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="fulmen-stall-answers", daemon=True)
        self._thread.start()

    def _listen(self) -> None:
        with suppress(RuntimeError):  # the store is gone
            self.answer()
            while not self._is_over.wait(POLL_SECONDS):
                number = self._store.add("number", 0)
                if number >= _CLOSED:
                    self.farewell = self._store.get("farewell").decode()
                    self._is_over.set()
                elif number >= _STOP:
                    self._stop_together()
                elif number > self._answered:
                    self._answered = number
                    self.answer()

    def _stop_together(self) -> None:
        """The rank that holds the store must not end before all have heard."""
        deadline = time.monotonic() + 2 * ANSWER_SECONDS
        with suppress(RuntimeError):
            self._store.add("stopped", 1)
            while self._rank == 0 and self._store.add("stopped", 0) < len(self._keys) and time.monotonic() < deadline:
                time.sleep(0.05)
        self._on_stop()

    def answer(self) -> None:
        """Say where this rank is."""
        own = self._locate()
        own.number = self._answered
        self._store.set(self._keys[self._rank], json.dumps(asdict(own)))

    def ask(self) -> list[Whereabouts | None] | None:
        """The answers by rank, or `None` if the store itself does not answer."""
        if self._is_over.is_set():
            return None
        patience = ANSWER_SECONDS + len(self._keys) / 100
        return _within(patience + 2 * ANSWER_SECONDS, lambda: self._collect(patience))  # type: ignore[no-any-return]

    def _collect(self, patience: float) -> list[Whereabouts | None]:
        number = self._store.add("number", 1) % _STOP
        deadline = time.monotonic() + patience
        if not self._store.check(self._keys):
            for key in self._keys:
                self._store.compare_set(key, "", "{}")  # for a rank that has never answered
        while True:
            time.sleep(POLL_SECONDS / 2 + len(self._keys) / 1000)
            answers = [Whereabouts(**json.loads(text)) for text in self._store.multi_get(self._keys)]
            fresh = [each if each.number >= number or each.error or each.has_left else None for each in answers]
            if None not in fresh or time.monotonic() > deadline:
                return fresh

    def is_first(self, name: str) -> bool | None:
        """Whether no rank has asked this before. It is `None` if the store does not answer."""
        return _within(2 * ANSWER_SECONDS, lambda: self._store.add(name, 1) == 1)  # type: ignore[no-any-return]

    def stop_all(self) -> None:
        """Have `on_stop` called in all ranks. It returns only if that has not ended this one."""
        _within(ANSWER_SECONDS, lambda: self._store.add("number", _STOP))
        self._thread.join(3 * ANSWER_SECONDS)

    def leave(self, farewell: str | None) -> None:
        """As the process ends. If it holds the store, it has a `farewell` for the others."""

        def say_so() -> None:
            self.answer()
            if farewell is not None:  # or the others' next poll would fail, which torch reports at length
                self._store.set("farewell", farewell)
                self._store.add("number", _CLOSED)
                time.sleep(2 * POLL_SECONDS)

        was_open = not self._is_over.is_set() and self._thread.is_alive()
        self._is_over.set()
        if was_open:
            _within(2 * ANSWER_SECONDS, say_so)
        self._thread.join(ANSWER_SECONDS)


def _within(seconds: float, function: Callable[[], Any]) -> Any:
    """Its result, or `None`. A store whose process is suspended lets a call wait for ever."""
    results = []

    def run() -> None:
        with suppress(RuntimeError):
            results.append(function())

    thread = threading.Thread(target=run, name="fulmen-stall-survey", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python is ending
        run()
    else:
        thread.join(seconds)
    return results[0] if results else None
