"""Sharded checkpoints: a folder with one `torch.distributed.checkpoint` file for each rank, and `meta.pt`.

`meta.pt` holds the checkpoint with a plain description in place of each tensor that is in the shards. Reading goes
by those alone, as torch's `.metadata` is a pickle. A folder counts once `meta.pt` names its shards.
"""

import functools
import io
import os
import posixpath
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import CheckpointError, DamagedCheckpointError
from ...integrations.dispatch import new_wrapper_tensor
from ...integrations.distributed_checkpoint import shard_writer
from ...integrations.dtensor import Region, local_part
from ...integrations.pytree import tree_map_only
from ...utils import storage
from ...utils.placeholder import is_on_this_rank
from ...utils.shards import is_partial
from ...utils.storage import SHARDED_META, Path

STORED = "fulmen-stored-tensor"
FILES = "fulmen-shard-files"
_SHARD_SUFFIX = ".distcp"
_HOST = torch.device("cpu")
_share: ContextVar[slice | None] = ContextVar("share", default=None)

Verify = Callable[[Any, str], Any]


def _replaced(value: Any, replace: Callable[[Any, str], Any], key: str = "") -> Any:
    """A nesting with `replace(item, its dotted key)` for each item. What has no replacement in it is not copied."""
    new = replace(value, key)
    if new is not value or not isinstance(value, dict | list | tuple):
        return new
    items: Any = value.items() if isinstance(value, dict) else enumerate(value)
    changed = {
        name: new for name, old in items if (new := _replaced(old, replace, f"{key}.{name}".lstrip("."))) is not old
    }
    if not changed:
        return value
    new = list(value) if isinstance(value, tuple) else copy(value)
    for name, item in changed.items():
        new[name] = item
    return tuple(new) if isinstance(value, tuple) else new


# Writing


def save(checkpoint: dict[str, Any], path: Path, group: Any = None, storage_options: Any = None) -> None:
    """Write a checkpoint that holds sharded tensors. Every rank calls this, and a failure raises in all."""
    from torch.distributed.checkpoint import state_dict_saver
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    path = storage.absolute(path)
    options = storage_options or {}
    filesystem = storage.get_filesystem(path, **options)
    names = [storage.partial_path(path), secrets.token_hex(4)]
    dist.broadcast_object_list(names, 0, group=group)
    partial, token = names
    keys: dict[int, str] = {}
    tensors: dict[str, Tensor] = {}

    def note(value: Any, key: str) -> Any:
        is_weight = type(value) is Tensor and value.layout == torch.strided and key.startswith("state_dict.")
        if is_partial(value) or (is_weight and value.numel() and not value.is_quantized):
            tensors[keys.setdefault(id(value), key)] = value
        return value

    _replaced(checkpoint, note)
    # Other stages of a pipeline write theirs.
    tensors = {key: tensor.detach() for key, tensor in tensors.items() if is_on_this_rank(tensor)}

    def commit(metadata: Any, results: Any) -> None:
        described, files = _describe(metadata, results)
        for name, size in files.items():
            if _size(filesystem, posixpath.join(partial, name)) != size:
                raise OSError(f"rank zero does not see the shard {name}. Save to storage that all ranks share")
        meta = _replaced(checkpoint, lambda value, _: described[keys[id(value)]] if id(value) in keys else value)
        with storage.atomic_write(posixpath.join(partial, SHARDED_META), **options) as file:
            torch.save({**meta, FILES: files}, file)
        _move_into_place(filesystem, partial, path)

    try:
        planner = DefaultSavePlanner(dedup_save_to_lowest_rank=True)  # buffers may differ, and rank zero's count
        # To copy ahead, torch takes a stream of this thread's GPU, even if no tensor is there.
        copies_ahead = any(local_part(tensor).is_cuda for tensor in tensors.values())
        settings = {"sync_files": storage.is_local(partial)} | ({} if copies_ahead else {"per_thread_copy_ahead": 0})
        writer = shard_writer(partial, token, storage.move, **settings, **options)
        writer.finish = _followed_by(writer.finish, commit)
        state_dict_saver.save(tensors, storage_writer=writer, planner=planner, process_group=group)
    except CheckpointException as error:  # not an `Exception`
        with suppress(Exception):
            storage.delete(filesystem, partial)
        rank, (cause, _) = min(error.failures.items())
        message = f"The checkpoint {path} could not be written by rank {rank}: {cause}"
        number = getattr(cause, "errno", None)
        raise (OSError(number, message) if number else OSError(message)) from cause


