"""Logging to Weights & Biases."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ..errors import MisconfigurationException
from ..utils.keywords import takes_keywords
from ..utils.messages import import_extra, rank_zero_only
from ..utils.storage import Path
from .logger import Logger, rank_zero_experiment
from .uploads import CheckpointUploads
from .values import as_dict, plain, prefixed

_STEP = "trainer/global_step"

# Those of `wandb.init`, spelt out as the client is imported only when it is used.
_INIT_KEYWORDS = {
    **dict.fromkeys(["entity", "notes", "group", "job_type", "mode", "resume_from", "fork_from"], str | None),
    **dict.fromkeys(["tags", "config_exclude_keys", "config_include_keys"], list[str] | None),
    **dict.fromkeys(["allow_val_change", "force", "save_code"], bool | None),
    **dict.fromkeys(["tensorboard", "sync_tensorboard", "monitor_gym"], bool | None),
    **dict.fromkeys(["reinit", "resume"], bool | str | None),
    **dict.fromkeys(["config", "settings"], Any),
}


def _client() -> Any:
    return import_extra("wandb", "wandb")


class WandbLogger(Logger):
    """Logs to a W&B run, with `trainer/global_step` as the x-axis. A run that is already active is used as it is.

    Args:
        name: The run's name.
        save_dir: Where the client keeps its files. `dir` is another name for it.
        version: The run's id, to continue that run. `id` is another name for it.
        offline: Whether to only write files, for `wandb sync`.
        anonymous: Whether logging without an account is allowed.
        project: The project. By default `$WANDB_PROJECT`, or `lightning_logs`.
        log_model: Upload checkpoints: the kept ones at the end with True, each one at once with `"all"`.
        experiment: A run to log to.
        prefix: Goes before each metric's name.
        checkpoint_name: The name of the checkpoints' artifact. By default `model-<id>`.
        add_file_policy: `"mutable"` copies a checkpoint before uploading it, `"immutable"` does not.
        kwargs: For `wandb.init`, such as `entity`, `group` and `tags`.
    """

    LOGGER_JOIN_CHAR = "-"

    @takes_keywords(_INIT_KEYWORDS)
    def __init__(
        self,
        name: str | None = None,
        save_dir: Path = ".",
        version: str | None = None,
        offline: bool = False,
        dir: Path | None = None,
        id: str | None = None,
        anonymous: bool | None = None,
        project: str | None = None,
        log_model: Literal["all"] | bool = False,
        experiment: Any = None,
        prefix: str = "",
        checkpoint_name: str | None = None,
        add_file_policy: Literal["mutable", "immutable"] = "mutable",
        **kwargs: Any,
    ) -> None:
        _client()
        if offline and log_model:
            raise MisconfigurationException("log_model uploads checkpoints, which offline=True rules out. Drop one.")
        self._save_dir = os.fspath(dir or save_dir or ".")
        self._project = project or os.environ.get("WANDB_PROJECT", "lightning_logs")
        self._wandb_init = {"name": name, "project": self._project, "dir": self._save_dir, "resume": "allow"}
        self._wandb_init |= {"id": version or id, **kwargs}
        if offline:
            self._wandb_init["mode"] = "offline"
        if anonymous:
            self._wandb_init["anonymous"] = "allow"
        self._prefix = prefix
        self._checkpoint_name = checkpoint_name
        self._add_file_policy = add_file_policy
        self._uploads = CheckpointUploads(log_model)
        self._experiment = experiment
        self._pid = os.getpid()
        self._has_axis = False
        self._ends_with_run = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_experiment": None,
            "_has_axis": False,
            "_wandb_init": self._wandb_init | {"id": self.version},
        }

    @property
    def save_dir(self) -> str:
        return self._save_dir

    @property
    def name(self) -> str:
        """The project, as runs' names need not differ."""
        if self._experiment:
            return str(self._experiment.project)
        return self._project

    @property
    def version(self) -> str:
        """The run's id. It is known before the run starts, so that launched ranks and their parent agree on it."""
        if run := self._experiment or _client().run:
            return str(run.id)
        self._wandb_init["id"] = self._wandb_init["id"] or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:8]
        return str(self._wandb_init["id"])

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The `wandb.Run`."""
        if self._experiment is None:
            os.makedirs(self._save_dir, exist_ok=True)
            self._ends_with_run = _client().run is None and self._pid != os.getpid()
            self._experiment = _client().run or _client().init(**self._wandb_init | {"id": self.version})
        if not self._has_axis:
            self._has_axis = True
            self._experiment.define_metric(_STEP)
            self._experiment.define_metric("*", step_metric=_STEP, step_sync=True)
        return self._experiment

    @rank_zero_only
    def log_hyperparams(self, params: Any) -> None:
        self.experiment.config.update(plain(as_dict(params)), allow_val_change=True)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        row = dict(prefixed(metrics, self._prefix, self.LOGGER_JOIN_CHAR))
        self.experiment.log(row if step is None else row | {_STEP: step})

    def watch(self, model: Any, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True) -> None:
        """Log histograms of the model's gradients, parameters or `"all"`."""
        self.experiment.watch(model, log=log, log_freq=log_freq, log_graph=log_graph)

    @rank_zero_only
    def log_table(
        self,
        key: str,
        columns: list[str] | None = None,
        data: Any = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        """Log rows of text, numbers and media, from `columns` and `data` or from a data frame."""
        self.log_metrics({key: _client().Table(columns=columns, data=data, dataframe=dataframe)}, step)

    log_text = log_table

    def log_image(self, key: str, images: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """Log images. Each of `kwargs`, such as `caption`, is a list with an item for each."""
        self._log_media("Image", key, images, step, kwargs)

    def log_audio(self, key: str, audios: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """Log sounds. Each of `kwargs`, such as `sample_rate`, is a list with an item for each."""
        self._log_media("Audio", key, audios, step, kwargs)

    def log_video(self, key: str, videos: list[Any], step: int | None = None, **kwargs: Any) -> None:
        """Log videos. Each of `kwargs`, such as `fps`, is a list with an item for each."""
        self._log_media("Video", key, videos, step, kwargs)

    @rank_zero_only
    def _log_media(self, kind: str, key: str, items: list[Any], step: int | None, options: dict[str, Any]) -> None:
        if not isinstance(items, list) or any(len(values) != len(items) for values in options.values()):
            raise MisconfigurationException(
                f"log_{kind.lower()} takes a list, and a list of the same length for each option."
            )
        make = getattr(_client(), kind)
        media = [make(item, **{name: values[i] for name, values in options.items()}) for i, item in enumerate(items)]
        self.log_metrics({key: media}, step)

    @staticmethod
    @rank_zero_only
    def download_artifact(
        artifact: str, save_dir: Path | None = None, artifact_type: str | None = None, use_artifact: bool | None = True
    ) -> str:
        """Download an artifact and return its folder. With `use_artifact`, the active run is noted as its user."""
        client = _client()
        fetch = client.run.use_artifact if client.run and use_artifact else client.Api().artifact
        return str(fetch(artifact, type=artifact_type).download(root=None if save_dir is None else os.fspath(save_dir)))

    def use_artifact(self, artifact: str, artifact_type: str | None = None) -> Any:
        """Note that this run uses an artifact, and return it."""
        return self.experiment.use_artifact(artifact, type=artifact_type)

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self._upload(self._uploads.after_save(checkpoint_callback))

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """The run stays open for later calls of the Trainer, except in a launched rank, which is about to end."""
        if status == "success":
            self._upload(self._uploads.at_end())
        if self._experiment is not None and self._ends_with_run:
            self._experiment.finish(exit_code=int(status != "success"))
            self._experiment = None
            self._has_axis = False

    def _upload(self, files: Iterable[tuple[str, list[str], dict[str, Any]]]) -> None:
        for path, aliases, about in files:
            artifact = _client().Artifact(self._checkpoint_name or f"model-{self.version}", "model", metadata=about)
            artifact.add_file(path, name="model.ckpt", policy=self._add_file_policy)
            self.experiment.log_artifact(artifact, aliases=aliases)
