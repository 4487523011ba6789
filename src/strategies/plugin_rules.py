"""Which precision plugins and checkpoint plugins go with a strategy's plan."""

from ..errors import MisconfigurationException
from ..integrations.grad_scaler import ShardedScaler
from ..plugins.io.checkpoint_io import AsyncCheckpointIO, TorchCheckpointIO
from ..plugins.precision import PRECISIONS, MixedPrecision, Precision
from ..plugins.precision.fsdp import DTYPES, FSDPPrecision
from .strategy import Strategy


def precision_named(name: str, strategy: Strategy) -> Precision:
    """Build the plugin that `precision=name` means under the strategy."""
    plan = strategy.plan
    device = strategy.root_device.type
    if plan.fsdp is not None and plan.model_parallel is None and name in DTYPES:
        return FSDPPrecision(name, device=device)
    # A rank that skipped a step alone would leave the others waiting for its part of the update.
    if name == "16-mixed" and (plan.is_sharded or (plan.ddp is not None and plan.ddp.shards_optimizer)):
        return MixedPrecision(name, device, ShardedScaler(device))
    return PRECISIONS[name](device)


def adapt_precision(strategy: Strategy) -> None:
    """Raise if the strategy cannot work with its plugin."""
    plan = strategy.plan
    precision = strategy.precision_plugin
    device = strategy.root_device.type
    if not plan.is_sharded:
        return
    precision.caches_casts = False  # the copies would add up to the whole model
    scaler = getattr(precision, "scaler", None)
    if scaler is not None and not isinstance(scaler, ShardedScaler) and not hasattr(scaler, "process_group"):
        raise MisconfigurationException(
            f"Under {type(strategy).__name__} a rank sees only its part of the gradients, so a {type(scaler).__name__} "
            "might skip a step on some ranks only. Use precision='16-mixed', or give the plugin a "
            "fulmen.plugins.ShardedScaler."
        )
    if plan.model_parallel is None and isinstance(precision, FSDPPrecision) and precision.device != device:
        raise MisconfigurationException(f"This FSDPPrecision is for {precision.device!r}. Pass it device={device!r}.")


def check_checkpoint_io(strategy: Strategy) -> None:
    """Raise if the strategy's plugin cannot write its checkpoints."""
    plugin = strategy.checkpoint_io
    writer = plugin.checkpoint_io if isinstance(plugin, AsyncCheckpointIO) else plugin
    if strategy.plan.saves_shards and type(writer).save_checkpoint is not TorchCheckpointIO.save_checkpoint:
        raise MisconfigurationException(
            f"Sharded checkpoints are written by all ranks together, which {type(writer).__name__} "
            "cannot do. Remove that plugin, or have the strategy save one file."
        )
