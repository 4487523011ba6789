"""Finding the checkpoint that `ckpt_path` stands for."""

import os
import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ...errors import CheckpointError, DamagedCheckpointError, MisconfigurationException
from ...utils import storage
from ...utils.messages import rank_zero_info, rank_zero_warn
from ...utils.storage import Path
from ..callbacks.checkpoint_names import default_folder
from ..callbacks.model_checkpoint import ModelCheckpoint
from ..checkpoints.contents import read
from ..run.run import Run
from ..state.format import OWN_KEY, STAMP_PREFIX
from ..state.states import TrainerFn

Found = tuple[str, dict[str, Any]]


def find_checkpoint(run: Run, ckpt_path: Path) -> Found | None:
    """The path and the contents. Only `"last"` in `fit` may find none."""
    if ckpt_path == "best":
        path = _best_path(run)
        return path, read(run, path)
    if ckpt_path != "last":
        return os.fspath(ckpt_path), read(run, ckpt_path)
    found = _newest(run, must_resume=run.settings.state.fn == TrainerFn.FITTING)
    if found is None and run.settings.state.fn != TrainerFn.FITTING:
        rank_zero_warn(f"ckpt_path='last' found no checkpoint in {_folders(run)}, so the module is used as it is.")
    elif found is None:
        rank_zero_info(f"ckpt_path='last' found no checkpoint in {_folders(run)}, so training starts fresh.")
    return found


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


def _candidates(run: Run) -> list[tuple[str, bool]]:
    """Each checkpoint, newest first, and whether it is in a folder that the user named."""
    found: dict[str, bool] = {}
    for saver in _savers(run) or [_default_saver(run)]:
        assert saver.dirpath is not None
        for folder in [saver.dirpath] if saver.has_own_dirpath else _in_all_versions(saver.dirpath):
            for path in _checkpoints_in(folder, saver.FILE_EXTENSION, depth=(saver.filename or "").count("/")):
                found[path] = saver.has_own_dirpath
    return sorted(found.items(), key=lambda item: _saved_at(item[0]), reverse=True)


def _in_all_versions(folder: str) -> list[str]:
    root, version = os.path.split(os.path.dirname(folder))
    if not re.fullmatch(r"version_\d+", version):
        return [folder]
    versions = [name for name in storage.names_in(root) if re.fullmatch(r"version_\d+", name)]
    return [os.path.join(root, name, os.path.basename(folder)) for name in versions]


def _checkpoints_in(folder: str, extension: str, depth: int) -> Iterator[str]:
    for name in storage.names_in(folder):
        path = os.path.join(folder, name)
        if name.endswith(extension) and not name.startswith("."):
            yield path
        elif depth and storage.get_filesystem(path).isdir(path):
            yield from _checkpoints_in(path, extension, depth - 1)


def _saved_at(path: str) -> float:
    """The time that the checkpoint states, which survives copying. Failing that, the file's."""
    filesystem = storage.get_filesystem(path)
    if filesystem.isdir(path):
        path = posixpath.join(path, storage.SHARDED_META)
    with suppress(Exception), filesystem.open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        with archive.open(name) as pickled:
            if stamp := re.search(STAMP_PREFIX.encode() + rb"(\d{19})", pickled.read(4096)):
                return int(stamp[1]) / 1e9
    with suppress(OSError, NotImplementedError):
        return float(filesystem.modified(path).timestamp())
    return float("inf")  # tried first, so that the user hears what is wrong with it


def _newest(run: Run, must_resume: bool) -> Found | None:
    strategy = run.strategy
    for path, is_in_named_folder in strategy.on_rank_zero(lambda: _candidates(run)):
        checkpoint, fault = {}, None
        try:
            checkpoint = read(run, path)
        except (DamagedCheckpointError, FileNotFoundError) as error:
            fault = str(error)
        if fault := next(filter(None, strategy.all_gather_object(fault)), None):
            rank_zero_warn(f"{fault} The checkpoint before it is tried.")
        elif "optimizer_states" in checkpoint or not must_resume:
            _check_same_experiment(run, checkpoint, path, is_in_named_folder)
            return path, checkpoint
        else:
            rank_zero_warn(
                f"{path} holds only weights, so training cannot resume from it. The checkpoint before it is tried."
            )
    return None


def _check_same_experiment(run: Run, checkpoint: dict[str, Any], path: str, is_in_named_folder: bool) -> None:
    name = type(run.module).__qualname__
    saved_name = checkpoint.get(OWN_KEY, {}).get("module", name)
    differences = [f"its module is a {saved_name}, not a {name}"] if saved_name != name else []
    for owner in [each for each in (run.module, run.settings.datamodule) if each is not None]:
        saved, now = checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_KEY, {}), owner.hparams
        for key in dict.fromkeys([*saved, *now]):
            before, after = _described(saved.get(key)), _described(now.get(key))
            if before != after and (key in saved or " at 0x" not in repr(now[key])):
                differences.append(f"its {key} is {before}, not {after}")
    if not differences:
        return
    message = f"The newest checkpoint, {path}, is of another experiment: {'; '.join(differences)}."
    if is_in_named_folder or path.startswith(tuple(folder + "/" for folder in _folders(run))):
        rank_zero_warn(f"{message} It is used, as it is in this run's own folder.")
    else:
        raise CheckpointError(f"{message} Pass its path to use it anyway, or give this run's logger another name.")


def _described(value: Any) -> str:
    return re.sub(
        r" at 0x[0-9a-f]+", "", repr(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)
    )
