"""What several callbacks need to know about the run that they are in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from ...errors import MisconfigurationException
from ...integrations.dtensor import local_part
from ...strategies.mesh import MeshStrategy
from ...utils.shards import as_part_of, is_partial
from ..metrics import to_floats

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer


def is_logging_step(trainer: Trainer, window: int) -> bool:
    """Whether the Trainer logs a row after the accumulation window with this number, counted from 1."""
    return bool(trainer.log_every_n_steps) and window % trainer.log_every_n_steps == 0


def is_resuming_inside_epoch(trainer: Trainer) -> bool:
    """In `on_train_epoch_start`: whether the run that was saved had already begun this epoch."""
    return trainer.fit_loop.progress.in_epoch


def is_too_early_for(trainer: Trainer, metric: str) -> bool:
    """Whether a metric is missing only because the first validation is yet to come. All ranks have to call this."""
    return trainer.fit_loop.validation.awaits_first and not trainer._current_run.metrics.has_on_any_rank(metric)


def monitored(trainer: Trainer, metric: str, user: object, strict: bool = True) -> Tensor | None:
    """A metric to decide on, the same on every rank. All ranks have to call this."""
    return trainer._current_run.metrics.monitored(metric, type(user).__name__, strict)


def log_row(trainer: Trainer, row: Mapping[str, Any], step: int) -> None:
    """Send values straight to the loggers."""
    if row:
        for logger in trainer.loggers:
            logger.log_metrics(to_floats(row), step=step)
            logger.save()


def require_logger(callback: object, trainer: Trainer) -> None:
    """Raise if what the callback records would go nowhere."""
    if not trainer.loggers:
        raise MisconfigurationException(
            f"{type(callback).__name__} writes to the Trainer's logger, but logger=False. Add a logger, or remove it."
        )


def is_sharded(module: LightningModule) -> bool:
    """Whether this process holds only a part of some weights."""
    return any(map(is_partial, module.parameters()))


def require_known_sharding(user: object, module: LightningModule) -> None:
    """Raise if the weights are sharded, but not by the strategy, which therefore cannot save copies of them."""
    if not isinstance(module.trainer.strategy, MeshStrategy):
        require_whole_weights(user, module)


def copy_of(tensor: Tensor, device: Any) -> Tensor:
    """A copy on `device`, or for `None` where the tensor is. That of a sharded tensor is sharded alike."""
    return as_part_of(tensor, local_part(tensor).detach().to(device, copy=True))


def for_saving(trainer: Trainer, tensors: Any) -> Any:
    """Nested copies of weights as they go into a checkpoint. All ranks have to call this."""
    strategy = trainer.strategy
    if not isinstance(strategy, MeshStrategy):
        return tensors
    return apply_to_collection(tensors, Tensor, strategy.models.for_saving)


def require_whole_weights(user: object, module: LightningModule) -> None:
    """Raise under a strategy that shards the weights."""
    if is_sharded(module):
        raise MisconfigurationException(
            f"{type(user).__name__} needs whole weights in each process, but {type(module.trainer.strategy).__name__} "
            "shards them. Use strategy='ddp', or leave it out."
        )
