"""The part of a Trainer that its loops may see."""

from datetime import timedelta
from typing import Any

from ...loggers.logger import Logger
from ...strategies import Strategy
from .states import TrainerState


class _StopWish:
    """Counts how often `should_stop` is set, so that whoever has set it can tell that nobody else has since."""

    def __set__(self, settings: "Settings", stops: bool) -> None:
        vars(settings)["should_stop"] = stops
        settings.stop_wishes += bool(stops)


class _Loggers:
    """Makes `None` an empty list. Without `__get__`, reading costs no call."""

    def __set__(self, settings: "Settings", loggers: list[Logger] | None) -> None:
        vars(settings)["loggers"] = loggers or []


class Settings:
    """What the Trainer's flags have come to. The Trainer subclasses this, and sets them.

    The loops read them here rather than keep copies, as callbacks change them in the middle of a run.
    """

    strategy: Strategy
    callbacks: list[Any]
    loggers: list[Logger] = _Loggers()  # type: ignore[assignment]
    profiler: Any
    datamodule: Any
    state: TrainerState
    should_stop: bool = _StopWish()  # type: ignore[assignment]
    stop_wishes = 0
    default_root_dir: str

    max_epochs: Any
    max_steps: Any
    fast_dev_run: int
    barebones: bool
    limit_train_batches: int | float
    limit_val_batches: int | float
    limit_test_batches: int | float
    limit_predict_batches: int | float
    overfit_batches: int | float
    val_check_interval: int | float | timedelta
    check_val_every_n_epoch: int | None
    num_sanity_val_steps: int | float
    reload_dataloaders_every_n_epochs: int
    use_distributed_sampler: bool
    log_every_n_steps: int
    enable_autolog_hparams: bool

    accumulate_grad_batches: int
    micro_batch_size: int | str | None
    gradient_clip_val: int | float | None
    gradient_clip_algorithm: str | None
    inference_mode: bool
    detect_anomaly: bool
    compile_options: dict[str, Any] | None
    cuda_graph: bool | str
