"""Stepping the learning-rate schedulers."""

from ..run.run import Run


def step_schedulers(run: Run, interval: str, on_plateau: bool) -> None:
    """Step those of one kind that are due after this optimizer step or epoch."""
    if not run.module.automatic_optimization:
        return
    count = run.progress.windows if interval == "step" else run.progress.epoch + 1
    for index, config in enumerate(run.scheduler_configs):
        if config.interval != interval or config.reduce_on_plateau != on_plateau or count % config.frequency:
            continue
        if interval == "step" and run.strategy.precision_plugin.skipped_last_step():
            return
        metric = None
        if on_plateau:
            name = str(config.monitor)
            metric = run.metrics.monitored(name, type(config.scheduler).__name__, config.strict)
            # A score that it has seen already would count as a lack of progress.
            if metric is None or not run.metrics.is_news(name, f"scheduler {index}"):
                continue
        step = run.hooks.lr_scheduler_step or run.module.lr_scheduler_step
        step(config.scheduler, metric)
