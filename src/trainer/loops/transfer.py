"""Bringing a batch to the device, with the hooks around that."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..module_hooks import DataHooks
from ..run.hooks import Hook, is_overridden

if TYPE_CHECKING:
    from ..trainer import Trainer


def batch_transfer(trainer: Trainer) -> Callable[[Any, int], Any]:
    """The function that takes a batch and its loader's index, and returns the batch ready for the step."""
    strategy, convert = trainer.strategy, trainer.precision_plugin.convert_input

    def overriding(name: str) -> Hook | None:
        for owner in (trainer._datamodule_in_use, trainer.lightning_module):
            if is_overridden(name, owner, DataHooks):
                return Hook(name, trainer._metrics, {"owner": getattr(owner, name)})
        return None

    before, move, after = map(
        overriding, ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
    )
    device, to_device = strategy.root_device, strategy.batch_to_device

    def transfer(batch: Any, dataloader_idx: int) -> Any:
        batch = convert(batch)
        if before:
            batch = before(batch, dataloader_idx)
        batch = move(batch, device, dataloader_idx) if move else to_device(batch, device, dataloader_idx)
        return after(batch, dataloader_idx) if after else batch

    return trainer._timed("batch_to_device", transfer)
