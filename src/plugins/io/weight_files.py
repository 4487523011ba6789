"""Finding the tensors of a safetensors file, folder or hub model, and reading regions of them."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import CheckpointError, DamagedCheckpointError, MisconfigurationException
from ...integrations.dtensor import Region
from ...utils import storage
from ...utils.casting import overflows
from ...utils.messages import import_extra
from ...utils.storage import Path

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
_STEMS = ("model", "adapter_model", "diffusion_pytorch_model")
_USUAL_NAMES = [stem + suffix for stem in _STEMS for suffix in (SUFFIX, INDEX_SUFFIX)]  # in transformers' order
_LARGEST_INDEX = 100 * 10**6
_COMPARED_AT_ONCE = 1 << 22
_BYTES_WHILE_OPEN = 1 << 22


@dataclass(frozen=True)
class HubModel:
    """One commit of a model on the hub, or of one of its folders."""

    name: str
    commit: str
    subfolder: str | None = None


@dataclass(frozen=True)
class StoredWeight:
    """One tensor in a local safetensors file.

    Attributes:
        origin: Where the file was downloaded from, if it was.
    """

    file: str
    name: str
    shape: tuple[int, ...]
    is_float: bool
    is_float8: bool = False
    origin: HubModel | None = None

    def read(self, region: Region | None = None) -> Tensor:
        """A region, by default everything, as it is stored."""
        with reading_weights() as reader:
            return reader.read(self, region)

    def read_into(self, target: Tensor, region: Region | None = None) -> None:
        """Copy a region, by default everything, converting dtype and device."""
        copy_weight(self.name, self.read(region), target)

    def equals(self, other: "StoredWeight") -> bool:
        """Whether two of one shape have the same values. It reads a few rows at a time."""
        rows = self.shape[0] if self.shape else 1
        step = max(1, _COMPARED_AT_ONCE // max(1, torch.Size(self.shape[1:]).numel()))
        for start in range(0, rows, step):
            with _opened(self.file) as first, _opened(other.file) as second:
                region = (slice(start, min(start + step, rows)),) if self.shape else ()
                ours = first.get_slice(self.name)[region]
                theirs = second.get_slice(other.name)[region]
                if not torch.equal(ours, theirs.to(ours.dtype)):
                    return False
        return True


def copy_weight(name: str, values: Tensor, target: Tensor) -> None:
    """Copy, unless the target's dtype is too narrow."""
    if overflows(values, target.dtype):
        raise CheckpointError(
            f"{name} has values too large for {target.dtype}. Build the model in torch.float32 or torch.bfloat16."
        )
    target.copy_(values)


class _Reader:
    """Keeps a file open for a while. Opening one reads its whole header, but its pages count as this rank's memory."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._path = ""
        self._file: Any = None
        self._bytes_read = 0

    def read(self, weight: StoredWeight, region: Region | None) -> Tensor:
        if weight.file != self._path or self._bytes_read > _BYTES_WHILE_OPEN:
            self.close()
            self._file = self._stack.enter_context(_opened(weight.file))
            self._path = weight.file
        try:
            stored = self._file.get_slice(weight.name)
        except import_extra("safetensors", "weights").SafetensorError:
            stored = None
        if stored is None or tuple(stored.get_shape()) != weight.shape:
            raise CheckpointError(f"{weight.name} in {weight.file} has changed since load_weights was called.")
        with torch.device("cpu"):
            values: Tensor = stored[region] if region else self._file.get_tensor(weight.name)
        self._bytes_read += math.prod(weight.shape) * values.element_size()
        return values

    def close(self) -> None:
        self._stack.close()
        self._path = ""
        self._file = None
        self._bytes_read = 0


_reader: ContextVar[_Reader | None] = ContextVar("reader", default=None)


@contextmanager
def reading_weights() -> Iterator[_Reader]:
    """The context in which many tensors are read."""
    reader = _reader.get()
    if reader is not None:
        yield reader
        return
    reader = _Reader()
    token = _reader.set(reader)
    try:
        yield reader
    finally:
        _reader.reset(token)
        reader.close()


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    safetensors = import_extra("safetensors", "weights")
    try:
        file = safetensors.safe_open(path, framework="pt", device="cpu")
    except FileNotFoundError:
        raise FileNotFoundError(f"The weights file {path} is missing.") from None
    except safetensors.SafetensorError as error:
        raise DamagedCheckpointError(f"{path} is cut short, or is no safetensors file: {error}") from error
    with file:
        yield file


def find_weights(source: Path, revision: str | None = None, subfolder: str | None = None) -> dict[str, StoredWeight]:
    """The tensors of a source by name. It reads only the files' headers, and raises if a file is not whole."""
    if not storage.is_local(source):
        raise MisconfigurationException(
            f"{source} is a URL, but weights are read from local files or from the hub. Download them first."
        )
    origin = None
    if os.path.exists(path := storage.absolute(source)):
        if revision is not None:
            raise MisconfigurationException(f"revision={revision!r} is for a hub name, but {path} exists. Remove it.")
        if subfolder is not None:
            path = os.path.join(path, subfolder)
        entry = _entry_of(path) if os.path.isdir(path) else path
    elif isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) and not source.endswith(SUFFIX):
        entry, origin = _download(source, revision, subfolder)
    else:
        raise FileNotFoundError(f"There are no weights at {path}.")
    if not entry.endswith(".json"):
        return _tensors_in(entry, origin)
    places = read_index(entry)
    folder = os.path.dirname(entry)
    files = {name: _tensors_in(os.path.join(folder, name), origin) for name in sorted({*places.values()})}
    for name, file in places.items():
        if name not in files[file]:
            raise DamagedCheckpointError(f"{entry} says that {name} is in {file}, but it is not.")
    return {name: files[file][name] for name, file in places.items()}