def _followed_by(finish: Callable[..., None], commit: Callable[..., None]) -> Callable[..., None]:
    """torch runs `finish` on rank zero once all shards are written, and tells every rank how it ended."""

    def both(metadata: Any, results: Any) -> None:
        finish(metadata, results)
        commit(metadata, results)

    return both


def _describe(metadata: Any, results: Any) -> tuple[dict[str, dict[str, Any]], dict[str, int]]:
    """In plain values: where the chunks of each tensor are, and how long each file is."""
    written = [result for of_rank in results for result in of_rank]
    places = {(result.index.fqn, tuple(result.index.offset)): result.storage_data for result in written}
    files: dict[str, int] = {}
    for place in places.values():
        files[place.relative_path] = max(files.get(place.relative_path, 0), place.offset + place.length)
    described = {}
    for key, tensor in metadata.state_dict_metadata.items():
        chunks = []
        for chunk in (chunk for chunk in tensor.chunks if chunk.sizes.numel()):
            place = places[key, tuple(chunk.offsets)]
            chunks.append((tuple(chunk.offsets), tuple(chunk.sizes), place.relative_path, place.offset, place.length))
        described[key] = {STORED: key, "shape": tuple(tensor.size), "dtype": tensor.properties.dtype, "chunks": chunks}
    return described, files


def _size(filesystem: Any, path: str) -> int | None:
    filesystem.invalidate_cache()
    if filesystem.isfile(path):
        return int(filesystem.size(path))
    return None


def _move_into_place(filesystem: Any, partial: str, path: str) -> None:
    is_local = storage.is_local(path)
    if (is_local and os.path.islink(path)) or filesystem.isfile(path):
        filesystem.rm_file(path)
    if is_local and not os.path.exists(path):
        os.rename(partial, path)
        storage.sync_folder(os.path.dirname(path))
        return
    # A folder cannot replace another in one step, and object stores cannot rename one at all.
    move = os.replace if is_local else functools.partial(storage.move, filesystem)
    new = _names(filesystem, partial)
    old = _names(filesystem, path)
    for name in sorted(new, key=lambda name: name == SHARDED_META):
        move(posixpath.join(partial, name), posixpath.join(path, name))
        if is_local:
            storage.sync_folder(path)
    for name in old - new:
        if name.endswith(_SHARD_SUFFIX):
            filesystem.rm_file(posixpath.join(path, name))
    with suppress(FileNotFoundError):
        storage.delete(filesystem, partial)


def _names(filesystem: Any, folder: str) -> set[str]:
    filesystem.invalidate_cache()
    listed = filesystem.ls(folder, detail=False) if filesystem.exists(folder) else []
    return {posixpath.basename(entry) for entry in listed}


# Reading


@contextmanager
def reading_lazily(rank: int = 0, world_size: int = 1, verifies: bool = True) -> Iterator[None]:
    """Inside the block, sharded checkpoints load with `StoredTensor`s. It `verifies` this rank's share at once."""
    token = _share.set(slice(rank, None if verifies else 0, world_size))
    try:
        yield
    finally:
        _share.reset(token)


