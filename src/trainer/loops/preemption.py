"""Ending training after a stop signal."""

import os
import signal
from dataclasses import replace
from typing import NoReturn

from ...plugins.environments import SLURMEnvironment
from ...utils.messages import rank_zero_info
from ..callbacks.model_checkpoint import ModelCheckpoint
from ..checkpoints.point import ResumePoint
from ..run.run import Run
from ..run.signals import requeue_signal, stop_exception


def preempt(run: Run, resume_point: ResumePoint, number: int) -> NoReturn:
    """Save, and end the run. Every rank calls this at the same step."""
    strategy, stopped = (
        run.strategy,
        f"{signal.Signals(number).name} stopped training at step {run.progress.global_step}",
    )
    savers = [callback for callback in run.settings.callbacks if isinstance(callback, ModelCheckpoint)]
    requeues = number == requeue_signal(strategy)
    run.identity = replace(run.identity, awaits_requeue=requeues)
    if (savers or requeues) and not run.settings.fast_dev_run:
        if savers:
            path = next((saver for saver in savers if saver.save_last), savers[0]).save_interrupted(run.hooks.trainer)
        else:  # the job would start over for ever
            path = os.path.join(run.settings.default_root_dir, f"hpc_ckpt_{run.identity.job}.ckpt")
            run.hooks.trainer.save_checkpoint(path)
        strategy.on_rank_zero(strategy.checkpoint_io.teardown)
        rank_zero_info(f"{stopped}. To go on, pass ckpt_path='last' or {path!r}.")
    else:
        rank_zero_info(f"{stopped}. Checkpointing is off, so nothing was saved.")
    resume_point.freeze()
    if requeues:
        assert isinstance(strategy.cluster_environment, SLURMEnvironment)
        strategy.on_rank_zero(strategy.cluster_environment.requeue)
    raise stop_exception(number)
