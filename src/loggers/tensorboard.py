"""Logging to TensorBoard's event files."""

import os
import time
from collections.abc import Mapping
from typing import Any

import torch

from ..integrations.tensorboard import is_writer_closed, open_file_writer
from ..utils import storage
from ..utils.keywords import takes_keywords
from ..utils.messages import import_extra, rank_zero_only, rank_zero_warn
from ..utils.modes import undisturbed
from .folder import FolderLogger
from .logger import rank_zero_experiment
from .values import as_dict, flat, number, plain, prefixed

# A resumed run shortens and deletes event files. This ending tells them from those of other writers in the folder.
_OWN_ENDING = ".fulmen"


class TensorBoardLogger(FolderLogger):
    """Writes event files and a `hparams.yaml` to `save_dir/name/version_N/sub_dir`.

    Args:
        save_dir: A folder or an fsspec URL.
        name: The experiment's folder in there, or None for none.
        version: The run's number or folder name. By default the next free number.
        log_graph: Whether to trace the module with its `example_input_array`, and record the graph.
        default_hp_metric: Whether hyperparameters that come without metrics get the placeholder `hp_metric`.
        prefix: Goes before each metric's name.
        sub_dir: A folder inside the run's.
        kwargs: For `torch.utils.tensorboard.SummaryWriter`.
    """

    _FORMAT = "tensorboard"

    @takes_keywords(
        {"comment": str, "purge_step": int | None, "max_queue": int, "flush_secs": int, "filename_suffix": str}
    )
    def __init__(
        self,
        save_dir: storage.Path,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: storage.Path | None = None,
        **kwargs: Any,
    ) -> None:
        import_extra("tensorboard", "tensorboard")
        super().__init__(save_dir, name, version, prefix)
        self._log_graph = log_graph
        self._default_hp_metric = default_hp_metric
        self._kwargs = kwargs
        self._sub_dir = None if sub_dir is None else os.fspath(sub_dir)

    @property
    def sub_dir(self) -> str | None:
        """The folder inside the run's, if one was given."""
        return self._sub_dir

    @property
    def log_dir(self) -> str:
        folder = os.path.join(super().log_dir, self.sub_dir) if self.sub_dir else super().log_dir
        return os.path.expanduser(os.path.expandvars(folder))

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The `SummaryWriter`, for images, histograms and the like."""
        copy = self._working_copy()
        if self._experiment is None:
            from torch.utils.tensorboard import SummaryWriter

            ending = self._kwargs.get("filename_suffix", "") + _OWN_ENDING
            earlier = _own_files(copy.path)
            self._experiment = SummaryWriter(copy.path, **self._kwargs | {"filename_suffix": ending})
            self._keep_in_order(earlier)
            if not storage.exists(os.path.join(self.log_dir, self.NAME_HPARAMS_FILE)):
                self._save_hparams({})
        return self._experiment

    def _file_writer(self) -> Any:
        writer = self.experiment
        if is_writer_closed(writer):  # as at the end of a run
            earlier = _own_files(writer.log_dir)
            open_file_writer(writer)
            self._keep_in_order(earlier)
        return open_file_writer(writer)

    def _keep_in_order(self, earlier: Mapping[str, int]) -> None:
        """TensorBoard reads files by name, and of two from one second, number 10 would come before number 9."""
        folder = self._experiment.log_dir
        for _ in range(3):  # the clock may be set back a little while this sleeps
            own = [name for name in _own_files(folder).keys() - earlier.keys() if f".{os.getpid()}." in name]
            if not own or not earlier or min(own) > max(earlier):
                return
            self._experiment.close()
            storage.remove(f"{folder}/{min(own)}")
            time.sleep(1.01 - time.time() % 1)
            open_file_writer(self._experiment)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        writer = self._file_writer()
        row = Summary()
        for name, value in prefixed(metrics, self._prefix, self.LOGGER_JOIN_CHAR).items():
            if isinstance(value, dict):
                self.experiment.add_scalars(name, value, step)
            else:
                row.value.add(tag=name, simple_value=number(name, value))
        writer.add_summary(row, step)

    @rank_zero_only
    def log_hyperparams(self, params: Any, metrics: Any = None, step: int | None = None) -> None:
        """Record hyperparameters, with the metrics that TensorBoard's HParams page shows beside them."""
        from torch.utils.tensorboard.summary import hparams

        writer = self._file_writer()
        self._save_hparams(params)
        if metrics is None:
            metrics = {"hp_metric": -1} if self._default_hp_metric else {}
        elif not isinstance(metrics, Mapping):
            metrics = {"hp_metric": metrics}
        if metrics:
            self.log_metrics(metrics, step or 0)
            shown = {
                name: value if isinstance(value, bool | int | float) else str(value)
                for name, value in flat(plain(as_dict(params))).items()
            }
            for summary in hparams(shown, dict(prefixed(metrics, self._prefix, self.LOGGER_JOIN_CHAR))):
                writer.add_summary(summary, step)

    @rank_zero_only
    def log_graph(self, model: Any, input_array: Any = None) -> None:
        if not self._log_graph:
            return
        example = model.example_input_array if input_array is None else input_array
        if not isinstance(example, torch.Tensor | tuple):
            rank_zero_warn("log_graph=True records nothing: set example_input_array to a tensor or a tuple of them.")
            return
        arguments, _ = model._example_inputs(example)
        with undisturbed(model), model._open_to_jit():
            self.experiment.add_graph(model, arguments)

    @rank_zero_only
    def save(self) -> None:
        """A thread writes events as they come. A URL gets them twice a minute, with each checkpoint and at the end."""
        if self._is_open and self._working_copy().is_upload_due:
            self._flush()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._is_open:
            self._experiment.close()  # it opens a new file when it is used again
            self._working_copy().upload()

    def _flush(self) -> None:
        self._experiment.flush()
        self._working_copy().upload()

    def _position(self) -> Any:
        if self._is_open:
            self._flush()
        return _own_files(self.log_dir)

    def _cut(self, folder: str, position: Any) -> None:
        if folder == storage.absolute(self.log_dir):
            self.finalize("rewound")
        for name, size in _own_files(folder).items():
            path = f"{folder}/{name}"
            if name not in position:
                storage.remove(path)
            elif size > position[name] and storage.is_local(path):
                os.truncate(path, position[name])
            elif size > position[name]:
                kept = storage.get_filesystem(path).cat_file(path, 0, position[name])
                with storage.atomic_write(path) as file:
                    file.write(kept)


def _own_files(folder: str) -> dict[str, int]:
    names = [name for name in storage.names_in(folder) if name.endswith(_OWN_ENDING)]
    return {name: storage.get_filesystem(folder).size(f"{folder}/{name}") for name in names}
