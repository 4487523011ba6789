"""Finding the checkpoint that `ckpt_path` stands for."""

import os
import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ...errors import CheckpointError, DamagedCheckpointError, MisconfigurationException
from ...loggers.values import as_dict
from ...utils import storage
from ...utils.helpers import is_picklable
from ...utils.messages import rank_zero_info, rank_zero_warn
from ...utils.secrets import with_password_of
from ...utils.storage import Path
from ..callbacks.checkpoint_names import NON_FINITE, default_folder, folder_and_depth, requeue_checkpoints
from ..callbacks.model_checkpoint import ModelCheckpoint
from ..checkpoints.contents import read
from ..run.run import Run
from ..state.format import OWN_KEY, STAMP_PREFIX
from ..state.identity import Identity
from ..state.states import TrainerFn
from .identify import described, experiment_of, of_this_job, settings_in

Found = tuple[str, dict[str, Any]]

# Hyperparameters that say how long and where a run goes on, as when a script saves all its arguments.
_OF_ONE_START = re.compile(
    r"((max|min|num|n|total|train|num_train)_)?epochs|(max|min|total|train|max_train)_steps|max_time"
    r"|resume(_.*)?|(ckpt|checkpoint)(_path)?|(num_)?(workers|devices|gpus|nodes)|accelerator|strategy"
    r"|(local|global|node)_rank|world_size|master_(addr|port)|pin_memory|persistent_workers|prefetch_factor"
)


class _Candidate(NamedTuple):
    path: str
    saved_at: float
    identity: Identity


def find_checkpoint(run: Run, ckpt_path: Path | None) -> Found | None:
    """The path and the contents of what a call has to load, if anything."""
    strategy = run.strategy
    trains = run.settings.state.fn == TrainerFn.FITTING
    if trains and run.identity.requeues and not run.settings.fast_dev_run:  # it has come further than `ckpt_path`
        earlier = strategy.ranks.on_rank_zero(lambda: _before_requeue(run.identity, _candidates(run)))
        if found := _first_whole(run, earlier, must_resume=True):
            return found
        rank_zero_info("This job was requeued, but has saved nothing for this call of fit.")
    if ckpt_path is None:
        return None
    if ckpt_path == "best":
        path = _best_path(run)
        return path, read(run, path)
    if ckpt_path not in ("last", "hpc"):
        return os.fspath(ckpt_path), read(run, ckpt_path)
    found = _newest(run, must_resume=trains, with_requeue_files=ckpt_path == "hpc")
    if found is None and ckpt_path == "hpc":
        raise _NothingSaved(
            f"ckpt_path='hpc' found no checkpoint in {[*_folders(run), run.settings.default_root_dir]}. To start "
            "fresh when there is none, pass ckpt_path='last'."
        )
    if found is None and not trains and not run.settings.fast_dev_run:
        raise _NothingSaved(
            f"ckpt_path='last' found no checkpoint in {_folders(run)}. Pass a checkpoint's path, or leave ckpt_path "
            "out to use the module as it is."
        )
    if found is None and trains:
        rank_zero_info(f"ckpt_path='last' found no checkpoint in {_folders(run)}, so training starts fresh.")
    return found


class _NothingSaved(MisconfigurationException, ValueError):
    """Also a `ValueError`, as for any argument that cannot be served."""


def _savers(run: Run) -> list[ModelCheckpoint]:
    return [callback for callback in run.settings.callbacks if isinstance(callback, ModelCheckpoint)]


def _best_path(run: Run) -> str:
    savers = _savers(run)
    if not savers or run.settings.fast_dev_run:
        raise MisconfigurationException(
            "ckpt_path='best' needs a ModelCheckpoint that saves, but checkpointing is off. Pass a checkpoint's path, "
            "or pass the module to use it as it is."
        )
    saver = next((saver for saver in savers if saver.monitor), savers[0])
    path = saver.best_model_path
    if not path and (found := _newest(run, must_resume=True)):  # an earlier process trained
        path = found[1].get("callbacks", {}).get(saver.state_key, {}).get("best_model_path", "")
        path = with_password_of(saver.dirpath, path)
    if not path:
        raise MisconfigurationException(
            f"ckpt_path='best', but no best checkpoint has been saved in {_folders(run)}. Run fit first with a "
            "ModelCheckpoint whose save_top_k is not 0, or pass a checkpoint's path."
        )
    return path


