"""Going to the point that a saved run had reached."""

import copy
from contextlib import nullcontext
from typing import Any

import torch

from ...plugins.transfer import move_data_to_device
from ...utils.messages import rank_zero_warn, serves_lightning
from ...utils.random_state import RandomState, generators_in, isolate_rng
from ..run.hooks import is_ours
from ..run.run import Run
from ..state.format import OWN_KEY
from . import contents, switches
from .lightning_format import progress_from
from .metric_states import load_metric_states
from .point import ResumePoint, is_inside_batch
from .positions import restore_positions
from .sharing import load_own_buffers
from .unfinished_window import back_to_first_batch, has_same_ranks, usable_gradients, window_of_rank

__all__ = ["ResumePoint", "SavedRun"]


class SavedRun:
    """The point in a checkpoint, between loading that and training on."""

    def __init__(
        self, run: Run, resume_point: ResumePoint, checkpoint: dict[str, Any], untouched: dict[str, Any]
    ) -> None:
        """`untouched` is the checkpoint as it was before the hooks that may change it."""
        self._run = run
        self._resume_point = resume_point
        self._has_same_scale = contents.has_same_scale(run, checkpoint)
        point = checkpoint.get(OWN_KEY, {}).get("resume")
        if point is None or "loops" not in checkpoint:  # users drop that entry to start the counters over
            progress = progress_from(checkpoint).state_dict()
            point = {"progress": progress, "cut": None, "logs": [], "strategy": None, "data_ranks": [], "ranks": []}
        self._last_point: dict[str, Any] = point
        self._point: dict[str, Any] = point.get("cut") or point
        resume_point.frozen = self._point
        self._checkpoint = untouched if self._point["progress"]["in_epoch"] or self._point is not point else {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_checkpoint": {}}

    @property
    def _own(self) -> dict[str, Any] | None:
        """This rank's state, or under more ranks than before another's."""
        ranks: list[dict[str, Any]] = self._point["ranks"]
        if ranks:
            return ranks[self._run.strategy.global_rank % len(ranks)]
        return None

    def data(self, kind: str) -> dict[str, Any] | None:
        """This rank's saved state of the `"train"` or `"val"` data."""
        return self._own and self._own[kind]

    def restore_progress(self) -> None:
        """Set the counters."""
        self._run.progress.load_state_dict(move_data_to_device(self._point["progress"], self._run.strategy.root_device))

    def settle_cut(self, goes_on: bool) -> None:
        """For a run that a limit cut short: go on from the cut, or with the same limit finish what came after it."""
        run = self._run
        cut = self._point
        if cut is self._last_point:
            return
        if not goes_on:
            self._point = self._resume_point.frozen = self._last_point
            self._resume_point.cut = cut
            self.restore_progress()
            return
        contents.load_callback_states(run, cut["callbacks"])
        contents.load_scheduler_states(run, cut["schedulers"], str(run.ckpt_path))
        if len(cut["rates"]) != len(run.optimizers):  # the rates do not say whose they are
            return
        for optimizer, rates in zip(run.optimizers, cut["rates"], strict=True):
            with contents.settings_in_place(optimizer):
                for group, rate in zip(optimizer.param_groups, rates, strict=False):
                    group.update({} if rate is None else {"lr": rate})

    def show_final_metrics(self) -> None:
        """For a run that was over when it was saved: bring back the metrics that it ended with."""
        self._checkpoint = {}
        if self._own is not None:
            self._run.metrics.load_state_dict(self._own["metrics"])

    def take_up(self) -> None:
        """Go to the point. Training has to go on straight after this."""
        # Lightning's checkpoints hold no random state, so its programs seed each `fit`. Where one extends a finished
        # run under another seed, that seed counts.
        seeds = self._point.get("finished_with_seeds")
        with isolate_rng() if seeds and torch.initial_seed() not in seeds and serves_lightning() else nullcontext():
            changes = self._restore()
        if changes:
            rank_zero_warn(f"This run cannot be exactly the one that was saved: {'; '.join(changes)}.")
        self._resume_point.frozen = None

    def _restore(self) -> list[str]:
        """Returns what could not be put back, as phrases for a warning."""
        run = self._run
        point = self._point
        own = self._own
        progress = self._run.progress
        strategy = run.strategy
        module = run.module
        ranks = point["ranks"]
        if strategy.is_global_zero:
            for logger, bookmark in zip(run.settings.loggers, point["logs"], strict=False):
                logger.rewind(bookmark, also_elsewhere=self._resume_point.is_newest)
        if own is not None and own.get("random_at_epoch_start"):
            self._resume_point.at_epoch_start = RandomState.from_state_dict(own["random_at_epoch_start"])
        if progress.in_epoch:  # first, as the hook may change the data, and all that follows undoes its other effects
            self._repeat_epoch_start()
        if own is not None:
            switches.set_switches(module, own.get("trainable", {}), own.get("modes", {}))
        gradients = usable_gradients(run, point, self._has_same_scale)
        repeated = progress.window.batches if gradients is None else 0
        if repeated:
            point = self._point = back_to_first_batch(run, point)
        changes = restore_positions(run, point, self.data("train"), self.data("val"))

        is_same = has_same_ranks(run, point)
        split = strategy.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        if is_same:
            taken_over = [strategy.global_rank]
        else:
            taken_over = point["data_ranks"][split["rank"] :: split["num_replicas"]]
        run.metrics.load_state_dict(*(ranks[rank]["metrics"] for rank in taken_over))
        load_metric_states(module, [ranks[rank]["torchmetrics"] for rank in taken_over])
        if own is not None and (is_same or not ranks[1:]):
            strategy.load_state_dict(own.get("strategy", {}))
            strategy.placed.padding_findings.load_state_dict(own.get("padding", {}))
            if own.get("clipped_norm") is not None:
                strategy.placed.clipped_norm = own["clipped_norm"].to(strategy.root_device, copy=True)
        if own is not None and is_same:
            load_own_buffers(module, own.get("buffers", {}))
        if own is not None and gradients is not None:
            strategy.placed.load_gradients(gradients)
            if None not in (own.get("host_state"), strategy.placed.sync.host_state):
                strategy.placed.sync.host_state = own["host_state"]
            progress.window = window_of_rank(run, point, own)
        if repeated:
            changes.append(f"its accumulation window starts again, so hooks and metrics see {repeated} batches twice")
        if own is not None and is_inside_batch(own):
            changes.append("it was saved inside a batch, which is run again with other random numbers")
        if own is not None:
            generators = generators_in(*module.modules()) if is_same else []  # each rank may have seeded its own
            RandomState.from_state_dict(own["random"]).restore(generators, strategy.root_device)
        return changes

    def _repeat_epoch_start(self) -> None:
        """Call `on_train_epoch_start` again for what it sets up, and undo its changes to what was just restored."""
        run = self._run
        schedulers = [config.scheduler for config in run.scheduler_configs]
        groups = [(group, dict(group)) for optimizer in run.optimizers for group in optimizer.param_groups]
        states = [{parameter: dict(state) for parameter, state in each.state.items()} for each in run.optimizers]
        saved_schedulers = copy.deepcopy([scheduler.state_dict() for scheduler in schedulers])
        saved_callbacks = copy.deepcopy(contents.callback_states(run))
        has_user_hooks = any(not is_ours(listener) for listener in run.hooks.on_train_epoch_start)

        run.train_feed.set_epoch(run.progress.epoch)
        if (random_state := self._resume_point.at_epoch_start) is not None:
            random_state.restore(run.train_feed.generators, run.strategy.root_device)
        run.hooks.on_train_epoch_start()

        if not has_user_hooks:
            return
        for group, before in groups:
            group.update(before)
        for optimizer, state in zip(run.optimizers, states, strict=True):
            optimizer.state.update(state)
        for scheduler, state in zip(schedulers, saved_schedulers, strict=True):
            scheduler.load_state_dict(state)
        contents.load_callback_states(run, saved_callbacks)
        assert run.ckpt_path is not None
        with torch.no_grad():
            checkpoint = self._checkpoint
            # With weight averaging, `state_dict` is the average rather than the weights in training.
            checkpoint["state_dict"] = checkpoint.get("current_model_state", checkpoint["state_dict"])
            contents.restore_module(run, checkpoint, run.ckpt_path)
