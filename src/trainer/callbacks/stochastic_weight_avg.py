"""Stochastic weight averaging."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.optim.swa_utils import SWALR, get_swa_avg_fn

from ...data.source import END
from ...errors import MisconfigurationException
from ...integrations.dtensor import local_part
from ...integrations.modules import AnyBatchNorm
from ...utils.messages import unknown_choice
from ...utils.shards import as_part_of, is_partial, shard_like
from ..metrics.buffer import DROPPED
from ..optimizers import LRSchedulerConfig
from .callback import Callback
from .run_queries import copy_of, for_saving, is_resuming_inside_epoch, require_known_sharding

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer


class StochasticWeightAveraging(Callback):
    """Anneals to a constant learning rate for the last epochs, and ends with the mean of their starting weights.

    Batch-norm statistics are then measured again, in one pass over the training data that updates nothing else.

    Args:
        swa_lrs: The constant rate, or one for each parameter group.
        swa_epoch_start: The epoch in which this begins, counted from 1, or that as a fraction of all epochs.
        annealing_epochs: How many epochs it takes to reach `swa_lrs`.
        annealing_strategy: `"cos"` or `"linear"`.
        avg_fn: Takes the average, the current weights and the number averaged so far, and returns the new average.
        device: Where the average is kept, or None for the module's device.
    """

    def __init__(
        self,
        swa_lrs: float | list[float],
        swa_epoch_start: int | float = 0.8,
        annealing_epochs: int = 10,
        annealing_strategy: Literal["cos", "linear"] = "cos",
        avg_fn: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
        device: torch.device | str | None = "cpu",
    ) -> None:
        if not all(
            isinstance(rate, float) and rate > 0 for rate in (swa_lrs if isinstance(swa_lrs, list) else [swa_lrs])
        ):
            raise MisconfigurationException(f"swa_lrs={swa_lrs!r} must be a positive float, or a list of them.")
        if not (0 <= swa_epoch_start <= 1 if isinstance(swa_epoch_start, float) else swa_epoch_start >= 1):
            raise MisconfigurationException(
                f"swa_epoch_start={swa_epoch_start!r} must be an epoch from 1 up, or a fraction between 0 and 1."
            )
        if annealing_strategy not in ("cos", "linear"):
            raise unknown_choice("annealing_strategy", annealing_strategy, ("cos", "linear"))
        self._swa_lrs = swa_lrs
        self._swa_epoch_start = swa_epoch_start
        self._avg_fn = avg_fn
        self._device = device
        self._annealing_epochs = annealing_epochs
        self._annealing_strategy = annealing_strategy
        self._max_epochs = 0
        self._reset()

    def _reset(self) -> None:
        self.n_averaged = 0
        self._average: list[Tensor] = []
        self._scheduler: SWALR | None = None
        self._scheduler_state: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scheduler": None}

    @property
    def _has_shards(self) -> bool:
        return any(map(is_partial, self._average))

    @property
    def swa_start(self) -> int:
        """The first epoch that is averaged, counted from 0."""
        start = self._swa_epoch_start
        return max((int(self._max_epochs * start) if isinstance(start, float) else start) - 1, 0)

    @property
    def swa_end(self) -> int:
        """The last epoch that is averaged, counted from 0."""
        return self._max_epochs - 1

    def state_dict(self) -> dict[str, Any]:
        scheduler = self._scheduler.state_dict() if self._scheduler else self._scheduler_state
        return {
            "n_averaged": self.n_averaged,
            "average": None if self._has_shards else list(self._average),  # see `on_save_checkpoint`
            "scheduler_state": {name: value for name, value in scheduler.items() if not callable(value)},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["n_averaged"] and "average" not in state_dict:
            raise MisconfigurationException(
                "Lightning saved this checkpoint while it was averaging. Resume from one before swa_epoch_start."
            )
        self.n_averaged = int(state_dict["n_averaged"])
        if (average := state_dict.get("average", ())) is not None:
            self._average = list(average)
        self._scheduler_state = state_dict["scheduler_state"] or {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._reset()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require_known_sharding(self, pl_module)
        self._max_epochs = trainer.max_epochs or -1
        if not pl_module.automatic_optimization or len(trainer.optimizers) > 1 or len(trainer.lr_scheduler_configs) > 1:
            raise MisconfigurationException(
                "StochasticWeightAveraging needs automatic optimization, one optimizer and at most one scheduler. "
                "WeightAveraging needs none of these."
            )
        if self.n_averaged and not self._average:
            raise MisconfigurationException(
                "This checkpoint was saved after spawned ranks had ended, and lacks their shards of the average. "
                "Resume from one that was saved during the run."
            )
        if self.n_averaged:
            self._take_over_schedule(trainer)
            self._average = [
                shard_like(parameter, average, torch.device("cpu")) if is_partial(parameter) else average
                for parameter, average in zip(pl_module.parameters(), self._average, strict=True)
            ]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._max_epochs >= 0:
            return
        steps_of_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        if trainer.max_steps > 0 and 0 < steps_of_epoch < math.inf:
            self._max_epochs = math.ceil(trainer.max_steps / math.ceil(steps_of_epoch))
        elif isinstance(self._swa_epoch_start, float):
            raise MisconfigurationException(
                f"swa_epoch_start={self._swa_epoch_start} is a fraction of the epochs, whose number is not known. "
                "Give an epoch, or set max_epochs."
            )

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.n_averaged:  # the scheduler in use is this callback's, and its state would not fit the module's
            checkpoint["lr_schedulers"] = []
        if self._has_shards:  # gathering them takes all ranks
            checkpoint["callbacks"][self.state_key]["average"] = for_saving(trainer, self._average)

    def _take_over_schedule(self, trainer: Trainer) -> None:
        (optimizer,) = trainer.optimizers
        rates = [group["lr"] for group in optimizer.param_groups]
        swa_lrs: Any = self._swa_lrs
        self._scheduler = SWALR(optimizer, swa_lrs, self._annealing_epochs, self._annealing_strategy)
        vars(self._scheduler).update(self._scheduler_state)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        trainer.lr_scheduler_configs[:] = [LRSchedulerConfig(self._scheduler)]

    @torch.no_grad()
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch < self.swa_start or is_resuming_inside_epoch(trainer):
            return
        current = [copy_of(parameter, self._device) for parameter in pl_module.parameters()]
        if self.n_averaged:
            average = self._avg_fn or get_swa_avg_fn()
            count = torch.tensor(self.n_averaged)
            for index, (old, new) in enumerate(zip(self._average, current, strict=True)):
                part = local_part(new)
                current[index] = as_part_of(new, average(local_part(old).to(part), part, count))
        else:
            self._take_over_schedule(trainer)
        self._average = current
        self.n_averaged += 1

    @torch.no_grad()
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.n_averaged and trainer.current_epoch > self.swa_end:
            for parameter, average in zip(pl_module.parameters(), self._average, strict=True):
                local_part(parameter).copy_(local_part(average))
            _measure_batch_norms(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._average = [weights.cpu() for weights in self._average]

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._average = [weights.cpu() for weights in self._average]


def _measure_batch_norms(trainer: Trainer, module: LightningModule) -> None:
    """What `swa_utils.update_bn` does, but through `training_step`, which knows how to feed the model a batch."""
    layers = [each for each in module.modules() if isinstance(each, AnyBatchNorm) and each.training]
    momenta = {layer: layer.momentum for layer in layers if layer.track_running_stats}
    if not momenta:
        return
    for layer in momenta:
        layer.reset_running_stats()
        layer.momentum = None
    run = trainer._current_run
    strategy = trainer.strategy
    transfer = trainer.fit_loop.transfer
    feed = run.train_feed
    feed.set_epoch(trainer.current_epoch)
    feed.open()
    run.metrics.buffer = DROPPED
    try:
        while strategy.reduce_boolean_decision((batch := feed.fetch()) is not END):
            arguments = (transfer(batch, 0), feed.delivered - 1)[: 1 + trainer.fit_loop.step.takes_index]
            if any(map(is_partial, module.parameters())):
                strategy.placed.run("training_step", False, *arguments)
            else:
                with trainer.precision_plugin.forward_context():
                    module.training_step(*arguments)
    finally:
        run.metrics.buffer = None
        feed.close()
        for layer, momentum in momenta.items():
            layer.momentum = momentum
    for statistic in (each for layer in momenta for each in (layer.running_mean, layer.running_var)):
        if statistic is not None and strategy.plan.syncs_buffers:
            statistic.copy_(strategy.reduce(statistic.clone()))