def _folders(run: Run) -> list[str]:
    return list(dict.fromkeys(saver.dirpath for saver in _savers(run) or [_default_saver(run)] if saver.dirpath))


def _default_saver(run: Run) -> ModelCheckpoint:
    saver = ModelCheckpoint()
    saver._default_dirpath = default_folder(run.settings)
    return saver


def _candidates(run: Run, with_requeue_files: bool = True) -> list[_Candidate]:
    """Each checkpoint in the run's folders and those of its earlier versions, newest first."""
    found = requeue_checkpoints(run.settings) if with_requeue_files else []
    for saver in _savers(run) or [_default_saver(run)]:
        assert saver.dirpath is not None
        for dirpath in [saver.dirpath] if saver.has_own_dirpath else _in_all_versions(saver.dirpath):
            for template in dict.fromkeys(("", saver.filename or "", saver.CHECKPOINT_NAME_LAST)):
                found += _checkpoints_in(*folder_and_depth(dirpath, template), saver.FILE_EXTENSION)
    candidates = (_Candidate(path, *_time_and_identity(path)) for path in dict.fromkeys(found))
    return sorted(candidates, key=lambda each: each.saved_at, reverse=True)


def _before_requeue(own: Identity, candidates: list[_Candidate]) -> list[_Candidate]:
    """Those that this very call of `fit` saved in an earlier start of the job."""
    of_job = [each for each in candidates if (each.identity.job, each.identity.fit) == (own.job, own.fit)]
    if same := [each for each in of_job if each.identity.command == own.command]:
        return same
    # A command line may hold the date. If no other has taken up the run that was interrupted, this is it.
    if not (of_job and of_job[0].identity.awaits_requeue and of_job[0].identity.requeues < own.requeues):
        return []
    rank_zero_warn(
        f"This job saved {of_job[0].path} before it was requeued, but under another command line. It is taken for "
        "this run's. If it is not, give each of the job's commands a folder of its own."
    )
    return of_job[:1]


def _of_this_run(run: Run, candidates: list[_Candidate]) -> list[_Candidate]:
    """Those that are not known to be another run's."""
    own = run.identity
    task = of_this_job().task
    trains = run.settings.state.fn == TrainerFn.FITTING
    if written := [each for each in candidates if own.token and each.identity.token == own.token]:
        return written
    kept = [each for each in candidates if task is None or each.identity.task in (None, task)]
    kept = [each for each in kept if not trains or each.identity.fold == own.fold]
    if candidates and candidates[0] not in kept:
        is_fold = task is None or candidates[0].identity.task in (None, task)
        other = "another of this script's runs" if is_fold else "another task of a job array"
        rank_zero_info(f"{candidates[0].path} is passed over, as it is of {other}. To use it, pass its path.")
    return kept


def _in_all_versions(folder: str) -> list[str]:
    root, version = os.path.split(os.path.dirname(folder))
    if not re.fullmatch(r"version_\d+", version):
        return [folder]
    versions = [name for name in storage.names_in(root) if re.fullmatch(r"version_\d+", name)]
    return [os.path.join(root, name, os.path.basename(folder)) for name in versions]


def _checkpoints_in(folder: str, depth: int, extension: str) -> Iterator[str]:
    for name in storage.names_in(folder):
        path = os.path.join(folder, name)
        if name.endswith(extension) and not name.startswith((".", NON_FINITE)):
            yield path
        elif depth and storage.get_filesystem(path).isdir(path):
            yield from _checkpoints_in(path, depth - 1, extension)


