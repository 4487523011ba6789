"""Logging to a CSV file."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import MisconfigurationException
from ..utils import storage
from ..utils.messages import rank_zero_only
from .folder import FolderLogger, WorkingCopy
from .logger import rank_zero_experiment
from .values import number, prefixed

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_PROMPT_REWRITES = 4  # for the columns of training steps, validation, epochs and testing


def _as_text(text: str) -> str:
    """Text that a spreadsheet shows rather than runs."""
    if text.startswith(_FORMULA_STARTS):
        return f"'{text}"
    return text


def _encode(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="surrogateescape")


def _places_of_own(rows: list[dict[str, Any]]) -> list[int]:
    """A line without a step was written by someone else, and does not count towards a checkpoint's position."""
    return [place for place, row in enumerate(rows) if row.get("step") not in (None, "")]


class ExperimentWriter:
    """A `metrics.csv` that holds only whole rows at any moment: they are appended, or the file is replaced."""

    NAME_METRICS_FILE = "metrics.csv"

    def __init__(self, copy: WorkingCopy) -> None:
        copy.download(self.NAME_METRICS_FILE)
        self.log_dir = copy.path
        self.metrics_file_path = os.path.join(copy.path, self.NAME_METRICS_FILE)
        self.metrics: list[dict[str, Any]] = []
        self.metrics_keys: list[str] = []
        self._rows = self._bytes = self._rewrites = 0

    def log_metrics(self, metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        """Keep a row for the next `save`."""
        row = {
            _as_text(str(name)): _as_text(value) if isinstance(value, str) else number(name, value)
            for name, value in metrics_dict.items()
            if value is not None
        }
        row["step"] = self.count_rows() if step is None else step
        self.metrics.append(row)

    def count_rows(self) -> int:
        """The number of rows, written or not."""
        self._catch_up()
        return self._rows + len(self.metrics)

    @property
    def is_costly_to_save(self) -> bool:
        """Whether a new column means another rewrite of the file, after the few that any run needs."""
        is_widening = self._rewrites >= _PROMPT_REWRITES and bool(self.metrics)
        return is_widening and (len(self.metrics) > 1 or not self.metrics[0].keys() <= set(self.metrics_keys))

    def save(self) -> None:
        """Write the rows that were kept."""
        if not self.metrics:
            return
        self._catch_up()
        names = set(self.metrics_keys).union(*self.metrics)
        if len(names) > len(self.metrics_keys):
            self._replace(sorted(names), self._read()[1] + self.metrics)
            self._rewrites += 1
        else:
            with open(self.metrics_file_path, "ab", buffering=0) as file:
                self._bytes += file.write(_encode(map(row.get, self.metrics_keys) for row in self.metrics))
            self._rows += len(self.metrics)
        self.metrics = []

    def keep_first(self, count: int) -> None:
        """Drop all rows after the first `count`."""
        self.save()
        names, rows = self._read()
        if len(places := _places_of_own(rows)) > count:
            self._replace(names, rows[: places[count]])

    def _size(self) -> int:
        try:
            return os.path.getsize(self.metrics_file_path)
        except FileNotFoundError:
            return 0

    def _catch_up(self) -> None:
        """Take in what another process wrote, such as an earlier run or a launched rank."""
        if self._size() != self._bytes:
            self._replace(*self._read())

    def _read(self) -> tuple[list[str], list[dict[str, Any]]]:
        if not self._size():
            return [], []
        with open(self.metrics_file_path, "rb") as file:
            whole_lines = file.read().rpartition(b"\n")[0]  # a full disk or a power cut can leave half a row
        reader = csv.DictReader(io.StringIO(whole_lines.decode(errors="surrogateescape"), newline=""))
        rows = list(reader)
        return list(reader.fieldnames or ()), rows

    def _replace(self, names: list[str], rows: list[dict[str, Any]]) -> None:
        content = _encode([names, *(map(row.get, names) for row in rows)]) if names else b""
        with storage.atomic_write(self.metrics_file_path) as file:
            file.write(content)
        self.metrics_keys = names
        self._rows = len(_places_of_own(rows))
        self._bytes = len(content)


class CSVLogger(FolderLogger):
    """Appends rows to `save_dir/name/version_N/metrics.csv`, next to a `hparams.yaml`.

    Args:
        save_dir: A folder or an fsspec URL.
        name: The experiment's folder in there, or None for none.
        version: The run's number or folder name. By default the next free number.
        prefix: Goes before each metric's name.
        flush_logs_every_n_steps: How many rows may wait. The Trainer's wait only if new columns keep coming.
    """

    _FORMAT = "csv"

    def __init__(
        self,
        save_dir: storage.Path,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        if flush_logs_every_n_steps < 1:
            raise MisconfigurationException(f"flush_logs_every_n_steps={flush_logs_every_n_steps} must be 1 or more.")
        super().__init__(save_dir, name, version, prefix)
        self._flush_logs_every_n_steps = flush_logs_every_n_steps

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The writer of the file."""
        copy = self._working_copy()
        if self._experiment is None:
            self._experiment = ExperimentWriter(copy)
        return self._experiment

    @rank_zero_only
    def log_hyperparams(self, params: Any = None) -> None:
        self._save_hparams(params)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        writer = self.experiment
        writer.log_metrics(prefixed(metrics, self._prefix, self.LOGGER_JOIN_CHAR), step)
        if len(writer.metrics) >= self._flush_logs_every_n_steps:
            self.save()

    @rank_zero_only
    def save(self) -> None:
        """Write the waiting rows. A URL gets them twice a minute, with each checkpoint and at the end."""
        self.experiment.save()
        if self._working_copy().is_upload_due:
            self._working_copy().upload()

    @rank_zero_only
    def after_row(self) -> None:
        if not getattr(self.experiment, "is_costly_to_save", False):
            self.save()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._is_open:
            self._position()
        self._copy = self._experiment = None

    def _position(self) -> Any:
        self.experiment.save()
        self._working_copy().upload()
        return self.experiment.count_rows()

    def _cut(self, folder: str, position: Any) -> None:
        if folder == storage.absolute(self.log_dir):
            self.finalize("rewound")
        if storage.exists(f"{folder}/{ExperimentWriter.NAME_METRICS_FILE}"):
            copy = WorkingCopy(folder)
            ExperimentWriter(copy).keep_first(position)
            copy.upload()
