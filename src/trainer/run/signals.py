"""Preemption: a signal sets a flag, and at the end of the step all ranks save and stop."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from ...errors import Preempted
from ...plugins.environments import SLURMEnvironment
from ...utils.messages import is_interactive, rank_zero_info
from ..callbacks.model_checkpoint import ModelCheckpoint

if TYPE_CHECKING:
    from ..trainer import Trainer


class Signals:
    """Notes the stop signal that this process has received during `fit`."""

    def __init__(self) -> None:
        self.received: int | None = None

    @contextmanager
    def listening(self, trainer: Trainer) -> Iterator[None]:
        """Handle stop signals inside the block. Handlers that the program had set are still called."""
        self.received = None
        requeue_signal = _requeue_signal(trainer)
        numbers = {signal.SIGTERM, signal.SIGINT, getattr(signal, "SIGUSR1", None), requeue_signal} - {None}
        # A spawned rank hears Ctrl-C twice, from the terminal and from its parent. The parent counts the presses.
        counts_presses = not trainer.strategy.launcher.returns_from_other_process
        previous: dict[Any, Any] = {}

        def handle(number: int, frame: FrameType | None) -> None:
            if number == signal.SIGINT and self.received is not None and counts_presses:
                raise KeyboardInterrupt
            self.received = self.received or number
            if callable(previous[number]) and previous[number] is not signal.default_int_handler:
                previous[number](number, frame)

        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            assert number is not None
            previous[number] = signal.getsignal(number)
            signal.signal(number, handle)
        try:
            yield
        finally:
            for number, handler in previous.items():
                if signal.getsignal(number) is handle:
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _requeue_signal(trainer: Trainer) -> signal.Signals | None:
    environment = trainer.strategy.cluster_environment
    return (
        environment.requeue_signal if isinstance(environment, SLURMEnvironment) and environment.auto_requeue else None
    )


def preempt(trainer: Trainer, number: int) -> NoReturn:
    """Save, and end the run. Every rank calls this at the same step."""
    strategy, name = trainer.strategy, signal.Signals(number).name
    savers = [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]
    if savers and not trainer.fast_dev_run:
        path = next((saver for saver in savers if saver.save_last), savers[0]).save_interrupted(trainer)
        strategy.on_rank_zero(strategy.checkpoint_io.teardown)
        rank_zero_info(
            f"{name} stopped training at step {trainer.global_step}. To go on, pass ckpt_path='last' or {path!r}."
        )
    else:
        rank_zero_info(
            f"{name} stopped training at step {trainer.global_step}. Checkpointing is off, so nothing was saved."
        )
    trainer.fit_loop.resume_point.freeze()
    if number == _requeue_signal(trainer):
        assert isinstance(strategy.cluster_environment, SLURMEnvironment)
        strategy.on_rank_zero(strategy.cluster_environment.requeue)
    raise stop_exception(number)


def stop_exception(number: int) -> BaseException:
    """What a run ends with after a signal. At a prompt, Ctrl-C must not end Python."""
    return KeyboardInterrupt() if number == signal.SIGINT and is_interactive() else Preempted(number)
