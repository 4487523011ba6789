"""Checking that a file from `torch.save` is whole. `torch.load` does not look at its checksums."""

import io
import zipfile
import zlib
from bisect import bisect
from typing import IO, Any

from ...errors import DamagedCheckpointError

_ZIP_START = b"PK\x03\x04"
_PICKLE_START = b"\x80"
_CHUNK_BYTES = 1 << 22


class CheckedFile(io.RawIOBase):
    """Stands for a file, and checks each tensor as it is read, so that none is read twice.

    All else is checked at once. Leaving the `with` block checks the tensors that were not read in one piece.

    Attributes:
        is_zip: Whether it is a zip file, as all but very old checkpoints are.
    """

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file = file
        self._name = name
        self._archive = _open_archive(file, name)
        self.is_zip = self._archive is not None
        members = self._archive.infolist() if self._archive else []
        # A checksum is zero where the writer has switched them off.
        self._unchecked = {member.header_offset: member for member in members if member.CRC}
        self._starts = sorted(member.header_offset for member in members)
        self._check(with_tensors=False)
        file.seek(0)

    def __exit__(self, kind: Any, error: Any, *details: Any) -> None:
        if kind is None or issubclass(kind, Exception):  # damage is the better explanation of a failed load
            self._check(with_tensors=True)
        if isinstance(error, RuntimeError) and "PytorchStreamReader" in str(error):
            raise DamagedCheckpointError(f"{self._name} is corrupted: its table of contents is damaged.") from error

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._file.seek(offset, whence)
        return self._file.tell()

    def readinto(self, buffer: Any) -> int:
        place = bisect(self._starts, self._file.tell())
        count: int = self._file.readinto(buffer)  # type: ignore[attr-defined]
        member = self._unchecked.get(self._starts[place - 1]) if place else None
        if member is not None and member.file_size == count and zlib.crc32(memoryview(buffer)[:count]) == member.CRC:
            del self._unchecked[member.header_offset]
        return count

    def _check(self, with_tensors: bool) -> None:
        try:
            for start, member in list(self._unchecked.items()):
                if self._archive is not None and (
                    with_tensors or not member.filename.rpartition("/data/")[2].isdigit()
                ):
                    with self._archive.open(member) as content:
                        while content.read(_CHUNK_BYTES):
                            pass
                    del self._unchecked[start]
        except Exception as error:
            raise DamagedCheckpointError(f"{self._name} is corrupted: {error}.") from error


def verify(file: IO[bytes], name: str) -> None:
    """Raise unless the file is whole."""
    with CheckedFile(file, name):
        pass


def _open_archive(file: IO[bytes], name: str) -> zipfile.ZipFile | None:
    start = file.read(len(_ZIP_START))
    if not start:
        raise DamagedCheckpointError(f"{name} is incomplete: the file is empty.")
    if start.startswith(_PICKLE_START):
        return None
    if not _ZIP_START.startswith(start):
        raise DamagedCheckpointError(f"{name} is not a checkpoint: torch.save did not write it.")
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise DamagedCheckpointError(f"{name} is incomplete: its end is missing or unreadable.") from error
    if not any(member.endswith("data.pkl") for member in archive.namelist()):
        raise DamagedCheckpointError(f"{name} is not a checkpoint: torch.save did not write it.")
    return archive
