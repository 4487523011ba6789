"""Stepping the learning-rate schedulers."""

from ...utils.messages import rank_zero_warn
from ..run.run import Run


def step_schedulers(run: Run, interval: str, on_plateau: bool, count: int) -> None:
    """Step those of one kind whose frequency divides `count`, the number of this batch or epoch."""
    if not run.module.automatic_optimization:
        return
    for config in run.scheduler_configs:
        if config.interval != interval or config.reduce_on_plateau != on_plateau:
            continue
        is_due = not count % config.frequency
        if interval == "step" and not on_plateau and is_due == bool(run.progress.windows % config.frequency):
            rank_zero_warn(
                f"{type(config.scheduler).__name__} is not stepped once in {config.frequency} optimizer steps: as in "
                "Lightning, its frequency counts batches, and starts over in each epoch. To count steps, use "
                "frequency=1 and a schedule that does, such as StepLR(optimizer, step_size)."
            )
        if not is_due:
            continue
        if interval == "step" and run.strategy.precision_plugin.skipped_last_step():
            return
        metric = None
        if on_plateau:
            metric = run.metrics.monitored(str(config.monitor), type(config.scheduler).__name__, config.strict)
            if metric is None:
                continue
        step = run.hooks.lr_scheduler_step or run.module.lr_scheduler_step
        step(config.scheduler, metric)
