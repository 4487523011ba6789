"""Logging learning rates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import torch

from ...errors import MisconfigurationException
from ...utils.messages import unknown_choice
from .callback import Callback
from .run_queries import is_logging_step, is_resuming_inside_epoch, log_row, require_logger

if TYPE_CHECKING:
    from ..module import LightningModule
    from ..trainer import Trainer


class LearningRateMonitor(Callback):
    """Logs the learning rate of each parameter group, as `lr-Adam`, or `lr-Adam/pg1` and so on for several.

    The `"name"` of a scheduler's dict replaces `lr-Adam`, and the `"name"` of a parameter group replaces `pg1`.

    Args:
        logging_interval: `"step"`, `"epoch"`, or None for each scheduler's own interval.
        log_momentum: Whether to add `<name>-momentum`, which for Adam is the first beta.
        log_weight_decay: Whether to add `<name>-weight_decay`.

    Attributes:
        lrs: For each name, the rates that were logged.
    """

    def __init__(
        self,
        logging_interval: Literal["step", "epoch"] | None = None,
        log_momentum: bool = False,
        log_weight_decay: bool = False,
    ) -> None:
        if logging_interval not in (None, "step", "epoch"):
            raise unknown_choice("logging_interval", logging_interval, ("step", "epoch", None))
        self.logging_interval = logging_interval
        self.log_momentum = log_momentum
        self.log_weight_decay = log_weight_decay
        self.lrs: dict[str, list[float]] = {}
        self.last_momentum_values: dict[str, float] = {}
        self.last_weight_decay_values: dict[str, float] = {}

    def state_dict(self) -> dict[str, Any]:
        if self.lrs:
            return {"lrs": {name: list(rates) for name, rates in self.lrs.items()}}
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.lrs = {name: list(rates) for name, rates in state_dict["lrs"].items()}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require_logger(self, trainer)
        kept = self.lrs if trainer.global_step else {}
        self.lrs = {name: kept.get(name, []) for name, _, _ in _named_groups(trainer)}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not is_resuming_inside_epoch(trainer):
            self._log(trainer, "epoch")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        progress = trainer.fit_loop.progress
        if not progress.window_batches and is_logging_step(trainer, progress.windows + 1):
            self._log(trainer, "step")

    def _log(self, trainer: Trainer, now: str) -> None:
        row = {}
        for name, group, interval in _named_groups(trainer):
            if name not in self.lrs and name.endswith("/pg1"):
                self._rename(trainer, name.removesuffix("/pg1"), name)
            if (self.logging_interval or interval or now) != now:
                continue
            row[name] = float(group["lr"])
            self.lrs.setdefault(name, []).append(row[name])
            if self.log_momentum:
                momentum = group["betas"][0] if "betas" in group else group.get("momentum", 0)
                row[f"{name}-momentum"] = self.last_momentum_values[f"{name}-momentum"] = float(momentum)
            if self.log_weight_decay:
                decay = float(group.get("weight_decay", 0))
                row[f"{name}-weight_decay"] = self.last_weight_decay_values[f"{name}-weight_decay"] = decay
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in row.items()})
        log_row(trainer, row, trainer.fit_loop.progress.windows)

    def _rename(self, trainer: Trainer, old: str, new: str) -> None:
        """A group that was the only one has got company."""
        for values in (self.lrs, self.last_momentum_values, self.last_weight_decay_values, trainer.callback_metrics):
            named: dict[str, Any] = values
            for ending in ("", "-momentum", "-weight_decay"):
                if old + ending in named:
                    named[new + ending] = named.pop(old + ending)


def _named_groups(trainer: Trainer) -> Iterator[tuple[str, dict[str, Any], str | None]]:
    """Each parameter group, with its name and its scheduler's interval."""
    scheduled = [
        (config.scheduler.optimizer, config.name, config.interval)
        for config in trainer.lr_scheduler_configs
        if hasattr(config.scheduler, "optimizer")
    ]
    others = [(each, None, None) for each in trainer.optimizers if all(each is not known for known, _, _ in scheduled)]
    seen: Counter[str] = Counter()
    for optimizer, name, interval in [*scheduled, *others]:
        if name is None:
            name = f"lr-{type(optimizer).__name__}"
            seen[name] += 1
            name += f"-{seen[name] - 1}" if seen[name] > 1 else ""
        groups = optimizer.param_groups
        labels = [group.get("name", f"pg{index}" if len(groups) > 1 else None) for index, group in enumerate(groups, 1)]
        if len(set(labels)) < len(labels):
            raise MisconfigurationException(
                f"The parameter groups of {name} are named {labels}, so one's rate would hide another's. Rename one."
            )
        for group, label in zip(groups, labels, strict=True):
            if "lr" in group and group["lr"] is not None:
                yield f"{name}/{label}" if label else name, group, interval
