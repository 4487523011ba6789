"""Files on any fsspec file system: paths, and writes that leave either the old file or the whole new one."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

Path = str | os.PathLike[str]

SHARDED_META = "meta.pt"
"""In the folder of a sharded checkpoint, the file with all but the shards."""

_PARTIAL = re.compile(r"\..+\.(\d+)\.partial")


def get_filesystem(path: Path, **storage_options: Any) -> Any:
    """The fsspec file system that holds `path`."""
    from fsspec.core import url_to_fs

    return url_to_fs(os.fspath(path), **storage_options)[0]


def is_local(path: Path) -> bool:
    """Whether `path` is on a file system of this machine."""
    from fsspec.implementations.local import LocalFileSystem

    return "://" not in os.fspath(path) or isinstance(get_filesystem(path), LocalFileSystem)


def absolute(path: Path) -> str:
    """A local path made absolute, or a URL as it is."""
    text = os.fspath(path)
    return os.path.abspath(os.path.expanduser(text.removeprefix("file://"))) if is_local(text) else text.rstrip("/")


def exists(path: Path) -> bool:
    """Whether there is a file or folder at `path` now."""
    filesystem = get_filesystem(path)
    filesystem.invalidate_cache()
    return bool(filesystem.exists(os.fspath(path)))


def names_in(folder: Path) -> list[str]:
    """The names of what a folder holds; none if it does not exist."""
    if not exists(folder):
        return []
    listed = get_filesystem(folder).ls(os.fspath(folder), detail=False)
    return sorted(posixpath.basename(entry.rstrip("/")) for entry in listed)


def remove(path: Path) -> None:
    """Delete a file, link or folder, if it is there."""
    if is_local(path) and os.path.islink(absolute(path)):
        os.unlink(absolute(path))
    elif exists(path):
        get_filesystem(path).rm(os.fspath(path), recursive=True)


def partial_path(path: str) -> str:
    """Where this process builds what becomes `path` once it is whole."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{os.getpid()}.partial")


def remove_abandoned_writes(folder: Path) -> None:
    """Delete the partial files that killed processes left in a folder."""
    for name in names_in(folder):
        match = _PARTIAL.fullmatch(name)
        if match and not _is_running(int(match[1])):
            remove(os.path.join(folder, name))


def _is_running(pid: int) -> bool:
    if os.name != "posix":
        return True
    try:
        os.kill(pid, 0)
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(") ")[2][:1] != "Z"
    except ProcessLookupError:
        return False
    except OSError:
        return True


@contextmanager
def atomic_write(path: Path, **storage_options: Any) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only if the block ends without an error."""
    path = absolute(path)
    filesystem = get_filesystem(path, **storage_options)
    partial = partial_path(path)
    try:
        if is_local(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _remove_if_sharded(filesystem, path)
            os.replace(partial, path)
            sync_folder(os.path.dirname(path))
        else:
            with suppress(OSError):  # object stores have no folders, and may refuse to list buckets
                filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
            with filesystem.open(partial, "wb") as file:
                yield file
            _remove_if_sharded(filesystem, path)
            filesystem.mv(partial, path)
    except BaseException:
        with suppress(Exception):
            filesystem.rm(partial)
        raise


def _remove_if_sharded(filesystem: Any, path: str) -> None:
    """A rename cannot put a file in the place of a sharded checkpoint's folder."""
    if not os.path.islink(path) and filesystem.isfile(posixpath.join(path, SHARDED_META)):
        filesystem.rm(path, recursive=True)


def sync_folder(folder: str) -> None:
    """Make a rename in a local folder survive a power cut, where the system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
