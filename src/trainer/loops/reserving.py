"""Getting ready for the first asynchronous save."""

from torch import Tensor

from ...integrations.dtensor import local_part
from ...plugins.io.checkpoint_io import AsyncCheckpointIO
from ..run.run import Run


def reserve_snapshot(run: Run) -> None:
    """Call it after an update, when the optimizers have their state.

    Frozen weights are left out: they may be far more than the host can spare, and may never be saved.
    """
    strategy = run.strategy
    plugin = run.strategy.checkpoint_io
    saves_shards = strategy.plan.saves_shards
    if not isinstance(plugin, AsyncCheckpointIO) or not (saves_shards or strategy.is_global_zero):
        return
    states = (state for optimizer in run.optimizers for state in optimizer.state.values() if isinstance(state, dict))
    tensors: list[Tensor] = [each for each in run.module.parameters() if each.requires_grad]
    tensors += [value for state in states for value in state.values() if isinstance(value, Tensor)]
    plugin.reserve(list(map(local_part, tensors)) if saves_shards else tensors)
