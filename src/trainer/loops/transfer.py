"""Bringing a batch to the device, with the hooks around that."""

from collections.abc import Callable
from typing import Any

from ..module_hooks import DataHooks
from ..profilers.profiler import timed
from ..run.hooks import Hook, is_overridden
from ..run.run import Run


def data_hook(run: Run, name: str) -> Hook | None:
    """The data module's override of a hook, or else the module's."""
    for owner in (run.datamodule, run.module):
        if is_overridden(name, owner, DataHooks):
            return run.hook(name, owner)
    return None


def batch_transfer(run: Run) -> Callable[[Any, int], Any]:
    """The function that takes a batch and its loader's index, and returns the batch ready for the step."""
    strategy = run.strategy
    convert = run.strategy.precision_plugin.convert_batch

    names = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    before, move, after = (data_hook(run, name) for name in names)
    device = strategy.root_device
    to_device = strategy.batch_to_device

    def transfer(batch: Any, dataloader_idx: int) -> Any:
        batch = convert(batch)
        if before:
            batch = before(batch, dataloader_idx)
        if move:
            batch = move(batch, device, dataloader_idx)
        else:
            batch = to_device(batch, device, dataloader_idx)
        return after(batch, dataloader_idx) if after else batch

    return timed(run.settings.profiler, "batch_to_device", transfer)
