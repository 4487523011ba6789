"""`fulmen doctor --strategies`: training, saving and resuming under each strategy that this machine's devices allow."""

import faulthandler
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import RankError
from ..integrations.compiler import DYNAMO
from ..plugins.environments import LightningEnvironment
from ..strategies import ModelParallelStrategy
from ..strategies.launchers.spawn import SpawnLauncher
from ..trainer.callbacks.model_checkpoint import ModelCheckpoint
from ..trainer.trainer import Trainer
from . import doctor_model
from .doctor_model import Model

PATIENCE_SECONDS = 120
"""After this, a strategy counts as hung."""

_TOLERANCE = 1e-3  # of the update. Rounding gives a hundredth of that.
_SAVED_STEP = 2
_ROW = "{:<28}{:>8}  {:>19}  {:<11}  {}"
_PRELOADED = [DYNAMO, "torch.distributed.fsdp", "torch.distributed.checkpoint", __name__]


@dataclass(frozen=True)
class Check:
    """One row of the table.

    Attributes:
        strategy: Its name, or the arguments of `ModelParallelStrategy`.
        least_devices: How many it needs.
        is_one_process: Whether one process drives all its devices.
    """

    name: str
    strategy: str | dict[str, Any]
    least_devices: int = 1
    is_one_process: bool = False
    flags: dict[str, Any] = field(default_factory=dict)


CHECKS = [
    Check("single_device", "single_device", is_one_process=True),
    Check("single_device, cuda_graph", "single_device", is_one_process=True, flags={"cuda_graph": True}),
    Check("dp", "dp", least_devices=2, is_one_process=True),
    *(Check(name, name) for name in ("ddp", "ddp_sharded", "fsdp", "fsdp_cpu_offload")),
    *(Check(name, name, least_devices=2) for name in ("tensor_parallel", "pipeline_parallel", "context_parallel")),
    Check("expert_parallel", {"expert_parallel_size": "auto", "experts": "experts"}, least_devices=2),
    Check("tensor_parallel with fsdp", {"data_parallel_size": 2}, least_devices=4),
    Check("pipeline_parallel with fsdp", {"pipeline_parallel_size": 2, "tensor_parallel_size": 1}, least_devices=4),
]


def try_strategies(checks: list[Check] = CHECKS) -> bool:
    """Print a row for each, and return whether all that could run were right."""
    gpus = torch.cuda.device_count()
    accelerator = "cuda" if gpus else "cpu"
    devices = min(2 ** (gpus.bit_length() - 1), doctor_model.MOST_RANKS) if gpus else 2
    blocks = max(devices, 2)
    start = Model(blocks).state_dict()
    expected = doctor_model.trained_by_torch_alone(blocks)
    update = _distance(expected, start)
    print(_ROW.format("Strategy", "Devices", "Error of the update", "Resumed", "Result"), flush=True)
    failures = []
    for check in checks:
        count = 1 if check.strategy == "single_device" else devices
        if count < check.least_devices or ("cuda_graph" in check.flags and not gpus):
            needs = "a GPU" if check.least_devices == 1 else f"{check.least_devices} GPUs"
            print(_ROW.format(check.name, "-", "-", "-", f"not run: needs {needs}"), flush=True)
            continue
        began = time.monotonic()
        try:
            unbroken, resumed = _launch(check, accelerator, count, blocks)
        except RankError as error:
            has_hung = time.monotonic() - began >= PATIENCE_SECONDS
            if has_hung:
                cause = f"it did not end in {PATIENCE_SECONDS} s. Its ranks' tracebacks are above."
            else:
                cause = str(error)
            failures.append(f"{check.name}: {cause}")
            print(_ROW.format(check.name, count, "-", "-", "HUNG" if has_hung else "FAILED"), flush=True)
            continue
        deviation = _distance(unbroken, expected) / update
        has_same_bits = all(torch.equal(resumed[name], weight) for name, weight in unbroken.items())
        is_right = deviation <= _TOLERANCE and has_same_bits
        if not is_right:
            failures.append(f"{check.name}: it ran, but gave other weights. Do not train with it on this machine.")
        bits = "same bits" if has_same_bits else "other bits"
        print(_ROW.format(check.name, count, f"{deviation:.0e}", bits, "right" if is_right else "WRONG"), flush=True)
    for failure in failures:
        print(f"\n{failure}")
    if failures:
        print("\nPlease send all of this output with a bug report.")
    return not failures


def _distance(weights: dict[str, Tensor], others: dict[str, Tensor]) -> float:
    return float(torch.cat([(weight - others[name]).flatten() for name, weight in weights.items()]).norm())


def _launch(check: Check, accelerator: str, devices: int, blocks: int) -> list[dict[str, Tensor]]:
    """Each check has processes of its own, so that one which crashes or hangs does not spoil the next."""
    method = "spawn"
    if sys.platform == "linux":  # the server imports torch once, and starts no GPU
        method = "forkserver"
        multiprocessing.set_forkserver_preload(_PRELOADED)
    processes = 1 if check.is_one_process else devices
    environment = LightningEnvironment()
    environment.set_world_size(processes)
    with tempfile.TemporaryDirectory() as folder:
        launcher = SpawnLauncher(method, processes, environment)
        return launcher.launch(_train_and_resume, check, accelerator, devices, blocks, folder, PATIENCE_SECONDS)


def _train_and_resume(
    check: Check, accelerator: str, devices: int, blocks: int, folder: str, patience: float
) -> list[dict[str, Tensor]]:
    """In a rank: the weights of an unbroken run, and of one that goes on from its checkpoint."""
    faulthandler.dump_traceback_later(patience, exit=True)
    logging.getLogger("fulmen").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False  # its rounding would hide a small fault
    results = []
    for resumes in (False, True):
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=_SAVED_STEP, save_top_k=0 if resumes else -1)
        strategy: str | ModelParallelStrategy
        if isinstance(check.strategy, str):
            strategy = check.strategy
        else:
            strategy = ModelParallelStrategy(**check.strategy)
        trainer = Trainer(
            accelerator=accelerator,
            devices=devices,
            strategy=strategy,
            max_epochs=1,
            gradient_clip_val=doctor_model.CLIP,
            deterministic=True,
            callbacks=[saver],
            default_root_dir=folder,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **check.flags,
        )
        share = trainer.strategy.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        own_rows = [batch[share["rank"] :: share["num_replicas"]] for batch in doctor_model.batches()]
        checkpoint = os.path.join(folder, f"step={_SAVED_STEP}.ckpt") if resumes else None
        model = Model(blocks)
        trainer.fit(model, own_rows, ckpt_path=checkpoint)
        results.append(model.state_dict())
    trainer.strategy.barrier()  # no rank may leave while another still talks to it
    return results
