"""Ending training before its time, with a checkpoint to go on from."""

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
    strategy = run.strategy
    requeues = number == requeue_signal(strategy)
    run.identity = replace(run.identity, awaits_requeue=requeues)
    outcome = save_for_resuming(run, requeues)
    rank_zero_info(f"{signal.Signals(number).name} stopped training at step {run.progress.global_step}. {outcome}")
    resume_point.freeze()
    if requeues:
        assert isinstance(strategy.cluster_environment, SLURMEnvironment)
        strategy.ranks.on_rank_zero(strategy.cluster_environment.requeue)
    raise stop_exception(number)


def save_for_resuming(run: Run, requeues: bool = False) -> str:
    """Save a checkpoint of this very step, and return a sentence about it. Every rank has to call this."""
    savers = [callback for callback in run.settings.callbacks if isinstance(callback, ModelCheckpoint)]
    if not (savers or requeues) or run.settings.fast_dev_run:
        return "Checkpointing is off, so nothing was saved."
    if savers:
        path = next((saver for saver in savers if saver.save_last), savers[0]).save_interrupted(run.hooks.trainer)
    else:  # the job would start over for ever
        path = os.path.join(run.settings.default_root_dir, f"hpc_ckpt_{run.identity.job}.ckpt")
        run.hooks.trainer.save_checkpoint(path)
    run.strategy.ranks.on_rank_zero(run.strategy.checkpoint_io.teardown)
    return f"To go on, pass ckpt_path='last' or {path!r}."
