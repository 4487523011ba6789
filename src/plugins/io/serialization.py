"""Reading a checkpoint file safely: check that it is whole, then unpickle only harmless types."""

import argparse
import collections
import datetime
import enum
import functools
import os
import pathlib
import pickle
import pkgutil
import re
import types
import urllib.parse
from typing import IO, Any

import numpy as np
import torch

from ...errors import CheckpointError, DamagedCheckpointError
from ...utils.instantiation import imported_already
from ...utils.moved_classes import MOVED_CLASSES, Unpickler
from ...utils.secrets import hiding_passwords
from ...utils.storage import SHARDED_META, Path, get_filesystem
from . import lightning_shards, sharded_checkpoint
from .checksums import CheckedFile, verify

_PATH_TYPES = (pathlib.Path, pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_HARMLESS_TYPES = (
    *(argparse.Namespace, types.SimpleNamespace, collections.deque, collections.defaultdict),
    *(datetime.timedelta, datetime.date, datetime.datetime, datetime.timezone),
    *(range, slice, frozenset, list, dict, tuple, int, float, str, bool, np.dtype, np.ndarray),
)
# What `torch.load` needs of a `pickle_module`. It uses `load` only for the header of torch's old format.
_MIGRATING_PICKLE = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)


@hiding_passwords()
def load(path: Path, map_location: Any = None, weights_only: bool | None = None) -> Any:
    """Read what `torch.save` wrote, or a sharded checkpoint. Pickled code runs only with `weights_only=False`."""
    name = os.fspath(path)
    weights_only = _as_torch_reads(weights_only)
    if name.startswith(("http://", "https://")):
        with open(_download(name), "rb") as download:
            return load_stream(download, name, map_location, weights_only)
    filesystem = get_filesystem(name)
    filesystem.invalidate_cache()
    if filesystem.isdir(name):
        return _load_folder(name.rstrip("/"), map_location, weights_only)
    if not filesystem.isfile(name):
        raise FileNotFoundError(f"There is no checkpoint file at {name}.")
    with filesystem.open(name, "rb") as file:
        return load_stream(file, name, map_location, weights_only)


def _download(url: str) -> pathlib.Path:
    """The file in the cache of `torch.hub`, fetched unless it is there."""
    folder = pathlib.Path(torch.hub.get_dir(), "checkpoints")
    cached = folder / os.path.basename(urllib.parse.urlparse(url).path)
    if not cached.exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(cached))
    return cached


def _as_torch_reads(weights_only: bool | None) -> bool | None:
    """torch's variable stands in for an argument that was not given."""
    is_trusted = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")
    if weights_only is None and is_trusted:
        return False
    return weights_only


def _load_folder(folder: str, map_location: Any, weights_only: bool | None) -> Any:
    meta = f"{folder}/{SHARDED_META}"
    if not get_filesystem(meta).isfile(meta):
        raise DamagedCheckpointError(f"{folder} is incomplete, or not a checkpoint: the folder has no {SHARDED_META}.")
    contents = load(meta, map_location, weights_only)
    if lightning_shards.is_lightnings(contents, folder):
        read = functools.partial(load_stream, map_location=map_location, weights_only=weights_only)
        contents = lightning_shards.as_our_meta(contents, folder, read)
    return sharded_checkpoint.assemble(contents, folder, verify, map_location)


def load_stream(file: IO[bytes], name: str, map_location: Any = None, weights_only: bool | None = None) -> Any:
    """As `load`, from an open file that messages call `name`."""
    with CheckedFile(file, name) as checked:
        return _unpickle(checked if checked.is_zip else file, checked.is_zip, name, map_location, weights_only)


def _unpickle(file: Any, is_zip: bool, name: str, map_location: Any, weights_only: bool | None) -> Any:
    if _as_torch_reads(weights_only) is False:
        return torch.load(file, map_location=map_location, pickle_module=_MIGRATING_PICKLE, weights_only=False)
    try:
        needed = torch.serialization.get_unsafe_globals_in_checkpoint(file) if is_zip else []
        file.seek(0)
        with torch.serialization.safe_globals(_allowed(needed)):
            return torch.load(file, map_location=map_location, weights_only=True)
    except (pickle.UnpicklingError, EOFError, RuntimeError, IndexError) as error:
        refused = re.search(r"GLOBAL (\S+)|but got <class '([^']+)'", str(error))
        if refused is None and not is_zip:
            raise DamagedCheckpointError(f"{name} is not a checkpoint: torch.save did not write it.") from error
        if not isinstance(error, pickle.UnpicklingError):
            raise CheckpointError(f"{name} could not be read: {error}") from error
        holds = f"an object of {refused[1] or refused[2]}" if refused else "an object"
        raise UnsafeCheckpointError(
            f"{name} holds {holds}, and loading that could run code. If you trust the file, pass weights_only=False."
        ) from error


class UnsafeCheckpointError(CheckpointError, pickle.UnpicklingError):
    """A checkpoint holds an object that only `weights_only=False` loads."""


def _allowed(needed: list[str]) -> list[Any]:
    """The ordinary types of hyperparameters, and those of the `needed` classes that are enums."""
    allowed: list[Any] = [*_HARMLESS_TYPES, *{type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"}]
    # Python and NumPy have moved these between modules.
    allowed += [(kind, f"{home}.{kind.__name__}") for kind in _PATH_TYPES for home in ("pathlib", "pathlib._local")]
    for builder in (np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]):
        homes = ("numpy.core.multiarray", "numpy._core.multiarray")
        allowed += [(builder, f"{home}.{getattr(builder, '__name__', '')}") for home in homes]
    allowed.append((_enum_member, "builtins.getattr"))
    for name in needed:
        found = imported_already(name)  # importing would run code
        if name in MOVED_CLASSES:  # these are Fulmen's own, and so safe to import
            found = pkgutil.resolve_name(MOVED_CLASSES[name])
        if isinstance(found, enum.EnumMeta):
            allowed.append((found, name))
    already = torch.serialization.get_safe_globals()
    return [entry for entry in allowed if entry not in already]  # leaving `safe_globals` removes what it was given


def _enum_member(owner: object, name: str) -> object:
    """Stands in for `getattr`, with which some Python versions pickle the members of enums."""
    if isinstance(owner, enum.EnumMeta) and name in owner.__members__:
        return owner.__members__[name]
    raise pickle.UnpicklingError("GLOBAL builtins.getattr")
