"""Checkpoint I/O plugins: how a checkpoint gets to storage and back."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import torch

from ...utils import storage
from ...utils.secrets import hiding_passwords
from ...utils.storage import Path
from . import serialization
from .snapshots import HostBuffers, layout_of


class CheckpointIO(ABC):
    """Saves, loads and removes checkpoints. Pass one to `Trainer(plugins=...)`."""

    @abstractmethod
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None) -> None:
        """Write `checkpoint` to `path`."""

    @abstractmethod
    def load_checkpoint(self, path: Path, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        """Read the checkpoint at `path`."""

    @abstractmethod
    def remove_checkpoint(self, path: Path) -> None:
        """Delete the checkpoint at `path`."""

    def after_writes(self, action: Callable[[], None]) -> None:
        """Run `action` once all that was saved so far is in storage."""
        action()

    def teardown(self) -> None:
        """Called when a run ends. Returns only when all is written."""


def load_with(
    load: Callable[..., dict[str, Any]], path: Path, weights_only: bool | None, **kwargs: Any
) -> dict[str, Any]:
    """Call a `load_checkpoint`. An older one does not take `weights_only`, and a newer one may need it."""
    parameter = inspect.signature(load).parameters.get("weights_only")
    if weights_only is not None or (parameter and parameter.default is parameter.empty):
        kwargs["weights_only"] = weights_only
    return load(path, **kwargs)


class TorchCheckpointIO(CheckpointIO):
    """One `torch.save` file on any fsspec file system, written beside the target and then renamed."""

    @hiding_passwords()
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None) -> None:
        """Write `checkpoint` to `path`. `storage_options` go to the fsspec file system."""
        try:
            with storage.atomic_write(path, **(storage_options or {})) as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:
            # torch's writer hides a failed write behind an error of its own.
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            message = f"The checkpoint {os.fspath(path)} could not be written: {cause.strerror or cause}"
            raise (OSError(cause.errno, message) if cause.errno else type(cause)(message)) from error

    def load_checkpoint(
        self, path: Path, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        checkpoint: dict[str, Any] = serialization.load(path, map_location, weights_only)
        return checkpoint

    def remove_checkpoint(self, path: Path) -> None:
        storage.remove(path)


class AsyncCheckpointIO(CheckpointIO):
    """Takes a snapshot on the host and writes it in the background, one checkpoint at a time.

    A failed write raises in the training thread at the next save, or when the run ends.

    Args:
        checkpoint_io: The plugin that writes. The default is `TorchCheckpointIO`.
    """

    def __init__(self, checkpoint_io: CheckpointIO | None = None) -> None:
        self.checkpoint_io = checkpoint_io or TorchCheckpointIO()
        self._writer: ThreadPoolExecutor | None = None
        self._latest: Future[None] | None = None

    @cached_property
    def _buffers(self) -> HostBuffers:
        return HostBuffers()

    def reserve(self, tensors: list[torch.Tensor]) -> None:
        """Get memory for copies of these ready in the background, so that the first save is as quick as later ones."""
        if not self._buffers:
            self.after_writes(partial(self._buffers.reserve, list(map(layout_of, tensors))))

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path, storage_options: Any = None) -> None:
        save = self.checkpoint_io.save_checkpoint
        self.write_later(checkpoint, lambda snapshot: save(snapshot, path, storage_options=storage_options))

    def write_later(self, checkpoint: dict[str, Any], write: Callable[[dict[str, Any]], None]) -> None:
        """Take a snapshot now, and call `write` with it in the background."""
        self.wait()  # so that at most one snapshot is in memory
        snapshot = self._buffers.snapshot(checkpoint)
        self.after_writes(lambda: write(snapshot))

    def load_checkpoint(self, path: Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.wait()
        load = self.checkpoint_io.load_checkpoint
        if args:
            return load(path, *args, **kwargs)
        return load_with(load, path, kwargs.pop("weights_only", None), **kwargs)

    def remove_checkpoint(self, path: Path) -> None:
        self.after_writes(lambda: self.checkpoint_io.remove_checkpoint(path))

    def after_writes(self, action: Callable[[], None]) -> None:
        before = self._latest
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

        def run() -> None:
            if before is not None:
                before.result()  # nothing is pruned after a failed write
            torch.cuda.set_device(gpu)  # a new thread's is GPU 0, whatever the rank's is; -1 does nothing
            action()

        self._writer = self._writer or ThreadPoolExecutor(1, "fulmen-checkpoint")
        self._latest = self._writer.submit(run)

    def teardown(self) -> None:
        try:
            self.wait()
        finally:
            if self._writer is not None:
                self._writer.shutdown()
            self._writer = None
            self._buffers = HostBuffers()
            self.checkpoint_io.teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_writer": None, "_latest": None, "_buffers": HostBuffers()}

    def wait(self) -> None:
        """Return when all is written, or raise the error of a write."""
        latest = self._latest
        self._latest = None
        if latest is not None:
            latest.result()
