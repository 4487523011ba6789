"""Stepping the learning-rate schedulers."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..trainer import Trainer


def step_schedulers(trainer: Trainer, interval: str, on_plateau: bool, count: int) -> None:
    """Step those of one kind whose frequency divides `count`, the number of this batch or epoch."""
    if not trainer.lightning_module.automatic_optimization:
        return
    for config in trainer.lr_scheduler_configs:
        if config.interval != interval or config.reduce_on_plateau != on_plateau or count % config.frequency:
            continue
        if interval == "step" and trainer.precision_plugin.skipped_last_step():
            return
        metric = None
        if on_plateau:
            metric = trainer._metrics.monitored(str(config.monitor), type(config.scheduler).__name__, config.strict)
            if metric is None:
                continue
        step = trainer._hooks.lr_scheduler_step or trainer.lightning_module.lr_scheduler_step
        step(config.scheduler, metric)
