"""What runs inside loader workers: seeds that a resumed run can repeat, and surviving a preemption signal."""

import itertools
import multiprocessing
import os
import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, get_worker_info

from ..integrations.datasets import forget_saved_position, shares_epoch_with_workers
from ..utils.random_state import mix, seed_all, seed_each

_STOP_SIGNALS = {getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)}


class SeededIndices:
    """A batch's indices. Unpickling them, which a worker does just before it loads the batch, seeds the worker.

    The batch's randomness then depends on no earlier batch, so a resumed run need not load those.
    """

    def __init__(self, indices: Any, seed: tuple[int, int]) -> None:
        self.indices = indices
        self.seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_unwrap, (self.indices, self.seed)


def _seed_and_unwrap(indices: Any, seed: tuple[int, int]) -> Any:
    seed_all(*seed)
    return indices


class WorkerSetup:
    """A `worker_init_fn` around the user's own.

    Args:
        first_pass: For a stream in persistent workers, the number of its passes so far.
        epoch: For such a stream in training, the running epoch, in shared memory.
    """

    def __init__(
        self, own: Callable[[int], None] | None, rank: int, first_pass: int | None, epoch: torch.Tensor | None = None
    ) -> None:
        self.own = own
        self.rank = rank
        self.first_pass = first_pass
        self.epoch = epoch

    def __call__(self, worker_id: int) -> None:
        _outlive_stop_signals()
        info: Any = get_worker_info()
        if self.own is not None:
            self.own(worker_id)
        elif self.rank and os.environ.get("PL_SEED_WORKERS") == "1":
            seed_all(info.seed, self.rank)
        if self.first_pass is not None and not isinstance(info.dataset, IterDataPipe):
            _prepare_each_pass(info.dataset, self.first_pass, self.epoch)


def _prepare_each_pass(dataset: Any, first_pass: int, epoch: torch.Tensor | None) -> None:
    """Tell the stream each pass's epoch, and make its randomness follow from its number, not from the passes before."""
    # Each generator's seed comes from its own first state, so workers that the user seeded alike stay alike.
    origins = [
        mix(torch.get_rng_state().numpy().tobytes()),
        mix(random.getstate()),
        mix(np.random.get_state()[1].tobytes()),  # type: ignore[index]
    ]
    numbers = itertools.count(first_pass)
    kind = type(dataset)

    def __iter__(self: Any) -> Any:
        if number := next(numbers):
            seed_each(*(mix(origin, number) for origin in origins))
        if number > first_pass:  # for the first, this copy was made after the stream was told
            forget_saved_position(self)
            if epoch is not None and callable(getattr(self, "set_epoch", None)) and not shares_epoch_with_workers(self):
                self.set_epoch(int(epoch))
        return kind.__iter__(self)

    dataset.__class__ = type(kind.__name__, (kind,), {"__iter__": __iter__, "__slots__": ()})  # this worker's copy


def _outlive_stop_signals() -> None:
    """Ignore a signal sent to the whole job, so that the rank can finish its step. The loader's own still ends us."""
    if not hasattr(signal, "sigwaitinfo"):
        if hasattr(os, "setpgid"):
            os.setpgid(0, 0)
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    owner = getattr(multiprocessing.parent_process(), "pid", None)

    def listen() -> None:
        while True:
            received = signal.sigwaitinfo(_STOP_SIGNALS)
            if received.si_pid == owner and received.si_signo == signal.SIGTERM:
                os._exit(0)

    threading.Thread(target=listen, daemon=True).start()


@contextmanager
def holding_stop_signals() -> Iterator[None]:
    """Workers started inside the block inherit the blocked signals, so none can kill them before they are set up."""
    if not hasattr(signal, "sigwaitinfo"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
