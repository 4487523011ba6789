"""What the loggers that write into `save_dir/name/version_N` share."""

import json
import os
import re
import shutil
import tempfile
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from ..errors import without_passwords
from ..utils import storage
from ..utils.messages import process_rank, rank_zero_only
from ..utils.secrets import with_password_of
from .logger import Logger
from .values import as_dict, save_hparams_to_yaml

_SECONDS_BETWEEN_UPLOADS = 30.0
_START = ".before-first-checkpoint"


class WorkingCopy:
    """A local folder to append to: the log folder itself, or for a URL a temporary one that is uploaded."""

    def __init__(self, folder: str, after_upload: Callable[[], object] | None = None) -> None:
        self._after_upload = after_upload
        self._url = None if storage.is_local(folder) else folder
        self.path = tempfile.mkdtemp(prefix="fulmen-logs-") if self._url else storage.absolute(folder)
        self.pid = os.getpid()
        self._next_upload = 0.0
        self._uploaded: dict[str, tuple[int, int]] = {}
        os.makedirs(self.path, exist_ok=True)
        if self._url:
            weakref.finalize(self, _remove_own, self.path, self.pid)

    def download(self, name: str) -> None:
        """Fetch a file that is to be continued, if there is one."""
        if self._url and storage.exists(source := f"{self._url}/{name}"):
            storage.get_filesystem(source).get_file(source, os.path.join(self.path, name))

    @property
    def is_upload_due(self) -> bool:
        """Whether the files at the URL have been behind for long enough. Object stores cannot append."""
        return self._url is not None and time.monotonic() >= self._next_upload

    def upload(self) -> None:
        """Copy the files that have changed to the URL."""
        if self._url:
            for folder, _, names in os.walk(self.path):
                for path in (os.path.join(folder, name) for name in names):
                    status = os.stat(path)
                    if self._uploaded.get(path) != (status.st_size, status.st_mtime_ns):
                        target = f"{self._url}/{os.path.relpath(path, self.path)}"
                        with open(path, "rb") as source, storage.atomic_write(target) as file:
                            shutil.copyfileobj(source, file)
                        self._uploaded[path] = status.st_size, status.st_mtime_ns
        self._next_upload = time.monotonic() + _SECONDS_BETWEEN_UPLOADS
        if self._uploaded and self._after_upload is not None:
            self._after_upload()


def _remove_own(path: str, pid: int) -> None:
    if os.getpid() == pid:  # a forked loader worker must not take it along
        shutil.rmtree(path, ignore_errors=True)


def _release_own(path: str, pid: int) -> None:
    if os.getpid() == pid:
        storage.release(path)


class FolderLogger(Logger):
    """A logger with a numbered folder for each run."""

    LOGGER_JOIN_CHAR = "-"
    NAME_HPARAMS_FILE = "hparams.yaml"
    _FORMAT: str
    _has_marked_start = False
    _claim: Any = None

    def __init__(self, save_dir: storage.Path, name: str | None, version: int | str | None, prefix: str) -> None:
        self._save_dir = os.fspath(save_dir)
        self._name = name or ""
        self._version = version
        self._prefix = prefix
        self.hparams: dict[str, Any] = {}
        self._copy: WorkingCopy | None = None
        self._experiment: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copy": None, "_experiment": None, "_claim": None}

    @property
    def name(self) -> str:
        return self._name

    @property
    def version(self) -> int | str:
        """The version that was given, or else the first number above those in `root_dir` that no run has taken."""
        if self._version is None:
            matches = (re.fullmatch(r"version_(\d+)", name) for name in storage.names_in(self._runs_dir or "."))
            version = max((int(match[1]) for match in matches if match), default=-1) + 1
            is_first_rank = not process_rank() and os.environ.get("NODE_RANK", "0") == "0"
            self._version = self._claim_from(version) if is_first_rank else version
        return self._version

    def _claim_from(self, version: int) -> int:
        """The folder is not made yet, as the run's other ranks may still come to ask for the same number."""
        root = storage.absolute(self._runs_dir or ".")
        storage.remove_abandoned_writes(root)
        while not storage.claim(folder := f"{root}/version_{version}"):
            version += 1
        self._claim = weakref.finalize(self, _release_own, folder, os.getpid())
        self._claim.atexit = storage.is_local(root)  # a client's connection may have closed by then
        return version

    def _release_claim(self) -> None:
        if self._claim is not None:
            self._claim()
            self._claim = None

    def claim_version(self) -> None:
        """Settle an open version by making its folder, so that runs which start together get one each."""
        while self._version is None and storage.is_local(self._runs_dir):
            version = self.version
            if self._version is None:  # a subclass chooses it
                return
            os.makedirs(root := storage.absolute(self._runs_dir), exist_ok=True)
            try:
                os.mkdir(os.path.join(root, f"version_{version}"))
            except FileExistsError:
                self._version = None
            self._release_claim()

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @property
    def root_dir(self) -> str:
        return os.path.join(self.save_dir, self.name)

    @property
    def _runs_dir(self) -> str:
        return self.root_dir

    @property
    def log_dir(self) -> str:
        version = self.version
        return os.path.join(self._runs_dir, version if isinstance(version, str) else f"version_{version}")

    def _working_copy(self) -> WorkingCopy:
        if self._copy is None or self._copy.pid != os.getpid():  # a forked rank must not share its parent's writer
            self.claim_version()
            self._copy = WorkingCopy(self.log_dir, self._claim)
            self._experiment = None
            if storage.is_local(self.log_dir):
                self._release_claim()
        return self._copy

    @property
    def _is_open(self) -> bool:
        return self._experiment is not None and self._copy is not None and self._copy.pid == os.getpid()

    def _save_hparams(self, params: Any) -> None:
        self.hparams.update(as_dict(params))
        save_hparams_to_yaml(os.path.join(self.log_dir, self.NAME_HPARAMS_FILE), self.hparams)

    @abstractmethod
    def _position(self) -> Any:
        """Write everything out, and say where this logger's files end."""

    @abstractmethod
    def _cut(self, folder: str, position: Any) -> None:
        """Make the files in `folder` end at `position`."""

    @rank_zero_only
    def bookmark(self) -> Any:
        folder = without_passwords(storage.absolute(self.log_dir))
        return {"format": self._FORMAT, "folder": folder, "position": self._position()}

    @rank_zero_only
    def rewind(self, bookmark: Any, also_elsewhere: bool = False) -> None:
        if not isinstance(bookmark, dict) or bookmark.get("format") != self._FORMAT:
            return
        folder = with_password_of(self.log_dir, bookmark["folder"])
        if also_elsewhere or folder == storage.absolute(self.log_dir):
            self._cut(folder, bookmark["position"])
            storage.remove(os.path.join(folder, _START))

    @rank_zero_only
    def mark_start(self) -> None:
        """For a run that would resume but has no checkpoint yet: drop the rows of an attempt that got no further."""
        folder = storage.absolute(self.log_dir)
        if storage.exists(mark := os.path.join(folder, _START)):
            saved = json.loads(storage.get_filesystem(mark).cat_file(mark))
            if self._FORMAT in saved:
                self._cut(folder, saved[self._FORMAT])
        else:
            saved = {}
        with storage.atomic_write(mark) as file:  # loggers of two kinds can share a folder
            file.write(json.dumps(saved | {self._FORMAT: self._position()}).encode())
        self._has_marked_start = True

    def forget_start(self) -> None:
        """From here on the rows are there to stay."""
        if self._has_marked_start:
            self._has_marked_start = False
            storage.remove(os.path.join(self.log_dir, _START))

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self.forget_start()
