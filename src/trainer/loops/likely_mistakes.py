"""Warnings about a training run that works, but hardly as it was meant to."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

from ...errors import MisconfigurationException, PossibleUserWarning
from ...integrations.modules import AnyRunningNorm
from ...loggers.logger import DummyLogger
from ...utils.messages import rank_zero_warn
from ..run.run import Run


def before_first_batch(run: Run) -> None:
    """Look at the run once every hook has had its chance to set it up."""
    if names := list(_trained_in_evaluation_mode(run.module, type(run.module).__name__)):
        rank_zero_warn(
            f"These modules are trained in evaluation mode, so without dropout: {', '.join(names[:3])}. "
            "from_pretrained leaves them so. Call .train(), or .requires_grad_(False) if they are not to learn.",
            PossibleUserWarning,
        )
    if run.module.automatic_optimization:
        for config in run.scheduler_configs:
            is_cycle = isinstance(config.scheduler, OneCycleLR)
            if is_cycle and config.interval == "epoch" and config.scheduler.total_steps > run.settings.max_epochs + 1:
                steps = config.scheduler.total_steps
                message = (
                    f"OneCycleLR has {steps} steps, but is stepped only once an epoch. Return it as "
                    "{'scheduler': ..., 'interval': 'step'}."
                )
                # With another number, it may be a schedule by epoch in a run that is cut short.
                if config._has_default_interval and steps == run.hooks.trainer.estimated_stepping_batches:
                    raise MisconfigurationException(f"{message} If epochs are meant, say 'interval': 'epoch'.")
                rank_zero_warn(message, PossibleUserWarning)
    if run.strategy.root_device.type == "cpu" and torch.cuda.device_count():
        rank_zero_warn("There is a GPU, but training runs on the CPU. Pass accelerator='auto'.", PossibleUserWarning)


def _trained_in_evaluation_mode(module: nn.Module, name: str) -> Iterator[str]:
    if module.training:
        for child_name, child in module.named_children():
            yield from _trained_in_evaluation_mode(child, f"{name}.{child_name}")
    # A lone batch norm in that mode has had its statistics frozen on purpose.
    elif not isinstance(module, AnyRunningNorm) and any(each.requires_grad for each in module.parameters()):
        yield name


def after_last_batch(run: Run) -> None:
    """Say so if what was logged by step has never reached a logger."""
    settings = run.settings
    steps = run.progress.windows
    has_logger = any(not isinstance(logger, DummyLogger) for logger in settings.loggers)
    if has_logger and steps < settings.log_every_n_steps and not run.agreement.should_stop and run.metrics.step_row():
        rank_zero_warn(
            f"The loggers got no values of single steps: training took {steps} steps, and log_every_n_steps is "
            f"{settings.log_every_n_steps}. Lower that.",
            PossibleUserWarning,
        )
