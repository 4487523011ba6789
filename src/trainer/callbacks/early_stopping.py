"""Ending training when a metric has stopped improving."""

from __future__ import annotations

import math
from enum import Enum
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...errors import MisconfigurationException
from ...utils.messages import log, rank_zero_info, rank_zero_warn, unknown_choice
from ..state.identity import is_any_raised
from ..state.states import TrainerFn
from .callback import Callback
from .run_queries import is_too_early_for, monitored

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer


class EarlyStoppingReason(Enum):
    """Why `EarlyStopping` ended the run."""

    NOT_STOPPED = 0
    STOPPING_THRESHOLD = 1
    DIVERGENCE_THRESHOLD = 2
    PATIENCE_EXHAUSTED = 3
    NON_FINITE_METRIC = 4


class EarlyStopping(Callback):
    """Stops training when a logged metric has not improved for `patience` checks.

    Args:
        monitor: The metric's name.
        min_delta: The least change that counts as an improvement.
        patience: The number of checks without improvement after which training stops.
        verbose: Whether to report each improvement, and the stop.
        mode: `"min"` or `"max"`: which way is better.
        strict: Whether a metric that was never logged is an error rather than a warning.
        check_finite: Whether NaN or infinity stops training.
        stopping_threshold: Stop as soon as the metric is better than this.
        divergence_threshold: Stop as soon as the metric is worse than this.
        check_on_train_epoch_end: Whether to check after each epoch rather than after each validation. By default
            it does, unless validation has another rhythm.
        log_rank_zero_only: Whether only rank zero reports.
    """

    _stopped_under: list[int | None] | None = None  # `max_epochs` and `max_steps` of the run that was stopped
    _has_checked = False
    _wish: int | None = None

    def __init__(
        self,
        monitor: str,
        min_delta: float = 0.0,
        patience: int = 3,
        verbose: bool = False,
        mode: str = "min",
        strict: bool = True,
        check_finite: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        check_on_train_epoch_end: bool | None = None,
        log_rank_zero_only: bool = False,
    ) -> None:
        if mode not in ("min", "max"):
            raise unknown_choice("EarlyStopping: mode", mode, ("min", "max"))
        if not patience >= 0:
            raise MisconfigurationException(f"EarlyStopping: patience={patience!r} is not valid. Give 0 or more.")
        self.monitor = monitor
        self.patience = patience
        self.mode = mode
        self.strict = strict
        self.min_delta = min_delta if mode == "max" else -min_delta
        self.verbose = verbose
        self.log_rank_zero_only = log_rank_zero_only
        self.check_finite = check_finite
        self.stopping_threshold = stopping_threshold
        self.divergence_threshold = divergence_threshold
        self._check_on_train_epoch_end = check_on_train_epoch_end
        self._start_over()

    def _start_over(self) -> None:
        self.wait_count = self.stopped_epoch = 0
        self.best_score = torch.tensor(math.inf if self.mode == "min" else -math.inf)
        self.stopping_reason = EarlyStoppingReason.NOT_STOPPED
        self.stopping_reason_message: str | None = None
        self._stopped_under = None

    @property
    def state_key(self) -> str:
        return self._generate_state_key(monitor=self.monitor, mode=self.mode)

    @property
    def monitor_op(self) -> Any:
        """Tells whether its first argument is better than its second."""
        return torch.lt if self.mode == "min" else torch.gt

    def state_dict(self) -> dict[str, Any]:
        names = ("wait_count", "stopped_epoch", "best_score", "patience", "stopping_reason_message")
        state = {name: getattr(self, name) for name in names} | {"stopping_reason": self.stopping_reason.value}
        return state | ({"stopped_under": self._stopped_under} if self._stopped_under else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The patience stays as given, so that raising it lets a stopped run go on.
        self.wait_count = state_dict["wait_count"]
        self.stopped_epoch = state_dict["stopped_epoch"]
        self.best_score = state_dict["best_score"]
        self.stopping_reason = EarlyStoppingReason(state_dict.get("stopping_reason", 0))
        self.stopping_reason_message = state_dict.get("stopping_reason_message")
        self._stopped_under = state_dict.get("stopped_under")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_checked and not trainer.global_step and trainer.ckpt_path is None:
            self._start_over()  # it has served another run, whose best score says nothing about this one
        limits = self._stopped_under
        reason = self.stopping_reason
        has_more_patience = reason is EarlyStoppingReason.PATIENCE_EXHAUSTED and self.wait_count < self.patience
        if has_more_patience or (limits and is_any_raised(limits, [trainer.max_epochs, trainer.max_steps])):
            self.stopping_reason = EarlyStoppingReason.NOT_STOPPED
            self.stopping_reason_message = None
            self._stopped_under = None
        elif trainer.ckpt_path is not None and reason is not EarlyStoppingReason.NOT_STOPPED:
            trainer.should_stop = True
            # An older checkpoint does not tell whether the user has just raised a limit.
            if limits:
                advice = "raise max_epochs or patience"
            else:
                advice = "raise patience or remove EarlyStopping"
            tell = rank_zero_info if limits else rank_zero_warn
            tell(f"This run stopped early in epoch {self.stopped_epoch}, and stays stopped. To go on, {advice}.")
            self._wish = trainer.stop_wishes

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._checks_each_epoch(trainer) and not self._should_skip_check(trainer):
            self._run_early_stopping_check(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._checks_each_epoch(trainer) and not self._should_skip_check(trainer):
            self._run_early_stopping_check(trainer)

    def _checks_each_epoch(self, trainer: Trainer) -> bool:
        chosen = self._check_on_train_epoch_end
        if chosen is None:
            return trainer.fit_loop.validation.keeps_epoch_rhythm
        return chosen

    def _should_skip_check(self, trainer: Trainer) -> bool:
        return trainer.state.fn != TrainerFn.FITTING or trainer.sanity_checking or bool(trainer.fast_dev_run)

    def _run_early_stopping_check(self, trainer: Trainer) -> None:
        if is_too_early_for(trainer, self.monitor):
            return
        current = monitored(trainer, self.monitor, self, self.strict)
        if current is None or not trainer._current_run.metrics.is_news(self.monitor, self.state_key):
            return
        self._has_checked = True
        stops, message = self._evaluate_stopping_criteria(current)
        is_only_wish = not trainer.should_stop or self._wish == trainer.stop_wishes
        if not stops and not self.wait_count and self.stopping_reason is EarlyStoppingReason.PATIENCE_EXHAUSTED:
            # min_epochs or min_steps has kept the run going, and the metric has got better after all.
            self.stopping_reason = EarlyStoppingReason.NOT_STOPPED
            self.stopping_reason_message = None
            trainer.should_stop = not is_only_wish
            self.stopped_epoch = 0
        if stops:
            trainer.should_stop = True
            self._wish = trainer.stop_wishes if is_only_wish else None
            self.stopped_epoch = trainer.current_epoch
            self.stopping_reason_message = message
            self._stopped_under = [trainer.max_epochs, trainer.max_steps]
        if message and self.verbose and (trainer.is_global_zero or not self.log_rank_zero_only):
            log.info(f"[rank {trainer.global_rank}] {message}" if trainer.world_size > 1 else message)

    def _evaluate_stopping_criteria(self, current: Tensor) -> tuple[bool, str | None]:
        """Whether to stop at this value, and what to tell the user."""
        if self.check_finite and not torch.isfinite(current):
            reason = EarlyStoppingReason.NON_FINITE_METRIC
            why = "is not finite"
        elif self.stopping_threshold is not None and self.monitor_op(current, self.stopping_threshold):
            reason = EarlyStoppingReason.STOPPING_THRESHOLD
            why = f"is better than {self.stopping_threshold}"
        elif self.divergence_threshold is not None and self.monitor_op(-current, -self.divergence_threshold):
            reason = EarlyStoppingReason.DIVERGENCE_THRESHOLD
            why = f"is worse than {self.divergence_threshold}"
        elif self.monitor_op(current - self.min_delta, self.best_score.to(current.device)):
            self.best_score = current
            self.wait_count = 0
            return False, f"{self.monitor} has a new best value, {current:.4g}."
        else:
            self.wait_count += 1
            if self.wait_count < self.patience:
                return False, None
            reason = EarlyStoppingReason.PATIENCE_EXHAUSTED
            why = f"has not beaten {self.best_score:.4g} in {self.wait_count} checks"
        self.stopping_reason = reason
        return True, f"Stopping early: {self.monitor}, now {current:.4g}, {why}."
