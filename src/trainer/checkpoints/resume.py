"""The exact point that a run has reached: progress, and each rank's random state, data position and metrics."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import torch

from ...strategies.transfer import move_data_to_device
from ...utils.messages import rank_zero_warn
from ...utils.random_state import RandomState
from ..callbacks.callback import Checkpoint
from ..run.hooks import is_ours
from ..state.progress import Progress
from . import contents, switches
from .format import OWN_KEY
from .lightning_format import progress_from
from .metric_states import get_metric_states, load_metric_states
from .positions import restore_positions

if TYPE_CHECKING:
    from ..trainer import Trainer


class ResumePoint:
    """Saves the point that a run has reached, and takes a saved one up again.

    Attributes:
        frozen: The point at which training stopped. Later checkpoints hold it, whatever has run since.
        is_newest: Whether the run resumed from a checkpoint that `"last"` found.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.frozen: dict[str, Any] | None = None
        self._pending: dict[str, Any] | None = None
        self._before_validation: dict[str, Any] = {}
        self._cut: dict[str, Any] | None = None
        self._ending: dict[str, Any] | None = None
        self.is_newest = False
        self._at_epoch_start: RandomState | None = None
        self._first_trainable: switches.Switches = {}
        self._first_modes: switches.Switches = {}

    # Saving

    def mark_start(self) -> None:
        """Note what is frozen before training, so that a checkpoint can hold what hooks change from here on."""
        module = self._trainer.lightning_module
        self._first_trainable, self._first_modes = switches.trainable(module), switches.modes(module)

    def mark_epoch_start(self) -> None:
        """Note the random state, so that `on_train_epoch_start` can draw the same numbers when it is repeated."""
        self._at_epoch_start = RandomState(self._trainer.fit_loop.feed.generators, self._trainer.strategy.root_device)

    def state_dict(self) -> dict[str, Any]:
        """The point that a checkpoint saved now resumes from. Every rank has to call this."""
        return self._pending or self.frozen or self._capture()

    def freeze(self) -> None:
        """Keep the present point for all later checkpoints."""
        self.frozen = self.state_dict()

    def mark_cut(self) -> None:
        """A limit ends the epoch here. A run with a higher one goes on as if the epoch's end had not been played."""
        trainer = self._trainer
        settings = {
            "callbacks": contents.callback_states(trainer, without=Checkpoint),
            "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "rates": [[group.get("lr") for group in optimizer.param_groups] for optimizer in trainer.optimizers],
        }
        self._cut = self._capture() | copy.deepcopy(settings)

    @contextmanager
    def repeatable(self) -> Iterator[None]:
        """A checkpoint saved inside this validation pass resumes at its start."""
        self._before_validation = self._what_validation_changes()
        try:
            yield
        except BaseException:
            if not self._trainer.strategy.is_distributed:
                self.freeze()
            raise
        finally:
            self._before_validation = {}

    def _what_validation_changes(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "random": RandomState(device=trainer.strategy.root_device).state_dict(),
            "val": trainer._data["val"].state_dict(),
            "torchmetrics": get_metric_states(trainer.lightning_module, trainer._metrics.logged_in_evaluation()),
            "modes": switches.changed(switches.modes(trainer.lightning_module), self._first_modes),
            "evaluation_steps": dict(trainer.fit_loop.progress.evaluation_steps),
            "logs": [logger.bookmark() for logger in trainer.loggers] if trainer.is_global_zero else [],
        }

    def _capture(self) -> dict[str, Any]:
        trainer, progress = self._trainer, self._trainer.fit_loop.progress
        strategy, module = trainer.strategy, trainer.lightning_module
        rank = dict((not progress.notified and self._before_validation) or self._what_validation_changes())
        rank["modes"] = (self._before_validation or rank)["modes"]  # `on_validation_end` runs in evaluation mode
        counters = {field.name: copy.copy(getattr(progress, field.name)) for field in fields(Progress)}
        counters["evaluation_steps"], logs = rank.pop("evaluation_steps"), rank.pop("logs")
        keeps_gradients = progress.window_batches or not module.automatic_optimization
        rank |= {
            "train": trainer._data["train"].state_dict(progress.batches if progress.in_epoch else None),
            "metrics": trainer._metrics.state_dict(),
            "trainable": switches.changed(switches.trainable(module), self._first_trainable),
            "random_at_epoch_start": self._at_epoch_start and self._at_epoch_start.state_dict(),
            "window_absent": progress.window_absent,
            "gradients": move_data_to_device(strategy.get_gradients(module), "cpu") if keeps_gradients else {},
        }
        if _is_inside_batch(rank):
            counters["is_last_batch"], before = False, trainer.fit_loop.window_before_batch
            if progress.window_batches > before:  # the gradients hold some of this batch, which must not count twice
                counters |= {"window_batches": before, "window_weight": 0.0, "window_divisor": None}
                rank |= {"window_absent": before, "gradients": {}}
        return {
            "progress": move_data_to_device(counters, "cpu"),
            "cut": self._cut,
            "logs": logs,
            "strategy": strategy.gradient_layout,
            "data_ranks": strategy.data_ranks if strategy.is_distributed else [0],
            "ranks": strategy.gather_object(rank),
        }

    # Resuming

    @property
    def is_pending(self) -> bool:
        """Whether a checkpoint was loaded, and training has not got under way yet."""
        return self._pending is not None

    def clear(self) -> None:
        """Forget the last run's point."""
        self.frozen = self._pending = self._cut = self._ending = self._at_epoch_start = None
        self.is_newest, self._first_trainable, self._first_modes = False, {}, {}

    def expect(self, checkpoint: dict[str, Any], is_newest: bool) -> None:
        """Note the point that `take_up` will go to. `is_newest` says that no later checkpoint of that run exists."""
        self.is_newest = is_newest
        self._pending = checkpoint.get(OWN_KEY, {}).get("resume")
        if self._pending is None or "loops" not in checkpoint:  # users drop that entry to start the counters over
            progress = progress_from(checkpoint)
            counters = {field.name: getattr(progress, field.name) for field in fields(Progress)}
            self._pending = {"progress": counters, "logs": [], "strategy": None, "data_ranks": [], "ranks": []}
        elif self._pending["cut"] is not None:
            self._pending, self._ending = self._pending["cut"], self._pending

    def settle_cut(self, goes_on: bool) -> None:
        """For a run that a limit cut short: go on from the cut, or with the same limit finish what came after it."""
        trainer, cut, ending, self._ending = self._trainer, self._pending, self._ending, None
        if cut is None or ending is None:
            return
        if not goes_on:
            self._cut, self._pending = cut, ending
            self.restore_progress()
            return
        contents.load_callback_states(trainer, cut["callbacks"])
        for config, state in zip(trainer.lr_scheduler_configs, cut["schedulers"], strict=False):
            config.scheduler.load_state_dict(state)
        for optimizer, rates in zip(trainer.optimizers, cut["rates"], strict=False):
            with contents.settings_in_place(optimizer):
                for group, rate in zip(optimizer.param_groups, rates, strict=False):
                    group.update({} if rate is None else {"lr": rate})

    def restore_progress(self) -> None:
        """Set the counters."""
        assert self._pending is not None
        for name, value in move_data_to_device(self._pending["progress"], self._trainer.strategy.root_device).items():
            setattr(self._trainer.fit_loop.progress, name, copy.copy(value))

    def show_final_metrics(self) -> None:
        """For a run that was over when it was saved: bring back the metrics that it ended with."""
        if ranks := self._pending["ranks"] if self._pending else []:
            self._trainer._metrics.load_state_dict(ranks[self._trainer.global_rank % len(ranks)]["metrics"])

    def saved_data(self, kind: str) -> dict[str, Any] | None:
        """This rank's saved state of the `"train"` or `"val"` data, while a point is pending."""
        ranks = self._pending["ranks"] if self._pending else []
        return ranks[self._trainer.global_rank % len(ranks)][kind] if ranks else None

    def take_up(self) -> None:
        """Go to the pending point. Training goes on straight after this, so nothing can shift the random state."""
        if self._pending is None:
            return
        trainer, point, progress = self._trainer, self._pending, self._trainer.fit_loop.progress
        strategy, module, ranks = trainer.strategy, trainer.lightning_module, point["ranks"]
        if trainer.is_global_zero:
            for logger, bookmark in zip(trainer.loggers, point["logs"], strict=False):
                logger.rewind(bookmark, also_elsewhere=self.is_newest)
        own = ranks[trainer.global_rank % len(ranks)] if ranks else None
        if own is not None and own.get("random_at_epoch_start"):
            self._at_epoch_start = RandomState.from_state_dict(own["random_at_epoch_start"])
        if progress.in_epoch:
            self._repeat_epoch_start()
        if own is not None:
            switches.set_switches(module, own.get("trainable", {}), own.get("modes", {}))
        changes = restore_positions(trainer, point)

        is_same = len(ranks) == trainer.world_size and point["data_ranks"] == strategy.data_ranks
        split = strategy.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        taken_over = [trainer.global_rank] if is_same else point["data_ranks"][split["rank"] :: split["num_replicas"]]
        inherited = [ranks[rank] for rank in taken_over]
        trainer._metrics.load_state_dict(*(rank["metrics"] for rank in inherited))
        load_metric_states(module, [rank["torchmetrics"] for rank in inherited])
        if own is not None and is_same and point["strategy"] == strategy.gradient_layout:
            strategy.load_gradients(module, own["gradients"])
            progress.window_absent = own["window_absent"]
        elif progress.window_batches:
            changes.append(
                f"the gradients of an unfinished accumulation window ({progress.window_batches} batches) are lost"
            )
            progress.empty_window()
        if own is not None and _is_inside_batch(own):
            lost = progress.window_batches and progress.window_absent == progress.window_batches
            changes.append(
                "it was saved inside a batch, which is run again with other random numbers"
                + (" and without the gradients accumulated before it" if lost else "")
            )
        if own is not None:
            RandomState.from_state_dict(own["random"]).restore(device=strategy.root_device)
        if changes:
            rank_zero_warn(f"This run cannot be exactly the one that was saved: {'; '.join(changes)}.")
        self._pending = None

    def _repeat_epoch_start(self) -> None:
        """Call `on_train_epoch_start` again for what it sets up, and undo its changes to what was just restored."""
        trainer = self._trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        groups = [(group, dict(group)) for optimizer in trainer.optimizers for group in optimizer.param_groups]
        states = [{parameter: dict(state) for parameter, state in each.state.items()} for each in trainer.optimizers]
        saved_schedulers = copy.deepcopy([scheduler.state_dict() for scheduler in schedulers])
        saved_callbacks = copy.deepcopy(contents.callback_states(trainer))
        has_user_hooks = any(not is_ours(listener) for listener in trainer._hooks.on_train_epoch_start)

        trainer.fit_loop.feed.set_epoch(trainer.current_epoch)
        if self._at_epoch_start is not None:
            self._at_epoch_start.restore(trainer.fit_loop.feed.generators, trainer.strategy.root_device)
        trainer._hooks.on_train_epoch_start()

        if not has_user_hooks:
            return
        for group, before in groups:
            group.update(before)
        for optimizer, state in zip(trainer.optimizers, states, strict=True):
            optimizer.state.update(state)
        for scheduler, state in zip(schedulers, saved_schedulers, strict=True):
            scheduler.load_state_dict(state)
        contents.load_callback_states(trainer, saved_callbacks)
        assert trainer.ckpt_path is not None
        with torch.no_grad():
            checkpoint = trainer._read_checkpoint(trainer.ckpt_path)
            # With weight averaging, `state_dict` is the average rather than the weights in training.
            checkpoint["state_dict"] = checkpoint.get("current_model_state", checkpoint["state_dict"])
            contents.restore_module(trainer, checkpoint, trainer.ckpt_path)


def _is_inside_batch(rank: dict[str, Any]) -> bool:
    return rank["train"] is not None and bool(rank["train"]["feeds"][0]["repeats"])
