"""Saving checkpoints during training, and keeping the best."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...errors import MisconfigurationException, MissingMetricError, without_passwords
from ...utils import storage
from ...utils.messages import rank_zero_info, rank_zero_warn, unknown_choice
from ...utils.secrets import with_password_of
from ...utils.storage import Path
from ..state.states import TrainerFn
from .callback import Checkpoint
from .checkpoint_names import NON_FINITE, default_folder, fill_in, folder_and_depth, link, without_detours
from .non_finite import non_finite_weights
from .run_queries import is_too_early_for, monitored

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer

_SCORES = ("best_model_score", "best_model_path", "current_score", "best_k_models", "kth_best_model_path", "kth_value")


class ModelCheckpoint(Checkpoint):
    """Saves checkpoints, and keeps the newest or those with the best value of a metric.

    A file is pruned only after its successor is whole, and only if this run wrote it into this folder. Weights that
    have become NaN or infinite replace no finite ones: they go to `non-finite.ckpt`.

    Args:
        dirpath: The folder or fsspec URL. The default is `checkpoints` in the first logger's folder.
        filename: A template such as `"{epoch}-{val_loss:.2f}"`. The default is `"{epoch}-{step}"`.
        monitor: The metric to rank checkpoints by. Without one, the newest is the best.
        verbose: Whether to report each decision.
        save_last: Whether `last.ckpt` follows the run too. With `"link"` it is a link where that is possible.
        save_top_k: How many checkpoints to keep: 0 for none, -1 for all.
        save_on_exception: Whether to save when an exception ends the run.
        save_weights_only: Whether to leave out all that resuming needs.
        mode: `"min"` or `"max"`: which way `monitor` is better.
        auto_insert_metric_name: Whether `{epoch}` becomes `epoch=3` rather than `3`.
        every_n_train_steps: Save after this many optimizer steps.
        train_time_interval: Save after this much time.
        every_n_epochs: Save after this many epochs. It is 1 unless one of the other two is given.
        save_on_train_epoch_end: Whether an epoch's save comes at its end rather than after each validation. By
            default it does, unless validation has another rhythm.
        enable_version_counter: Whether a name that is taken gets `-v1`, rather than being overwritten.
    """

    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    CHECKPOINT_NAME_LAST = "last"
    FILE_EXTENSION = ".ckpt"
    STARTING_VERSION = 1

    _non_finite_at_start: tuple[str, ...] = ()  # such as masks
    _non_finite_path = ""
    _has_finite_file = False

    def __init__(
        self,
        dirpath: Path | None = None,
        filename: str | None = None,
        monitor: str | None = None,
        verbose: bool = False,
        save_last: bool | str | None = None,
        save_top_k: int = 1,
        save_on_exception: bool = False,
        save_weights_only: bool = False,
        mode: str = "min",
        auto_insert_metric_name: bool = True,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        every_n_epochs: int | None = None,
        save_on_train_epoch_end: bool | None = None,
        enable_version_counter: bool = True,
    ) -> None:
        self._dirpath = None if dirpath is None else storage.absolute(dirpath)
        self._default_dirpath: str | None = None
        self.filename = filename
        self.auto_insert_metric_name = auto_insert_metric_name
        self.monitor = monitor
        self.mode = mode
        self.verbose = verbose
        self.save_last = save_last
        self.save_top_k = save_top_k
        self.save_on_exception = save_on_exception
        self.save_weights_only = save_weights_only
        has_trigger = (every_n_train_steps, train_time_interval, every_n_epochs) != (None, None, None)
        self._every_n_train_steps = every_n_train_steps or 0
        self._train_time_interval = train_time_interval
        self._every_n_epochs = (every_n_epochs or 0) if has_trigger else 1
        self._save_on_train_epoch_end = save_on_train_epoch_end
        self._enable_version_counter = enable_version_counter
        self._check_settings()
        self._last_time_checked = 0.0
        self._forget_files()

    def _forget_files(self) -> None:
        self.best_k_models: dict[str, Tensor] = {}
        self.best_model_path = self.kth_best_model_path = self.last_model_path = ""
        self.best_model_score: Tensor | None = None
        self.current_score: Tensor | None = None
        self.kth_value = torch.tensor(math.inf if self.mode == "min" else -math.inf)
        self._last_global_step_saved = 0
        self._waits_for_validation = False
        self._outdated: list[str] = []
        self._steps_written: dict[str, int] = {}
        self._non_finite_path = ""

    def _check_settings(self) -> None:
        if self.mode not in ("min", "max"):
            raise unknown_choice("ModelCheckpoint: mode", self.mode, ("min", "max"))
        if self.save_last not in (None, True, False, "link"):
            raise unknown_choice("ModelCheckpoint: save_last", self.save_last, (True, False, "link"))
        steps = self._every_n_train_steps
        epochs = self._every_n_epochs
        interval = self._train_time_interval
        counts = {"save_top_k": (self.save_top_k, -1), "every_n_train_steps": (steps, 0), "every_n_epochs": (epochs, 0)}
        for name, (value, least) in counts.items():
            if not isinstance(value, int | float) or value % 1 or value < least:
                raise MisconfigurationException(
                    f"ModelCheckpoint: {name}={value!r} is not valid. Give a whole number from {least}."
                )
        if not isinstance(interval, timedelta | None):
            raise MisconfigurationException(f"ModelCheckpoint: train_time_interval={interval!r} must be a timedelta.")
        if bool(steps) + bool(epochs) + (interval is not None) > 1:
            raise MisconfigurationException(
                f"ModelCheckpoint got every_n_train_steps={steps}, every_n_epochs={epochs} and train_time_interval="
                f"{interval}, but follows only one. Use one ModelCheckpoint for each."
            )
        if self.monitor is None and self.save_top_k > 1:
            raise MisconfigurationException(
                f"ModelCheckpoint(save_top_k={self.save_top_k}) needs a metric to rank by. Pass monitor='val_loss', "
                "or monitor='step' and mode='max' to keep the newest."
            )

    # Settings and state

    @property
    def dirpath(self) -> str | None:
        """The folder that checkpoints go to. A default one is known from the start of a run."""
        return self._dirpath or self._default_dirpath

    @dirpath.setter
    def dirpath(self, path: Path | None) -> None:
        self._dirpath = None if path is None else storage.absolute(path)

    @property
    def has_own_dirpath(self) -> bool:
        """Whether the user named the folder."""
        return self._dirpath is not None

    @property
    def every_n_epochs(self) -> int:
        """The epochs between two saves, or 0 if something else triggers them."""
        return self._every_n_epochs

    @property
    def state_key(self) -> str:
        return self._generate_state_key(
            monitor=self.monitor,
            mode=self.mode,
            every_n_train_steps=self._every_n_train_steps,
            every_n_epochs=self._every_n_epochs,
            train_time_interval=self._train_time_interval,
        )

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("monitor", "dirpath", "last_model_path", *_SCORES)} | {
            # A list without an end is kept as numbers, as each tensor is a record of its own in the file.
            "best_k_models": {path: float(score) for path, score in self.best_k_models.items()}
            if self.save_top_k == -1
            else dict(self.best_k_models),
            "last_saved_step": self._last_global_step_saved,
            "waits_for_validation": self._waits_for_validation,
            "outdated": list(self._outdated),
        }
        return _with_paths(state, without_passwords)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = _with_paths(state_dict, partial(with_password_of, self.dirpath))
        for name in {"last_model_path", *_SCORES} & state_dict.keys():
            setattr(self, name, state_dict[name])
        dtype = getattr(self.best_model_score, "dtype", None)
        self.best_k_models = {path: torch.as_tensor(score, dtype=dtype) for path, score in self.best_k_models.items()}
        self._last_global_step_saved = state_dict.get("last_saved_step", 0)
        self._waits_for_validation = state_dict.get("waits_for_validation", False)
        self._outdated = list(state_dict.get("outdated", ()))

    def to_yaml(self, filepath: Path | None = None) -> None:
        """Write the kept checkpoints and their scores, by default to `best_k_models.yaml` beside them."""
        import yaml

        scores = {without_passwords(path): score.item() for path, score in self.best_k_models.items()}
        with storage.atomic_write(filepath or os.path.join(self.dirpath or "", "best_k_models.yaml")) as file:
            file.write(yaml.safe_dump(scores).encode())

    # When to save

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._dirpath, self._default_dirpath = trainer.strategy.ranks.on_rank_zero(
            partial(self._settle_folder, trainer)
        )
        if self.save_last == "link" and not storage.is_local(self._folder):
            raise MisconfigurationException(f"save_last='link' needs a local folder, not {self.dirpath}. Use True.")

    def _settle_folder(self, trainer: Trainer) -> tuple[str | None, str | None]:
        """Rank zero's counts. Another's may have a later time in its name, or be absent."""
        return self._dirpath, default_folder(trainer) if self.dirpath is None else self._default_dirpath

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_served = self._last_global_step_saved or self._steps_written
        if has_served and not trainer.global_step and trainer.ckpt_path is None:
            self._forget_files()  # they are another Trainer's
        elif not trainer.global_step:
            self._last_global_step_saved = 0
        self._last_time_checked = time.monotonic()
        self._steps_written = {}
        self._non_finite_at_start = tuple(non_finite_weights(pl_module))
        self._has_finite_file = bool(self.best_model_path or self.last_model_path or self._outdated)
        trainer.strategy.ranks.on_rank_zero(lambda: list(map(storage.remove_abandoned_writes, self._folders)))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._train_time_interval is not None:
            elapsed = time.monotonic() - self._last_time_checked
            is_due = trainer._current_run.agreement.is_time(elapsed >= self._train_time_interval.total_seconds())
        elif self._every_n_train_steps:
            every = self._every_n_train_steps
            before = trainer.fit_loop.progress.step_before_batch
            is_due = (
                trainer.global_step % every == 0 or trainer.global_step // every > before // every
            )  # several a batch
        else:
            return
        if not is_due or self._should_skip_saving_checkpoint(trainer):
            return
        self._last_time_checked = time.monotonic()
        # The score from before that validation would be of older weights.
        self._waits_for_validation = self.monitor is not None and trainer.fit_loop.validation.is_due()
        if not self._waits_for_validation:
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_due = self._waits_for_validation or not self._should_save_on_train_epoch_end(trainer)
        if is_due and not self._should_skip_saving_checkpoint(trainer):
            was_waiting = self._waits_for_validation
            self._waits_for_validation = False
            self._save(trainer, ranks=was_waiting or self._is_saving_epoch(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._should_save_on_train_epoch_end(trainer) and not self._should_skip_saving_checkpoint(trainer):
            self._save(trainer, ranks=self._is_saving_epoch(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.fast_dev_run:
            is_due = self.save_last and self._steps_written.get(self.last_model_path) != trainer.global_step
            if is_due and not self._sets_aside(trainer):
                self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))
            self._prune(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release_claims()
        was_preempted = trainer._current_run.agreement.signal is not None
        if was_preempted or not self._should_save_on_exception(trainer):
            return
        if not trainer.strategy.ranks.all_arrive(f"exception/{self.state_key}", seconds=2):
            rank_zero_warn("Only some ranks raised the exception, so no checkpoint could be saved for it.")
            return
        if self._sets_aside(trainer):
            return
        candidates = self._monitor_candidates(trainer)
        self._save_checkpoint(trainer, path := self._free_path(trainer, candidates))
        self._save_last_checkpoint(trainer, candidates)
        self._release_claims(trainer)
        rank_zero_info(f"Saved {path} after {type(exception).__name__}.")

    def save_interrupted(self, trainer: Trainer) -> str:
        """Save a checkpoint that resumes at this very step, and return its path."""
        if self._sets_aside(trainer):
            return self._non_finite_path
        if self.save_last and not self.save_weights_only:
            path = self.last_model_path = self._last_path(trainer, self._monitor_candidates(trainer))
        else:
            endings = itertools.chain([""], (f"-v{version}" for version in itertools.count(self.STARTING_VERSION)))
            paths = (os.path.join(self._folder, f"interrupted{ending}{self.FILE_EXTENSION}") for ending in endings)
            own = {*self._outdated, trainer.ckpt_path}
            path = trainer.strategy.ranks.on_rank_zero(
                lambda: next(each for each in paths if each in own or self._claim(each))
            )
            if not self.save_weights_only and path not in self._outdated:
                self._outdated.append(path)  # from the next save on
        trainer.save_checkpoint(path, weights_only=False)
        self._release_claims(trainer)
        return path

    def _should_save_on_exception(self, trainer: Trainer) -> bool:
        return self.save_on_exception and not self._should_skip_saving_checkpoint(trainer)

    def _is_saving_epoch(self, trainer: Trainer) -> bool:
        return bool(self._every_n_epochs) and (trainer.current_epoch + 1) % self._every_n_epochs == 0

    def _should_save_on_train_epoch_end(self, trainer: Trainer) -> bool:
        chosen = self._save_on_train_epoch_end
        if chosen is None:
            return trainer.fit_loop.validation.keeps_epoch_rhythm
        return chosen

    def _should_skip_saving_checkpoint(self, trainer: Trainer) -> bool:
        is_training = trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking
        return not is_training or bool(trainer.fast_dev_run) or self._last_global_step_saved == trainer.global_step

    # What to keep

    def _save(self, trainer: Trainer, ranks: bool = True) -> None:
        """Write `last.ckpt` and, if this moment `ranks` among the best, a file of its own. Then prune."""
        if (self.save_last or (ranks and self.save_top_k)) and self._sets_aside(trainer):
            return
        candidates = self._monitor_candidates(trainer)
        if self.save_last:
            self.last_model_path = self._last_path(trainer, candidates)
        try:
            if ranks:
                self._last_global_step_saved = trainer.global_step
                self._save_topk_checkpoint(trainer, candidates)
        except MissingMetricError:
            self._save_last_checkpoint(trainer, candidates)
            raise
        self._save_last_checkpoint(trainer, candidates)
        self._prune(trainer)

    def _sets_aside(self, trainer: Trainer) -> bool:
        """Whether the weights are not finite and must leave the files as they are. They then get one of their own."""
        own = [name for name in non_finite_weights(trainer.lightning_module) if name not in self._non_finite_at_start]
        spoiled = [name for names in trainer.strategy.ranks.all_gather_object(own[:1]) for name in names]
        if not spoiled:
            self._has_finite_file = True
            return False
        if not self._has_finite_file:
            rank_zero_warn(f"{spoiled[0]} has NaN or infinite values, and no checkpoint has been saved before that.")
            return False
        if not self._non_finite_path:
            self._non_finite_path = self._free_path(trainer, {}, NON_FINITE)
            rank_zero_warn(
                f"At step {trainer.global_step}, {spoiled[0]} has NaN or infinite values. The checkpoints from before "
                f"that stay, and such weights are saved only to {self._non_finite_path}."
            )
        if self._steps_written.get(self._non_finite_path) != trainer.global_step:
            trainer.save_checkpoint(self._non_finite_path, self.save_weights_only)
            self._steps_written[self._non_finite_path] = trainer.global_step
            self._release_claims(trainer)
        return True

    def _monitor_candidates(self, trainer: Trainer) -> dict[str, Tensor]:
        counters = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        logged = dict(trainer.callback_metrics)
        return logged | {name: torch.as_tensor(logged.get(name, count)).long() for name, count in counters.items()}

    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        if self.save_top_k == 0:
            return
        if self.monitor is None:
            self._save_none_monitor_checkpoint(trainer, monitor_candidates)
        else:
            self._save_monitor_checkpoint(trainer, monitor_candidates)

    def _save_none_monitor_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        previous = self.best_model_path
        self.best_model_path = self._free_path(trainer, monitor_candidates, replaces=previous)
        if previous and self.save_top_k == 1:
            self._outdate(trainer, previous, self.best_model_path)
        self._save_checkpoint(trainer, self.best_model_path)

    def _save_monitor_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        assert self.monitor is not None
        if self.monitor in ("epoch", "step"):
            current: Tensor | None = monitor_candidates[self.monitor]
        elif is_too_early_for(trainer, self.monitor):
            return
        else:
            current = monitored(trainer, self.monitor, self)
        if current is not None and self.check_monitor_top_k(trainer, current):
            self._update_best_and_save(current, trainer, monitor_candidates)
        elif self.verbose:
            rank_zero_info(f"Step {trainer.global_step}: {self.monitor} is not among the best {self.save_top_k}.")

    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        """Whether a checkpoint with this score would be kept."""
        if current is None:
            return False
        has_room = self.save_top_k == -1 or len(self.best_k_models) < self.save_top_k
        return has_room or self._badness(current) < self._badness(self.kth_value)

    def _badness(self, score: Tensor) -> float:
        if score.isnan():
            return math.inf
        return float(score if self.mode == "min" else -score)

    def _update_best_and_save(self, current: Tensor, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        kept = self.best_k_models
        dropped = None
        if 0 < self.save_top_k <= len(kept):
            dropped = self.kth_best_model_path
            del kept[dropped]
        path = self._free_path(trainer, monitor_candidates, replaces=dropped)
        if dropped is not None:
            self._outdate(trainer, dropped, path)
        worst_possible = torch.tensor(math.inf if self.mode == "min" else -math.inf)
        extremes = {self.best_model_path, self.kth_best_model_path}
        is_only_longer = self.save_top_k == -1 and path not in kept and extremes <= kept.keys()
        rivals = [self.best_model_path, self.kth_best_model_path, path] if is_only_longer else kept
        self.current_score = worst_possible if current.isnan() else current
        kept[path] = self.current_score.cpu() if self.save_top_k == -1 else self.current_score  # each save reads all
        self.kth_best_model_path = max(rivals, key=lambda each: self._badness(kept[each]))
        self.best_model_path = min(rivals, key=lambda each: self._badness(kept[each]))
        self.kth_value, self.best_model_score = kept[self.kth_best_model_path], kept[self.best_model_path]
        if self.verbose:
            rank_zero_info(f"Step {trainer.global_step}: {self.monitor} is {current:.5g}, so {path} is saved.")
        self._save_checkpoint(trainer, path)

    def _save_last_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        if not self.save_last:
            return
        path = self.last_model_path = self._last_path(trainer, monitor_candidates)
        twins = [each for each, step in self._steps_written.items() if step == trainer.global_step and each != path]
        if self.save_last != "link" or not twins:
            self._save_checkpoint(trainer, path)
            return
        self._steps_written[path] = trainer.global_step
        after_writes = trainer.strategy.checkpoint_io.after_writes
        trainer.strategy.ranks.on_rank_zero(partial(after_writes, partial(link, path, twins[-1])))

    def _outdate(self, trainer: Trainer, previous: str, current: str) -> None:
        if self._should_remove_checkpoint(trainer, previous, current):
            self._outdated.append(previous)

    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        """Whether `previous` may go once `current` is whole. Other folders' files and `ckpt_path` stay in any case."""
        return previous != current

    def _prune(self, trainer: Trainer) -> None:
        self._release_claims(trainer)
        kept = {self.best_model_path, self.last_model_path, *self.best_k_models}
        if trainer.ckpt_path is not None and not (trainer.fit_loop.resume_point.is_newest and self._steps_written):
            kept.add(storage.absolute(trainer.ckpt_path))
        outdated = self._outdated
        self._outdated = []
        for path in outdated:
            if not self._steps_written and path in kept:
                self._outdated.append(path)
            elif path not in kept and self._is_in_own_folder(path):
                self._remove_checkpoint(trainer, path)

    # Files

    @property
    def _folder(self) -> str:
        return self.dirpath or ""

    @property
    def _folders(self) -> set[str]:
        """A name can lead into another folder."""
        return {
            folder_and_depth(self._folder, name)[0] for name in ("", self.filename or "", self.CHECKPOINT_NAME_LAST)
        }

    def _is_in_own_folder(self, path: str) -> bool:
        folder, depth = folder_and_depth(self._folder, self.filename or "")
        is_where_named = path.startswith(inside := os.path.join(folder, "")) and path[len(inside) :].count("/") <= depth
        return is_where_named or path.startswith(os.path.join(self._folder, ""))

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None, ver: int | None = None, prefix: str | None = None
    ) -> str:
        """The path of a checkpoint with these metrics."""
        template = filename or self.filename or f"{{epoch}}{self.CHECKPOINT_JOIN_CHAR}{{step}}"
        name = fill_in(template, metrics, self.CHECKPOINT_EQUALS_CHAR if self.auto_insert_metric_name else None)
        parts = filter(None, (prefix, name, None if ver is None else f"v{ver}"))
        return without_detours(os.path.join(self._folder, self.CHECKPOINT_JOIN_CHAR.join(parts) + self.FILE_EXTENSION))

    def file_exists(self, filepath: Path, trainer: Trainer) -> bool:
        """Whether rank zero sees the file. Every rank has to call this."""
        return trainer.strategy.ranks.on_rank_zero(partial(storage.exists, filepath))

    def _free_path(
        self, trainer: Trainer, metrics: Mapping[str, Any], filename: str | None = None, replaces: str | None = None
    ) -> str:
        def is_free(path: str) -> bool:
            if path == replaces or not self._enable_version_counter:
                return True
            return path not in self.best_k_models and path not in self._steps_written and self._claim(path)

        versions = itertools.chain([None], itertools.count(self.STARTING_VERSION))
        paths = (self.format_checkpoint_name(metrics, filename, version) for version in versions)
        return trainer.strategy.ranks.on_rank_zero(lambda: next(filter(is_free, paths)))

    @cached_property
    def _claims(self) -> dict[str, bool]:
        return {}

    def _claim(self, path: str) -> bool:
        """Keep a free name from other runs in this folder until the file is there."""
        if is_ours := storage.claim(path):
            self._claims[path] = True
        return is_ours

    def _release_claims(self, once_written_by: Trainer | None = None) -> None:
        def release(paths: tuple[str, ...] = tuple(self._claims)) -> None:
            for path in paths:
                if self._claims.pop(path, False):  # only now, as after a failed write this is not reached
                    storage.release(path)

        if self._claims and once_written_by is not None:
            once_written_by.strategy.checkpoint_io.after_writes(release)
        else:
            release()

    def _last_path(self, trainer: Trainer, metrics: Mapping[str, Any]) -> str:
        path = self._free_path(trainer, metrics, self.CHECKPOINT_NAME_LAST, replaces=self.last_model_path)
        if self.last_model_path not in ("", path):  # the name holds a metric
            self._outdate(trainer, self.last_model_path, path)
        return path

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        trainer.save_checkpoint(filepath, self.save_weights_only)
        self._steps_written[filepath] = trainer.global_step
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                trainer.strategy.checkpoint_io.after_writes(partial(logger.after_save_checkpoint, self))

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self._steps_written.pop(filepath, None)
        trainer.strategy.remove_checkpoint(filepath)


def _with_paths(state: dict[str, Any], convert: Callable[[str], str]) -> dict[str, Any]:
    """A `ModelCheckpoint`'s state with each of its paths converted."""
    state = dict(state)
    for name in ("dirpath", "last_model_path", "best_model_path", "kth_best_model_path"):
        if isinstance(state.get(name), str):
            state[name] = convert(state[name])
    if "best_k_models" in state:
        state["best_k_models"] = {convert(path): score for path, score in state["best_k_models"].items()}
    if "outdated" in state:
        state["outdated"] = [convert(path) for path in state["outdated"]]
    return state
