"""Files on any fsspec file system: paths, and writes that leave either the old file or the whole new one."""

import functools
import os
import posixpath
import re
import secrets
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

Path = str | os.PathLike[str]

SHARDED_META = "meta.pt"
"""In the folder of a sharded checkpoint, the file with all but the shards."""

_OWNER = r"(?:(?P<host>[0-9a-f]{8})-)?(?P<pid>\d+)"
_SECONDS_UNTIL_ABANDONED = 24 * 3600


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
    if is_local(text):
        return os.path.abspath(os.path.expanduser(text.removeprefix("file://")))
    return text.rstrip("/")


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
    elif is_local(path) and os.path.isdir(folder := absolute(path)):
        # Hidden first, so that a kill leaves an abandoned write rather than half a checkpoint.
        os.rename(folder, hidden := partial_path(os.path.join(os.path.dirname(folder), secrets.token_hex(4))))
        delete(get_filesystem(hidden), hidden)
    elif exists(path):
        delete(get_filesystem(path), os.fspath(path))


def _is_read_as_pattern(filesystem: Any, *paths: str) -> bool:
    """fsspec's `rm` and `mv` take `lr=[1]` for a pattern, and would work on `lr=1`."""
    return "file" not in filesystem.protocol and any(character in path for path in paths for character in "[*?")


def delete(filesystem: Any, path: str) -> None:
    """Delete exactly this file or folder."""
    if not _is_read_as_pattern(filesystem, path):
        filesystem.rm(path, recursive=True)
    elif filesystem.isfile(path):
        filesystem.rm_file(path)
    else:
        for entry in filesystem.ls(path, detail=False):
            delete(filesystem, entry)
        with suppress(OSError, ValueError):  # in an object store it has gone with its last file
            filesystem.rmdir(path)


def move(filesystem: Any, source: str, target: str) -> None:
    """Rename exactly this file."""
    if _is_read_as_pattern(filesystem, source, target):
        filesystem.cp_file(source, target)
        filesystem.rm_file(source)
    else:
        filesystem.mv(source, target)


def partial_path(path: str) -> str:
    """Where this process builds what becomes `path` once it is whole."""
    return _hidden(path, f"{_host()}-{os.getpid()}.partial")


def _hidden(path: str, ending: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{ending}")


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def claim(path: str) -> bool:
    """Whether the name is free. If so, no other process can claim it until `release`."""
    if exists(path):
        return False
    filesystem = get_filesystem(path)
    with suppress(OSError):  # object stores have no folders
        filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
    try:
        with filesystem.open(_hidden(path, "claim"), "xb") as file:
            file.write(f"{_host()}-{os.getpid()}".encode())
    except FileExistsError:
        return False
    except (OSError, ValueError, NotImplementedError):  # no exclusive files here; if no files at all, the write says so
        return True
    if is_taken := exists(path):  # written and released in between
        release(path)
    return not is_taken


def release(path: str) -> None:
    """End a claim."""
    with suppress(OSError):
        get_filesystem(path).rm_file(_hidden(path, "claim"))


def remove_abandoned_writes(folder: Path, claims_too: bool = True) -> None:
    """Delete the partial files and claims that killed processes left in a folder."""
    filesystem = get_filesystem(folder)
    for name in names_in(folder):
        path = os.path.join(folder, name)
        with suppress(OSError, NotImplementedError):  # another run in this folder may be quicker
            if partial := re.fullmatch(rf"\..+\.{_OWNER}\.partial", name):
                is_abandoned = _has_ended(partial, filesystem, path)
            elif claims_too and re.fullmatch(r"\..+\.claim", name):
                owner = re.fullmatch(_OWNER, filesystem.cat_file(path).decode(errors="replace"))
                is_abandoned = owner is None or _has_ended(owner, filesystem, path)
            else:
                continue
            if is_abandoned:
                remove(path)


@functools.lru_cache(maxsize=1024)
def _tidy_once(folder: str) -> None:
    with suppress(Exception):  # a bucket may allow writing and no listing
        remove_abandoned_writes(folder, claims_too=False)


def _has_ended(owner: re.Match[str], filesystem: Any, path: str) -> bool:
    if owner["host"] in (None, _host()):
        return not _is_running(int(owner["pid"]))
    # Another machine's processes cannot be seen from here.
    return bool(time.time() - filesystem.modified(path).timestamp() > _SECONDS_UNTIL_ABANDONED)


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
    """Open a file that takes the place of `path` only if the block ends without an error.

    A process's first write in a folder also deletes the partial files that killed processes left there.
    """
    path = absolute(path)
    filesystem = get_filesystem(path, **storage_options)
    partial = partial_path(path)
    if not storage_options:  # without them, the folder may be out of reach
        _tidy_once(os.path.dirname(path))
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
            move(filesystem, partial, path)
    except BaseException:
        with suppress(Exception):
            filesystem.rm_file(partial)
        raise


def _remove_if_sharded(filesystem: Any, path: str) -> None:
    """A rename cannot put a file in the place of a sharded checkpoint's folder."""
    if not os.path.islink(path) and filesystem.isfile(posixpath.join(path, SHARDED_META)):
        delete(filesystem, path)


def sync_folder(folder: str) -> None:
    """Make a rename in a local folder survive a power cut, where the system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