def _time_and_identity(path: str) -> tuple[float, Identity]:
    """The time is the one that the checkpoint states, which survives copying. Failing that, it is the file's."""
    filesystem = storage.get_filesystem(path)
    if filesystem.isdir(path):
        path = posixpath.join(path, storage.SHARDED_META)
    with suppress(Exception), filesystem.open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        with archive.open(name) as pickled:
            if stamp := re.search(STAMP_PREFIX.encode() + rb"(\d{19})", start := pickled.read(4096)):
                return int(stamp[1]) / 1e9, Identity.found_in(start)
    with suppress(OSError, NotImplementedError):
        return float(filesystem.modified(path).timestamp()), Identity()
    return float("inf"), Identity()  # tried first, so that the user hears what is wrong with it


def _newest(run: Run, must_resume: bool, with_requeue_files: bool = False) -> Found | None:
    with_requeue_files = with_requeue_files or not _savers(run)
    candidates = run.strategy.ranks.on_rank_zero(lambda: _of_this_run(run, _candidates(run, with_requeue_files)))
    return _first_whole(run, candidates, must_resume)


def _first_whole(run: Run, candidates: list[_Candidate], must_resume: bool) -> Found | None:
    """The first that can be read and is of this experiment. If there are only other experiments', it raises."""
    strategy = run.strategy
    refusal = None
    refused_runs = set()
    for path, _, identity in candidates:
        if identity.token in refused_runs:
            continue
        checkpoint = {}
        fault = None
        try:
            checkpoint = read(run, path)
        except (DamagedCheckpointError, FileNotFoundError) as error:
            fault = str(error)
        if fault := next(filter(None, strategy.ranks.all_gather_object(fault)), None):
            rank_zero_warn(f"{fault} The checkpoint before it is tried.")
        elif must_resume and "optimizer_states" not in checkpoint:
            rank_zero_warn(
                f"{path} holds only weights, so training cannot resume from it. The checkpoint before it is tried."
            )
        elif differences := strategy.broadcast(_differences(run, checkpoint, identity)):
            refusal = refusal or f"The newest checkpoint, {path}, is of another experiment: {'; '.join(differences)}."
            refused_runs.add(identity.token)
        else:
            return path, checkpoint
    if refusal:
        raise CheckpointError(
            f"{refusal} To use it anyway, pass its path as ckpt_path. To start a new run, give that a dirpath or a "
            "logger name of its own."
        )
    return None


def _is_same_job(own: Identity, other: Identity) -> bool:
    """Then other hyperparameters are such as a random name, and no reason to refuse."""
    return own.requeues > other.requeues and (own.job, own.command, own.fit) == (other.job, other.command, other.fit)


def _differences(run: Run, checkpoint: dict[str, Any], identity: Identity) -> list[str]:
    """What makes a checkpoint another experiment's, as phrases for a message."""
    is_own = bool(identity.token) and identity.token == run.identity.token
    # The digest is from before training, in which hyperparameters can change.
    if is_own or identity.experiment == experiment_of(run) or _is_same_job(run.identity, identity):
        return []
    differences = []
    name = type(run.module).__qualname__
    saved_name = checkpoint.get(OWN_KEY, {}).get("module", name)
    if saved_name != name:
        differences.append(f"its module is a {saved_name}, not a {name}")
    owners: list[Any] = [run.module]
    if run.settings.datamodule is not None and run.settings.state.fn == TrainerFn.FITTING:  # any data can be scored
        owners.append(run.settings.datamodule)
    for owner in owners:
        of_checkpoint = as_dict(checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_KEY, {}))
        # What could not be pickled is not in the checkpoint.
        own = as_dict(owner.hparams)
        comparable = {key: value for key, value in own.items() if key in of_checkpoint or is_picklable(value)}
        saved = settings_in(of_checkpoint)
        now = settings_in(comparable)
        for key in dict.fromkeys([*saved, *now]):
            before = described(saved.get(key))
            after = described(now.get(key))
            if before != after and not _OF_ONE_START.fullmatch(key.rpartition("/")[2]):
                differences.append(f"its {key} is {before}, not {after}")
    return differences
