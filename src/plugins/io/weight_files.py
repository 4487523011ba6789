"""Finding the tensors of a safetensors file, folder or hub model, and reading regions of them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import CheckpointError, DamagedCheckpointError, MisconfigurationException
from ...integrations.dtensor import Region
from ...utils import storage
from ...utils.messages import import_extra
from ...utils.storage import Path

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
_STEMS = ("model", "adapter_model", "diffusion_pytorch_model")
_USUAL_NAMES = [stem + suffix for stem in _STEMS for suffix in (SUFFIX, INDEX_SUFFIX)]  # in transformers' order
_LARGEST_INDEX = 100 * 10**6
_COMPARED_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class StoredWeight:
    """One tensor in a local safetensors file."""

    file: str
    name: str
    shape: tuple[int, ...]
    is_float: bool

    def read_into(self, target: Tensor, region: Region | None = None) -> None:
        """Copy a region, by default everything, converting dtype and device."""
        with _opened(self.file) as file:  # anew each time, as the pages of an open file count as this rank's memory
            if self.name not in file.keys() or tuple(file.get_slice(self.name).get_shape()) != self.shape:  # noqa: SIM118
                raise CheckpointError(f"{self.name} in {self.file} has changed since load_weights was called.")
            target.copy_(file.get_slice(self.name)[region] if region else file.get_tensor(self.name))

    def equals(self, other: "StoredWeight") -> bool:
        """Whether two of one shape have the same values. It reads them in pieces."""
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


def find_weights(source: Path, revision: str | None = None) -> dict[str, StoredWeight]:
    """The tensors of a source by name. It reads only the files' headers, and raises if a file is not whole."""
    if not storage.is_local(source):
        raise MisconfigurationException(
            f"{source} is a URL, but weights are read from local files or from the hub. Download them first."
        )
    if os.path.exists(path := storage.absolute(source)):
        if revision is not None:
            raise MisconfigurationException(f"revision={revision!r} is for a hub name, but {path} exists. Remove it.")
        entry = _entry_of(path) if os.path.isdir(path) else path
    elif isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) and not source.endswith(SUFFIX):
        entry = _download(source, revision)
    else:
        raise FileNotFoundError(f"There are no weights at {path}.")
    if not entry.endswith(".json"):
        return _tensors_in(entry)
    places = read_index(entry)
    files = {name: _tensors_in(os.path.join(os.path.dirname(entry), name)) for name in sorted({*places.values()})}
    for name, file in places.items():
        if name not in files[file]:
            raise DamagedCheckpointError(f"{entry} says that {name} is in {file}, but it is not.")
    return {name: files[file][name] for name, file in places.items()}


def _tensors_in(path: str) -> dict[str, StoredWeight]:
    with _opened(path) as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {
            name: StoredWeight(path, name, tuple(each.get_shape()), each.get_dtype().startswith(("F", "BF", "C")))
            for name, each in slices.items()
        }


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


def _download(name: str, revision: str | None) -> str:
    """Fetch a model's weights into the hub's cache. Returns its only file, or its index."""
    hub = import_extra("huggingface_hub", "weights")
    errors = import_extra("huggingface_hub.errors", "weights")
    absent = f"{name} is no local file or folder, and"
    try:
        for candidate in _USUAL_NAMES:
            with suppress(errors.EntryNotFoundError):
                entry: str = hub.hf_hub_download(name, candidate, revision=revision)
                break
        else:
            raise FileNotFoundError(f"{absent} neither the hub nor its cache has safetensors weights of that name.")
        commit = os.path.basename(os.path.dirname(entry))  # a branch may move between two downloads
        if entry.endswith(".json"):
            for file in sorted({*read_index(entry).values()}):
                hub.hf_hub_download(name, file, revision=commit)
    except (errors.HfHubHTTPError, errors.HFValidationError, errors.EntryNotFoundError) as error:
        raise FileNotFoundError(f"{absent} the hub does not give it: {error}") from error
    return entry
