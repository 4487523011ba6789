"""Writing a folder of safetensors files, so that a reader finds either the old model or the new one."""

import filecmp
import json
import os
import re
import secrets
import shutil
from collections.abc import Collection, Mapping

from torch import Tensor

from ...errors import MisconfigurationException
from ...utils import storage
from ...utils.messages import import_extra
from ...utils.storage import Path
from .replacing_files import replace_in_turn, replace_together
from .weight_files import INDEX_SUFFIX, SUFFIX


def into_files(sizes: Mapping[str, int], most_bytes: float) -> list[list[str]]:
    """The names for each file, in their order. A tensor over the limit gets a file of its own."""
    files: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if files[-1] and used + size > most_bytes:
            files.append([])
            used = 0
        files[-1].append(name)
        used += size
    return files


class WeightFolder:
    """Builds the folder out of sight. If `path` is a folder already, its other files stay.

    Args:
        path: The folder.
        stem: What the names of the weights' files start with.
        count: The number of those files.
        texts: The names of the other files.
    """

    def __init__(self, path: Path, stem: str, count: int, texts: Collection[str]) -> None:
        if not storage.is_local(path):
            raise MisconfigurationException(f"{path} is a URL, but weights are written locally. Upload them after.")
        self._safetensors = import_extra("safetensors.torch", "weights")
        self.path = os.path.realpath(storage.absolute(path))
        self._stem = stem
        if os.path.isfile(self.path):
            raise MisconfigurationException(f"{self.path} is a file, but weights go into a folder. Name another.")
        present = os.listdir(self.path) if os.path.isdir(self.path) else None
        if rival := next((name for name in _RIVALS.get(stem, ()) if name in (present or ())), None):
            raise MisconfigurationException(
                f"{self.path} holds {rival}, and a reader could not tell a model from an adapter. Name another folder."
            )
        if "config.json" in texts and "config.json" in (present or ()) and not _is_models(self.path):
            raise MisconfigurationException(
                f"{self.path} holds a config.json that is not a model's, and would be overwritten. Name another folder."
            )
        if count > 1:
            names = [f"{stem}-{number + 1:05}-of-{count:05}" for number in range(count)]
        else:
            names = [stem]
        if count > 1 and any(name + SUFFIX in (present or ()) for name in names):  # the old index still needs these
            token = secrets.token_hex(4)
            names = [f"{name}-{token}" for name in names]
        self._names = [name + SUFFIX for name in names]
        # Inside an existing folder, which may be a mount point or lie in one that cannot be written to.
        self._partial = storage.partial_path(self.path if present is None else os.path.join(self.path, stem))
        storage.remove_abandoned_writes(os.path.dirname(self._partial), claims_too=False)
        self.abandon()
        os.makedirs(self._partial)
        self._places: dict[str, str] = {}
        self._bytes = 0

    def write(self, number: int, tensors: dict[str, Tensor]) -> None:
        """Write one of the files."""
        path = os.path.join(self._partial, self._names[number])
        try:
            self._safetensors.save_file(tensors, path, metadata={"format": "pt"})
        except import_extra("safetensors", "weights").SafetensorError as error:
            raise OSError(f"The weights could not be written to {self.path}: {error}") from error
        os.chmod(path, os.stat(self._partial).st_mode & 0o666)  # the library makes it private, whatever the umask
        self._places |= dict.fromkeys(tensors, self._names[number])
        self._bytes += sum(tensor.nbytes for tensor in tensors.values())

    def finish(self, texts: Mapping[str, str]) -> None:
        """Add text files, and put all in place."""
        single = self._stem + SUFFIX
        index = self._stem + INDEX_SUFFIX
        if len(self._names) > 1:
            listing = {"metadata": {"total_size": self._bytes}, "weight_map": self._places}
            texts = {**texts, index: json.dumps(listing, indent=2)}
        for name, text in texts.items():
            with open(os.path.join(self._partial, name), "w", encoding="utf-8") as file:
                file.write(text)
        new = [*self._names, *texts]
        for name in new:
            with open(os.path.join(self._partial, name), "rb+") as written:
                os.fsync(written.fileno())
        if not os.path.exists(self.path):
            os.rename(self._partial, self.path)
            storage.sync_folder(os.path.dirname(self.path))
            return
        # A random token marks the files that had to avoid the names of the earlier ones.
        shard = re.compile(rf"{self._stem}-\d{{5}}-of-\d{{5}}(-[0-9a-f]{{8}})?{re.escape(SUFFIX)}")
        present = os.listdir(self.path)
        old = [
            name for name in (single, index, *filter(shard.fullmatch, present)) if name in present and name not in new
        ]
        # Readers go by the single file, and without one by the index. So those two change last.
        new.sort(key=lambda name: name in (single, index))
        has_other_config = any(name in present and not self._is_unchanged(name) for name in texts if name != index)
        if has_other_config:
            replace_together(self.path, self._partial, new, old)
        else:
            replace_in_turn(self.path, self._partial, new, old)
        self.abandon()

    def _is_unchanged(self, name: str) -> bool:
        present = os.path.join(self.path, name)
        return os.path.exists(present) and filecmp.cmp(present, os.path.join(self._partial, name), shallow=False)

    def abandon(self) -> None:
        """Delete what is not in place."""
        shutil.rmtree(self._partial, ignore_errors=True)


def _is_models(folder: str) -> bool:
    """Whether transformers or diffusers has written the folder's config."""
    try:
        with open(os.path.join(folder, "config.json"), encoding="utf-8") as file:
            keys = set(json.load(file))
    except (ValueError, TypeError):
        return False
    return not keys.isdisjoint(("model_type", "transformers_version", "_class_name"))


_RIVALS = {"model": ("adapter_config.json",), "adapter_model": (f"model{SUFFIX}", f"model{INDEX_SUFFIX}")}
