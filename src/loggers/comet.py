"""Logging to Comet."""

import os
import uuid
from collections.abc import Mapping
from typing import Any, Literal

from ..errors import MisconfigurationException
from ..utils.keywords import takes_keywords
from ..utils.messages import import_extra, rank_zero_only, rank_zero_warn
from .logger import Logger, rank_zero_experiment
from .values import as_dict, flat, number, plain

_EARLIER_NAMES = {"experiment_name": "name", "save_dir": "offline_directory"}

# Those of `ExperimentConfig` and the earlier names, spelt out as the client is imported only when it is used.
_KEYWORDS = {
    **dict.fromkeys(["name", "offline_directory", "project_name", "rest_api_key", *_EARLIER_NAMES], str | None),
    **dict.fromkeys(["disabled", "log_code", "log_graph", "parse_args", "display_summary_level"], Any),
    **dict.fromkeys(["log_git_metadata", "log_git_patch", "log_env_details", "log_env_gpu", "log_env_host"], Any),
    **dict.fromkeys(["log_env_cpu", "log_env_network", "log_env_disk", "auto_output_logging"], Any),
    **dict.fromkeys(["auto_param_logging", "auto_metric_logging", "auto_log_co2", "auto_metric_step_rate"], Any),
    **dict.fromkeys(["auto_histogram_epoch_rate", "auto_histogram_gradient_logging"], Any),
    **dict.fromkeys(["auto_histogram_activation_logging", "auto_histogram_tensorboard_logging"], Any),
    **dict.fromkeys(["auto_histogram_weight_logging", "distributed_node_identifier"], Any),
    "tags": list[str] | None,
    "offline": bool | None,
}


class CometLogger(Logger):
    """Logs to a Comet experiment.

    Args:
        api_key: By default the one that the client is set up with.
        workspace: By default the account's.
        project: The project.
        experiment_key: The experiment's id, to continue it.
        mode: Whether to `"get"` that experiment, `"create"` it, or by default `"get_or_create"` it.
        online: With False, the experiment goes into a zip file for `comet upload`.
        prefix: Goes before each metric's name.
        kwargs: For `comet_ml.ExperimentConfig`, such as `name`, `tags` and `offline_directory`. The earlier names
            `project_name`, `experiment_name`, `offline` and `save_dir` work too.
    """

    @takes_keywords(_KEYWORDS)
    def __init__(
        self,
        *,
        api_key: str | None = None,
        workspace: str | None = None,
        project: str | None = None,
        experiment_key: str | None = None,
        mode: Literal["get_or_create", "get", "create"] | None = None,
        online: bool | None = None,
        prefix: str | None = None,
        **kwargs: Any,
    ) -> None:
        os.environ.setdefault("COMET_DISABLE_AUTO_LOGGING", "1")  # the client would patch torch, and log twice
        client = import_extra("comet_ml", "comet")
        earlier_project = kwargs.pop("project_name", None)
        offline = kwargs.pop("offline", None)
        if kwargs.pop("rest_api_key", None):
            rank_zero_warn("Comet no longer has a rest_api_key, so it has no effect. Pass only api_key.")
        self._config = {_EARLIER_NAMES.get(name, name): value for name, value in kwargs.items()}
        try:
            client.ExperimentConfig(**self._config)
        except TypeError as error:
            raise MisconfigurationException(f"CometLogger got an argument that Comet does not take: {error}") from None
        self._start = {
            "api_key": api_key,
            "workspace": workspace,
            "project_name": project or earlier_project,
            "mode": mode,
            "online": not offline if online is None and offline is not None else online,
        }
        self._key = experiment_key
        self._prefix = prefix or None
        self._pid = os.getpid()
        self._experiment: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_key": self.version, "_experiment": None}

    @property
    def name(self) -> str | None:
        return str(self._start["project_name"] or "") or None

    @property
    def version(self) -> str:
        """The experiment's key. It is known before the start, so that launched ranks and their parent agree on it."""
        self._key = self._key or os.environ.get("COMET_EXPERIMENT_KEY") or uuid.uuid4().hex
        return self._key

    @property
    def save_dir(self) -> str | None:
        return self._config.get("offline_directory")

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The client's experiment."""
        if self._experiment is None or self._experiment.ended:
            client = import_extra("comet_ml", "comet")
            config = client.ExperimentConfig(**self._config)
            self._experiment = client.start(experiment_key=self.version, experiment_config=config, **self._start)
            self._start["mode"] = "get_or_create"
        return self._experiment

    @rank_zero_only
    def log_hyperparams(self, params: Any) -> None:
        self.experiment.log_parameters(flat(plain(as_dict(params))))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        row = {name: number(name, value) for name, value in metrics.items()}
        epoch = row.pop("epoch", None)
        self.experiment.log_metrics(row, step=step, epoch=epoch, prefix=self._prefix)

    @rank_zero_only
    def log_graph(self, model: Any, input_array: Any = None) -> None:
        self.experiment.set_model_graph(str(model))

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """The experiment stays open for later runs, except in a launched rank, which is about to end."""
        if self._experiment is not None and self._pid != os.getpid():
            self._experiment.end()
        elif self._experiment is not None:
            self._experiment.flush()