def _tensors_in(path: str, origin: HubModel | None) -> dict[str, StoredWeight]:
    tensors = {}
    with _opened(path) as file:
        for name in file.keys():  # noqa: SIM118
            stored = file.get_slice(name)
            dtype = stored.get_dtype()
            is_float = dtype.startswith(("F", "BF", "C"))
            tensors[name] = StoredWeight(
                path, name, tuple(stored.get_shape()), is_float, dtype.startswith("F8"), origin
            )
    return tensors


def file_beside(weight: StoredWeight, name: str) -> str | None:
    """The local path of another file of the weight's source, if that has one of this name."""
    path = os.path.join(os.path.dirname(weight.file), name)
    if os.path.exists(path):
        return path
    if weight.origin is None:
        return None
    try:
        return _hub_file(weight.origin.name, name, weight.origin.commit, weight.origin.subfolder)
    except _HubUnavailable:
        if import_extra("huggingface_hub.constants", "weights").HF_HUB_OFFLINE:
            return None
        raise


def read_index(path: str) -> dict[str, str]:
    """The file of each tensor."""
    if os.path.getsize(path) > _LARGEST_INDEX:
        raise DamagedCheckpointError(f"{path} has more than {_LARGEST_INDEX // 10**6} MB, so it is no index.")
    try:
        with open(path, encoding="utf-8") as file:
            places = dict(json.load(file)["weight_map"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} is cut short, or is no index with a 'weight_map': {error}") from error
    for name, place in places.items():
        if not isinstance(place, str) or os.path.basename(place) != place or not place.endswith(SUFFIX):
            raise DamagedCheckpointError(f"{path} puts {name} in {place!r}, which is no {SUFFIX} file beside it.")
    return places


def _entry_of(folder: str) -> str:
    names = os.listdir(folder)
    usual = [name for name in _USUAL_NAMES if name in names][:1]
    indices, files = (sorted(name for name in names if name.endswith(end)) for end in (INDEX_SUFFIX, SUFFIX))
    found = usual or indices or files
    if not found:
        raise FileNotFoundError(f"{folder} holds no {SUFFIX} file. For a Trainer's checkpoint, run `fulmen export`.")
    if len(found) > 1:
        raise MisconfigurationException(f"{folder} holds {found[:8]}, and no one index of them. Name the file.")
    return os.path.join(folder, found[0])


def _download(name: str, revision: str | None, subfolder: str | None) -> tuple[str, HubModel]:
    """Fetch a model's weights into the hub's cache. Returns its only file, or its index."""
    failure = None
    for candidate in _USUAL_NAMES:
        try:
            entry = _hub_file(name, candidate, revision, subfolder)
        except _HubUnavailable as error:  # the cache may still have one of the other names
            failure = failure or error
            continue
        if entry is not None:
            break
    else:
        raise failure or FileNotFoundError(
            f"{name} is no local file or folder, and the hub has no safetensors weights of that name."
        )
    snapshot = os.path.dirname(entry).removesuffix(os.sep + os.path.normpath(subfolder or "."))
    origin = HubModel(name, os.path.basename(snapshot), subfolder)  # a branch may move between two downloads
    if entry.endswith(".json"):
        for file in sorted({*read_index(entry).values()}):
            _hub_file(name, file, origin.commit, subfolder)
    return entry, origin


def _hub_file(name: str, file: str, revision: str | None, subfolder: str | None) -> str | None:
    """Its path in the cache, or `None` if the model has no such file."""
    hub = import_extra("huggingface_hub", "weights")
    errors = import_extra("huggingface_hub.errors", "weights")
    try:
        path: str = hub.hf_hub_download(name, file, revision=revision, subfolder=subfolder)
    except errors.LocalEntryNotFoundError as error:
        raise _HubUnavailable(
            f"{name} is no local file or folder, its {file} is not in the cache, and the hub does not give it: "
            f"{error.__cause__ or error}"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise FileNotFoundError(f"{name} is no local file or folder, and the hub does not give it: {error}") from error
    return path


class _HubUnavailable(FileNotFoundError):
    """The hub has not said whether it has a file."""
