"""Logging to MLflow."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ..utils.messages import import_extra, rank_zero_only, rank_zero_warn
from .logger import Logger, rank_zero_experiment
from .uploads import CheckpointUploads
from .values import as_dict, flat, number, plain, prefixed

_LONGEST_VALUE = 6000


class MLFlowLogger(Logger):
    """Logs to an MLflow run.

    Args:
        experiment_name: The experiment, which is made if it does not exist.
        run_name: The run's name.
        tracking_uri: The server or database. By default `$MLFLOW_TRACKING_URI`, or else files in `save_dir`.
        tags: The run's tags.
        save_dir: The folder to use without a `tracking_uri`.
        log_model: Upload checkpoints: the kept ones at the end with True, each one at once with `"all"`.
        prefix: Goes before each metric's name.
        artifact_location: Where a new experiment keeps its artifacts.
        run_id: A run to continue.
        synchronous: Whether logging waits for the store. By default as the client is set up.
    """

    LOGGER_JOIN_CHAR = "-"

    def __init__(
        self,
        experiment_name: str = "lightning_logs",
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: dict[str, Any] | None = None,
        save_dir: str | None = "./mlruns",
        log_model: Literal["all"] | bool = False,
        prefix: str = "",
        artifact_location: str | None = None,
        run_id: str | None = None,
        synchronous: bool | None = None,
    ) -> None:
        import_extra("mlflow", "mlflow")
        folder = os.path.abspath(save_dir or "mlruns")
        self._tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or f"file:{folder}"
        self._experiment_name = experiment_name
        self._run_name = run_name
        self.tags = tags
        self._prefix = prefix
        self._artifact_location = artifact_location
        self._synchronous = synchronous
        self._run_id = run_id
        self._experiment_id: str | None = None
        self._uploads = CheckpointUploads(log_model)
        self._client: Any = None
        self._pending: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_client": None, "_pending": []}

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The `MlflowClient`. Its methods take `logger.run_id`."""
        if self._client is None:
            client = import_extra("mlflow", "mlflow").MlflowClient(self._tracking_uri)
            run = client.get_run(self._run_id) if self._run_id else self._new_run(client)
            self._client = client
            self._run_id = run.info.run_id
            self._experiment_id = run.info.experiment_id
        return self._client

    def _new_run(self, client: Any) -> Any:
        found = client.get_experiment_by_name(self._experiment_name)
        if found:
            experiment_id = found.experiment_id
        else:
            experiment_id = client.create_experiment(self._experiment_name, self._artifact_location)
        tags = import_extra("mlflow.tracking.context.registry", "mlflow").resolve_tags(self.tags)
        return client.create_run(experiment_id, tags={k: str(v) for k, v in tags.items()}, run_name=self._run_name)

    @property
    def run_id(self) -> str | None:
        """The run's id. Reading it starts the run."""
        _ = self.experiment
        return self._run_id

    @property
    def experiment_id(self) -> str | None:
        """The experiment's id. Reading it starts the run."""
        _ = self.experiment
        return self._experiment_id

    @property
    def name(self) -> str | None:
        return self.experiment_id

    @property
    def version(self) -> str | None:
        return self.run_id

    @property
    def save_dir(self) -> str | None:
        is_folder = self._tracking_uri.startswith("file:")
        if is_folder:
            return re.sub(r"^file:(//)?", "", self._tracking_uri)
        return None

    @rank_zero_only
    def log_hyperparams(self, params: Any) -> None:
        entities = import_extra("mlflow.entities", "mlflow")
        items = flat(plain(as_dict(params))).items()
        self._send(params=[entities.Param(_allowed(name), str(value)[:_LONGEST_VALUE]) for name, value in items])

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        entities = import_extra("mlflow.entities", "mlflow")
        now = int(time.time() * 1000)
        items = prefixed(metrics, self._prefix, self.LOGGER_JOIN_CHAR).items()
        self._send(
            metrics=[entities.Metric(_allowed(name), number(name, value), now, step or 0) for name, value in items]
        )

    def _send(self, **batch: Any) -> None:
        operation = self.experiment.log_batch(self.run_id, synchronous=self._synchronous, **batch)
        if operation is not None:
            self._pending.append(operation)

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self._upload(self._uploads.after_save(checkpoint_callback))

    @rank_zero_only
    def finalize(self, status: str = "success") -> None:
        if self._client is None:
            return
        while self._pending:
            self._pending.pop().wait()
        self._upload(self._uploads.at_end())
        self._client.set_terminated(self._run_id, "FINISHED" if status in ("success", "finished") else "FAILED")

    def _upload(self, files: Iterable[tuple[str, list[str], dict[str, Any]]]) -> None:
        for path, aliases, about in files:
            folder = os.path.splitext(os.path.basename(path))[0]
            self.experiment.log_artifact(self.run_id, path, folder)
            self.experiment.log_dict(self.run_id, about | {"aliases": aliases}, f"{folder}/metadata.yaml")


def _allowed(name: str) -> str:
    allowed = re.sub(r"[^\w/. -]", "", name)
    if allowed != name:
        rank_zero_warn(f"MLflow takes only letters, digits, spaces and _/.- in names, so {name!r} becomes {allowed!r}.")
    return allowed
