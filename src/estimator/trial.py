"""One rank's part of an estimate: a real `fit`, in a process of its own that it may change at will."""

import ctypes
import functools
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch._C._distributed_c10d import TCPStore
from torch.utils._python_dispatch import _disable_current_modes

from ..data.combined import CombinedLoader
from ..errors import MisconfigurationException
from ..loggers.logger import DummyLogger
from ..parallel.checks.probing import compares_values
from ..strategies.strategy import Strategy
from ..trainer.callbacks.callback import Callback, Checkpoint
from ..trainer.callbacks.model_summary import ModelSummary
from ..trainer.callbacks.progress_bar import ProgressBar
from ..trainer.datamodule import LightningDataModule
from ..trainer.module import LightningModule
from ..trainer.trainer import Trainer
from ..weights.loading import reads_weights
from .as_on_cuda import behave_as_on_cuda
from .communicators import COMMUNICATOR_BYTES, Communicators
from .fake_ranks import FakeRanks, ImaginedCluster
from .fake_tensors import FakeTensors
from .memory_tracker import MemoryTracker
from .step_monitor import Measured, StepMonitor
from .traffic import described

FIXED_FLAGS = {
    "logger": DummyLogger(),
    **dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
    **dict.fromkeys(("limit_val_batches", "num_sanity_val_steps"), 0),
    **dict.fromkeys(("compile", "cuda_graph", "sync_batchnorm", "barebones", "fast_dev_run", "detect_anomaly"), False),
    **dict.fromkeys(("num_nodes", "default_root_dir", "profiler", "limit_train_batches", "max_time"), None),
    **dict.fromkeys(("val_check_interval", "deterministic", "report_stall_after"), None),
    "overfit_batches": 0.0,
    "use_distributed_sampler": False,
}
"""Those of the Trainer that a trial sets itself."""

_BATCHES = 100  # in the trial's epoch, of which a scheduler may take shares
_PR_SET_THP_DISABLE = 41


@dataclass
class Trial:
    """What to run, and on what hardware. With `samples`, the batch is cut down to that many."""

    build: Callable[[], LightningModule]
    data: Any
    flags: dict[str, Any]
    strategy: Any
    devices: int
    devices_per_node: int
    is_for_cuda: bool
    samples: int | None = None

    def hardware(self, rank: int) -> dict[str, Any]:
        """The Trainer's flags for one rank, on the CPU."""
        per_node = min(self.devices, self.devices_per_node)
        given = self.flags.get("plugins") or []
        plugins = [
            *(given if isinstance(given, list | tuple) else [given]),
            ImaginedCluster(rank, self.devices, per_node),
        ]
        sizes = {"devices": per_node, "num_nodes": self.devices // per_node}
        return {"accelerator": "cpu", "strategy": self.strategy, "plugins": plugins, **sizes}


def trial_store() -> Any:
    """That through which the processes of a trial talk."""
    return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(minutes=10))


def run_rank(trial: Trial, representatives: list[int]) -> list[dict[str, Any]]:
    """The fields of an `Estimate` for each rank that is run."""
    run_ranks = sorted(set(representatives))
    own = int(os.environ["LOCAL_RANK"])
    store = trial_store()
    with tempfile.TemporaryDirectory() as folder:
        result = _measure(trial, run_ranks[own], FakeRanks(run_ranks[own], representatives, store), folder)
    store.set(f"result/{own}", pickle.dumps(result))
    return [pickle.loads(store.get(f"result/{each}")) for each in range(len(run_ranks))]


def _measure(trial: Trial, rank: int, fake_ranks: FakeRanks, folder: str) -> dict[str, Any]:
    run = FakeRun(trial, rank, fake_ranks)
    monitor = StepMonitor(run.tracker, run.mode.sent)
    run.mode.before_backward = monitor.note_backward
    strategy = run.fit(monitor, folder)
    warnings = monitor.warnings() + [
        f"The step calls {name} on what the model computes, so its shapes depend on values. Zeros stood in."
        for name in sorted(run.mode.guessed)
    ]
    is_offloaded = trial.is_for_cuda and bool(getattr(strategy, "cpu_offload", False))
    if trial.is_for_cuda and strategy.plan.offloads_optimizer:
        warnings.append("The optimizer's state is counted as if it were on the device, so the peak is too high.")
    traffic = described(monitor.sent(run.accumulated), strategy.topology.sizes, trial.devices_per_node)
    sizes = monitor.sizes(is_offloaded)
    sizes["communicators"] = run.communicators.count * COMMUNICATOR_BYTES if trial.is_for_cuda else 0
    return {"rank": rank, **sizes, "traffic": traffic, "warnings": tuple(warnings)}


