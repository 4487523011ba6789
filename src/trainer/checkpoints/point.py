"""Saving the exact point that a run has reached: progress, and each rank's random state, data position and metrics."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...plugins.transfer import move_data_to_device
from ...utils.messages import serves_lightning
from ...utils.random_state import RandomState, generators_in
from ..callbacks.callback import Checkpoint
from ..run.run import Run
from . import contents, switches
from .metric_states import get_metric_states
from .sharing import gather_states, own_buffers


class ResumePoint:
    """Knows the point from which a checkpoint saved now would resume. That is not always the present.

    Attributes:
        frozen: The point that checkpoints hold while training is not under way: where it stopped, or will go on.
        cut: The point at which a limit ended the run inside an epoch.
        at_epoch_start: The random state before `on_train_epoch_start`, which draws the same when it is repeated.
        is_newest: Whether the run resumed from a checkpoint that `"last"` found.
    """

    frozen: dict[str, Any] | None = None
    cut: dict[str, Any] | None = None
    at_epoch_start: RandomState | None = None
    is_newest = False

    def __init__(self, run: Run) -> None:
        self._run = run
        self._before_validation: dict[str, Any] = {}
        self._first_trainable: switches.Switches = {}
        self._first_modes: switches.Switches = {}

    def mark_start(self) -> None:
        """Note what is frozen before training, so that a checkpoint can hold what hooks change from here on."""
        module = self._run.module
        self._first_trainable = switches.trainable(module)
        self._first_modes = switches.modes(module)

    def mark_epoch_start(self) -> None:
        self.at_epoch_start = RandomState(self._run.train_feed.generators, self._run.strategy.root_device)

    def mark_cut(self) -> None:
        """A limit ends the epoch here. A run with a higher one goes on as if the epoch's end had not been played."""
        run = self._run
        settings = {
            "callbacks": contents.callback_states(run, without=Checkpoint),
            "schedulers": [config.scheduler.state_dict() for config in run.scheduler_configs],
            "rates": [[group.get("lr") for group in optimizer.param_groups] for optimizer in run.optimizers],
        }
        self.cut = self._capture() | copy.deepcopy(settings)

    def state_dict(self) -> dict[str, Any]:
        """The point. Every rank has to call this."""
        return self.frozen or self._capture()

    def freeze(self) -> None:
        """Keep the present point for all later checkpoints."""
        self.frozen = self.state_dict()

    @contextmanager
    def repeatable(self) -> Iterator[None]:
        """A checkpoint saved inside this validation pass resumes at its start."""
        self._before_validation = self._what_validation_changes()
        try:
            yield
        except BaseException:
            if not self._run.strategy.ranks.is_distributed:  # else the other ranks may not come
                self.freeze()
            raise
        finally:
            self._before_validation = {}

    def _what_validation_changes(self) -> dict[str, Any]:
        run = self._run
        return {
            "random": RandomState(generators_in(*run.module.modules()), run.strategy.root_device).state_dict(),
            "val": run.data["val"].state_dict(),
            "torchmetrics": get_metric_states(run.module, run.metrics.logged_in_evaluation()),
            "modes": switches.changed(switches.modes(run.module), self._first_modes),
            "evaluation_steps": dict(run.progress.evaluation_steps),
            "padding": run.strategy.placed.padding_findings.state_dict(),
            "logs": [logger.bookmark() for logger in run.settings.loggers] if run.strategy.is_global_zero else [],
        }

    def _capture(self) -> dict[str, Any]:
        run = self._run
        progress = self._run.progress
        strategy = self._run.strategy
        module = self._run.module
        rank = dict((not progress.notified and self._before_validation) or self._what_validation_changes())
        rank["modes"] = (self._before_validation or rank)["modes"]  # `on_validation_end` runs in evaluation mode
        counters = progress.state_dict() | {"evaluation_steps": rank.pop("evaluation_steps")}
        logs = rank.pop("logs")
        norm = strategy.placed.clipped_norm
        keeps_gradients = (progress.window.batches and not progress.in_backward) or not module.automatic_optimization
        rank |= {
            "train": run.data["train"].state_dict(progress.batches if progress.in_epoch else None),
            "metrics": run.metrics.state_dict(),
            "trainable": switches.changed(switches.trainable(module), self._first_trainable),
            "random_at_epoch_start": self.at_epoch_start and self.at_epoch_start.state_dict(),
            "window_absent": progress.window.without_loss,
            "window_surplus": move_data_to_device(progress.window.surplus, "cpu"),
            "gradients": move_data_to_device(strategy.placed.get_gradients(), "cpu") if keeps_gradients else {},
            "strategy": move_data_to_device(strategy.state_dict(), "cpu"),
            "clipped_norm": None if norm is None else norm.to("cpu", copy=True),  # its step may be yet to log
            "buffers": own_buffers(strategy, module),
            "host_state": strategy.placed.sync.host_state if progress.window.batches else None,
        }
        if is_inside_batch(rank):
            counters["is_last_batch"] = False
        if progress.in_backward:  # the gradients hold some of this batch, which must not count twice
            counters |= {"window_weight": 0.0, "window_divisor": None, "window_tokens": None}
            rank["window_absent"] = progress.window.batches
        has_finished = not progress.in_epoch and 0 < (run.settings.max_epochs or 0) <= progress.epoch + bool(
            progress.due
        )
        return {
            "progress": move_data_to_device(counters, "cpu"),
            "cut": self.cut,
            "logs": logs,
            "strategy": strategy.placed.sync.layout,
            "data_ranks": strategy.ranks.data_ranks if strategy.ranks.is_distributed else [0],
            "ranks": gather_states(strategy, rank),
            "finished_with_seeds": strategy.ranks.gather_object(torch.initial_seed())
            if has_finished and serves_lightning()
            else [],
        }


def is_inside_batch(rank: dict[str, Any]) -> bool:
    """Whether a rank's state was saved between fetching a batch and counting it."""
    return rank["train"] is not None and bool(rank["train"]["feeds"][0]["repeats"])
