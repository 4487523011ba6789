"""Which checkpoints a logger with `log_model` has yet to upload."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from ..errors import MisconfigurationException
from ..utils import storage
from ..utils.messages import unknown_choice

_SETTINGS = ("monitor", "mode", "save_last", "save_top_k", "save_weights_only")


class CheckpointUploads:
    """With `"all"`, each checkpoint is due as soon as it is saved. With True, those that are kept at the end are."""

    def __init__(self, log_model: bool | str) -> None:
        if log_model not in (True, False, "all"):
            raise unknown_choice("log_model", log_model, (True, False, "all"))
        self._log_model = log_model
        self._callbacks: list[Any] = []
        self._uploaded: set[tuple[str, int]] = set()

    def after_save(self, callback: Any) -> Iterator[tuple[str, list[str], dict[str, Any]]]:
        """The path, aliases and description of each file that is due now."""
        if self._log_model and not storage.is_local(callback.dirpath or ""):
            raise MisconfigurationException(f"log_model uploads local files, but checkpoints go to {callback.dirpath}.")
        if self._log_model and callback not in self._callbacks:
            self._callbacks.append(callback)
        is_due = self._log_model == "all" or (self._log_model and callback.save_top_k == -1)
        return self._new_files(callback) if is_due else iter(())

    def at_end(self) -> Iterator[tuple[str, list[str], dict[str, Any]]]:
        """The same at the end of a run."""
        while self._callbacks:
            yield from self._new_files(self._callbacks.pop(0))

    def _new_files(self, callback: Any) -> Iterator[tuple[str, list[str], dict[str, Any]]]:
        scores = {callback.last_model_path: None, callback.best_model_path: None, **callback.best_k_models}
        for written, path in sorted((os.stat(path).st_mtime_ns, path) for path in scores if os.path.exists(path)):
            if (path, written) not in self._uploaded:
                self._uploaded.add((path, written))
                score = scores[path]
                about = {
                    "score": None if score is None else float(score),
                    "original_filename": os.path.basename(path),
                    type(callback).__name__: {name: getattr(callback, name) for name in _SETTINGS},
                }
                yield path, ["latest", "best"] if path == callback.best_model_path else ["latest"], about
