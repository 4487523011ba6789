"""Giving each call of `fit` its identity, from the job and from the runs that this process has made before."""

import hashlib
import os
import re
import secrets
import sys
import weakref
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

from ...errors import MisconfigurationException
from ...loggers.values import as_dict
from ...plugins.environments import SLURMEnvironment
from ...utils import storage
from ...utils.secrets import without_secrets
from ...utils.storage import Path
from ..callbacks.early_stopping import EarlyStopping, EarlyStoppingReason
from ..callbacks.model_checkpoint import ModelCheckpoint
from ..run.run import Run
from ..state.identity import Identity, is_any_raised


@dataclass
class _Fit:
    module: weakref.ref[Any]
    experiment: str
    limits: tuple[int | None, int]
    fold: int = 0
    has_finished: bool = False

    def leaves_nothing_for(self, later: "_Fit") -> bool:
        """Whether another module would find this run over, if it went on from here."""
        is_other = self.module() is not later.module()
        return self.has_finished and is_other and not is_any_raised(self.limits, later.limits)


_fits_in_job: Counter[tuple[int | None, int]] = Counter()
_latest_in_place: dict[tuple[str | None, ...], _Fit] = {}
_latest_of_trainer: weakref.WeakKeyDictionary[Run, _Fit] = weakref.WeakKeyDictionary()


def of_this_job() -> Identity:
    """The part of an identity that the process was started with."""
    command = hashlib.sha256(os.fsencode("\0".join(sys.argv))).hexdigest()[:16]
    task = os.environ.get("SLURM_ARRAY_TASK_ID")
    requeues = SLURMEnvironment.restart_count()
    return Identity(task=task, job=SLURMEnvironment.job_id(), requeues=requeues, command=command)


@contextmanager
def identified(run: Run, ckpt_path: Path | None) -> Iterator[None]:
    """Around one `fit`, in the process that called it: set `run.identity`, and note how the run ends."""
    settings = run.settings
    job = of_this_job()
    experiment = experiment_of(run)
    this = _Fit(weakref.ref(run.module), experiment, (settings.max_epochs, settings.max_steps))
    own = _latest_of_trainer.get(run)
    place = _place(run)
    if before := _latest_in_place.get(place):
        is_like = own is None and ckpt_path == "last" and before.experiment == experiment
        this.fold = before.fold + (is_like and before.leaves_nothing_for(this))
    is_over = run.progress.global_step and _is_over(run)
    if own and ckpt_path in (None, "last") and is_over and own.leaves_nothing_for(this):
        raise MisconfigurationException(
            f"fit got a new {type(run.module).__name__}, but this Trainer has finished a run at step "
            f"{run.progress.global_step}, so it would not train it. Build a new Trainer for each module."
        )
    _latest_in_place[place] = _latest_of_trainer[run] = this
    count = _fits_in_job[job.job, job.requeues]
    run.identity = replace(job, token=secrets.token_hex(8), fold=this.fold, fit=count, experiment=experiment)
    _fits_in_job[job.job, job.requeues] += 1
    yield
    this.has_finished = _is_over(run)


def experiment_of(run: Run) -> str:
    """A digest of the classes and hyperparameters of the module and the data module."""
    owners = [each for each in (run.module, run.settings.datamodule) if each is not None]
    text = ""
    for owner in owners:
        settings = {key: described(value) for key, value in settings_in(owner.hparams).items()}
        text += repr((type(owner).__qualname__, settings))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def settings_in(hparams: Any) -> dict[str, Any]:
    """Nested configs as one dict without secrets."""
    return _flattened(without_secrets(hparams))


def _flattened(config: Any) -> dict[str, Any]:
    settings = {}
    for key, value in as_dict(config).items():
        if isinstance(value, Mapping | Namespace) or (is_dataclass(value) and not isinstance(value, type)):
            settings.update({f"{key}/{name}": each for name, each in _flattened(value).items()})
            continue
        settings[str(key)] = value
        kind: Any = type(value)
        if kind.__repr__ is object.__repr__:  # as for a config class of the user's, whose text is only its name
            for name, each in getattr(value, "__dict__", {}).items():
                if isinstance(each, int | float | str) and not name.startswith("_"):
                    settings[f"{key}/{name}"] = each
    return settings


def _place(run: Run) -> tuple[str | None, ...]:
    """Stands for the folders in which `"last"` looks."""
    settings = run.settings
    named = [each.dirpath for each in settings.callbacks if isinstance(each, ModelCheckpoint) and each.has_own_dirpath]
    root = next((logger.root_dir for logger in settings.loggers[:1]), None) or settings.default_root_dir
    return storage.absolute(root), *named


def _is_over(run: Run) -> bool:
    """A run that was only asked to stop is not: it goes on when it is resumed."""
    settings = run.settings
    progress = run.progress
    reasons = {each.stopping_reason for each in settings.callbacks if isinstance(each, EarlyStopping)}
    is_past_last_epoch = settings.max_epochs is not None and 0 <= settings.max_epochs <= progress.epoch
    has_ended = 0 <= settings.max_steps <= progress.global_step or (is_past_last_epoch and not progress.was_cut_short)
    return not settings.fast_dev_run and (has_ended or bool(reasons - {EarlyStoppingReason.NOT_STOPPED}))


def described(value: Any) -> str:
    """A hyperparameter as text that is the same in every process."""
    return re.sub(
        r" at 0x[0-9a-f]+", "", repr(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)
    )