def assemble(meta: Any, folder: str, verify: Verify, map_location: Any = None) -> dict[str, Any]:
    """The checkpoint in `folder`, given the contents of its `meta.pt` and a check for what `torch.save` wrote."""
    if not isinstance(meta, dict) or FILES not in meta:
        raise CheckpointError(
            f"{folder} is a sharded checkpoint that Fulmen did not write. Turn it into one file with the tool of the "
            "library that did."
        )
    filesystem = storage.get_filesystem(folder)
    files = meta.pop(FILES)
    share = _share.get()
    for name, size in files.items():
        found = _size(filesystem, posixpath.join(folder, name))
        if found != size:
            fault = "is missing" if found is None else f"has {found} bytes instead of {size}"
            raise DamagedCheckpointError(f"{folder} is incomplete: its shard {name} {fault}.")
    to_verify = sorted(files)[share] if share else []
    built: dict[str, Tensor] = {}
    is_trainers = "pytorch-lightning_version" in meta  # in Fabric's, the user names the keys

    def build(value: Any, _: str) -> Any:
        if not isinstance(value, dict) or STORED not in value:
            return value
        if value[STORED] not in built:
            stored = StoredTensor(value, folder, verify)
            stored.verify_chunks_in(to_verify)
            is_large = value[STORED].startswith(("state_dict.", "current_model_state.", "optimizer_states."))
            is_large = is_large or not is_trainers
            built[value[STORED]] = stored if share and is_large else _placed(stored.read(), map_location)
        return built[value[STORED]]

    checkpoint: dict[str, Any] = _replaced(meta, build)
    return checkpoint


def _placed(tensor: Tensor, map_location: Any) -> Tensor:
    """Shards are written from the host, so that is the location which `map_location` maps."""
    if callable(map_location):
        moved = map_location(tensor.untyped_storage(), "cpu")
        return tensor if moved is None else tensor.to(moved.device)
    return tensor.to(map_location.get("cpu", "cpu") if isinstance(map_location, dict) else map_location or "cpu")


class StoredTensor(Tensor):
    """A tensor that is still in storage. `read` fetches a region; any other use reads it all, and keeps it."""

    @staticmethod
    def __new__(cls, description: dict[str, Any], folder: str, verify: Verify) -> "StoredTensor":
        return new_wrapper_tensor(cls, description["shape"], description["dtype"], _HOST)

    def __init__(self, description: dict[str, Any], folder: str, verify: Verify) -> None:
        self._chunks = description["chunks"]
        self._folder = folder
        self._verify = verify
        self._whole: Tensor | None = None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def whole(self) -> Tensor:
        """The whole tensor. Changes to it last."""
        if self._whole is None:
            self._whole = self.read()
        return self._whole

    def read(self, region: Region | None = None) -> Tensor:
        """A copy of a region, by default of everything."""
        region = region or tuple(slice(0, size) for size in self.shape)
        if self._whole is not None:
            return self._whole[region].clone()
        result = torch.empty([part.stop - part.start for part in region], dtype=self.dtype, device="cpu")
        for offsets, sizes, *place in self._chunks:
            source = []
            target = []
            for part, offset, size in zip(region, offsets, sizes, strict=True):
                start = max(part.start, offset)
                stop = min(part.stop, offset + size)
                source.append(slice(start - offset, stop - offset))
                target.append(slice(start - part.start, stop - part.start))
            if all(part.start < part.stop for part in source):
                chunk = torch.load(self._fetch(*place), map_location="cpu", weights_only=True)
                result[tuple(target)] = chunk.detach()[tuple(source)]
        return result

    def verify_chunks_in(self, files: list[str]) -> None:
        """Raise if one of this tensor's chunks in these files is corrupted."""
        for _, _, name, start, length in self._chunks:
            if name in files:
                self._fetch(name, start, length)

    def _fetch(self, name: str, start: int, length: int) -> io.BytesIO:
        path = posixpath.join(self._folder, name)
        content = io.BytesIO(storage.get_filesystem(path).cat_file(path, start=start, end=start + length))
        try:
            self._verify(content, path)
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(f"{self._folder} is corrupted: its shard {name} is damaged.") from error
        content.seek(0)
        return content