class FakeRun:
    """A `fit` without its arithmetic. It changes this process for good.

    Attributes:
        accumulated: The batches of an update, of which two at most are run.
    """

    accumulated: int
    communicators: Communicators

    def __init__(self, trial: Trial, rank: int, fake_ranks: FakeRanks) -> None:
        _take_over_process(trial.is_for_cuda)
        self._trial = trial
        self._rank = rank
        self._fake_ranks = fake_ranks
        self.mode = FakeTensors(fake_ranks)
        self.tracker = MemoryTracker()

    def fit(self, monitor: Callback, folder: str) -> Strategy:
        """Train until `monitor` raises `Measured`."""
        trial = self._trial
        flags = {"max_epochs": None if "max_steps" in trial.flags else 1, **trial.flags, **FIXED_FLAGS}
        flags |= trial.hardware(self._rank) | {"callbacks": [*_that_train(flags.get("callbacks")), monitor]}
        flags["default_root_dir"] = folder
        trainer = Trainer(**flags)
        if getattr(plugin := trainer.strategy.precision_plugin, "device", "cpu") != "cpu":
            raise MisconfigurationException(
                f"This {type(plugin).__name__} would not act on the CPU, where the estimate runs. Give the precision "
                "by its name, or the plugin device='cpu'."
            )
        self.accumulated = trainer.accumulate_grad_batches
        trainer.accumulate_grad_batches = min(self.accumulated, 2)  # more batches take no more memory
        self._fake_ranks.join()
        self.communicators = Communicators(trial.devices)
        _count_from_placing(trainer.strategy, self.mode, self.tracker)
        try:
            with self.mode:
                with trainer.init_module():
                    module = trial.build()
                if not isinstance(module, LightningModule):
                    raise MisconfigurationException(
                        f"estimate needs a LightningModule, but got a {type(module).__name__}."
                    )
                module.save_trained_only = False
                of_module = module.configure_callbacks
                vars(module)["configure_callbacks"] = lambda: _that_train(of_module())
                trainer.fit(module, **_data_arguments(module, trial, self.tracker))
        except Measured:
            return trainer.strategy
        raise MisconfigurationException(
            "Training ended before its second step. Raise max_steps, or remove what stops it."
        )


def _take_over_process(is_for_cuda: bool) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    logging.getLogger("fulmen").setLevel(logging.ERROR)
    if sys.platform == "linux":  # or the allocator's note before each tensor could make a whole huge page real
        ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    torch.compiler.set_stance("force_eager")
    reads_weights.set(False)
    compares_values.set(False)
    if is_for_cuda:
        behave_as_on_cuda()


def _count_from_placing(strategy: Strategy, mode: FakeTensors, tracker: MemoryTracker) -> None:
    """What is made before that is on the host, unless it turns out to be a weight."""
    resize = torch.UntypedStorage.resize_

    class CountedModel(strategy.placed_class):  # type: ignore[misc, name-defined]
        def prepare(self, training: bool) -> None:
            mode.tracker = tracker
            super().prepare(training)

    def resize_and_count(storage: torch.UntypedStorage, size: int) -> Any:  # as FSDP frees and gathers
        resize(storage, size)
        tracker.update(storage)
        return storage

    strategy.placed_class = CountedModel
    torch.UntypedStorage.resize_ = resize_and_count  # type: ignore[method-assign,assignment]


def _that_train(callbacks: Any) -> list[Callback]:
    if isinstance(callbacks, list | tuple):
        listed = list(callbacks)
    elif callbacks:
        listed = [callbacks]
    else:
        listed = []
    return [each for each in listed if not isinstance(each, Checkpoint | ProgressBar | ModelSummary)]


def _data_arguments(module: LightningModule, trial: Trial, tracker: MemoryTracker) -> dict[str, Any]:
    """Have `fit` read real data, and repeat its first batch."""
    data = trial.data
    is_datamodule = isinstance(data, LightningDataModule)
    owner: Any = data if is_datamodule else module
    load = owner.train_dataloader if is_datamodule or data is None else lambda: data
    for name in ("prepare_data", "setup") if is_datamodule else ("prepare_data",):
        vars(owner)[name] = _with_values(getattr(owner, name))

    @_with_values
    def train_dataloader() -> list[Any]:
        batch = apply_to_collection(_first_batch(load()), Tensor, _own_copy, tracker)
        if trial.samples is not None:  # as views, so that the whole batch still counts
            batch = module.slice_batch(batch, 0, trial.samples)
        return [batch] * _BATCHES

    vars(owner)["train_dataloader"] = train_dataloader
    return {"datamodule": data} if is_datamodule else {}


def _own_copy(tensor: Tensor, tracker: MemoryTracker) -> Tensor:
    tracker.enter_all([copy := tensor.clone()])  # it may be a view of the whole data set
    return copy


def _first_batch(loaders: Any) -> Any:
    for batch, _, _ in CombinedLoader.of(loaders, "min_size"):
        return batch
    raise MisconfigurationException("The training data gives no batch. Pass one in a list.")


def _with_values(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def outside_the_mode(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return function(*args, **kwargs)

    return outside_the_mode
