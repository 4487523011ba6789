"""The line that a training run begins with, and the one that it ends with."""

import os
from typing import Any

import torch

from ...utils.messages import rank_zero_info
from ..callbacks.early_stopping import EarlyStopping
from ..callbacks.model_checkpoint import ModelCheckpoint
from ..run.run import Run


def announce_start(run: Run) -> None:
    """Say what the run has chosen, once its data is loaded."""
    strategy = run.strategy
    parts = [_devices(run), type(strategy).__name__, f"precision {strategy.precision_plugin.precision}", _batch(run)]
    if run.ckpt_path:
        resuming = f" Resuming from {run.ckpt_path} at step {run.progress.global_step}."
    else:
        resuming = ""
    rank_zero_info(f"Training on {', '.join(filter(None, parts))}.{resuming}")


def _devices(run: Run) -> str:
    strategy = run.strategy
    device = run.strategy.root_device
    count = max(strategy.world_size, len(getattr(strategy, "parallel_devices", None) or ()))
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    nodes = getattr(strategy, "num_nodes", 1)
    return f"{count} x {kind}" + (f" in {nodes} nodes" if nodes > 1 else "")


def _batch(run: Run) -> str | None:
    """What one optimizer step sees. The first loader counts, if it tells its batch size."""
    size = run.train_feed.sources[0].layout["batch size"]
    ranks = len(run.strategy.ranks.data_ranks) if run.strategy.ranks.is_distributed else 1
    accumulated = run.settings.accumulate_grad_batches
    factors = [f"{count} {name}" for count, name in ((ranks, "ranks"), (accumulated, "accumulated")) if count > 1]
    parts = []
    if isinstance(size, int) and factors:
        parts.append(f"global batch {size * ranks * accumulated} ({' x '.join([str(size), *factors])})")
    elif isinstance(size, int):
        parts.append(f"global batch {size}")
    elif factors:
        parts.append(f"{ranks * accumulated} batches a step ({' x '.join(factors)})")

    micro_batch_size = run.settings.micro_batch_size
    if micro_batch_size == "auto" and run.progress.micro_batch_size:
        micro_batch_size = run.progress.micro_batch_size
    if micro_batch_size:
        parts.append(f"micro-batches of {micro_batch_size}")
    return ", ".join(parts)


def why_stopped(run: Run) -> str:
    """Why `should_stop` is set, as far as the callbacks tell."""
    for each in run.settings.callbacks:
        if isinstance(each, EarlyStopping) and each.stopping_reason_message:
            return each.stopping_reason_message.removeprefix("Stopping early: ").removesuffix(".")
    return "a stop was asked for"


def announce_end(run: Run) -> None:
    """Say where the checkpoints and logs are."""
    if not run.strategy.is_global_zero:
        return
    savers = [each for each in run.settings.callbacks if isinstance(each, ModelCheckpoint)]
    places: dict[str, list[Any]] = {
        "Best checkpoint": [each.best_model_path for each in savers if each.monitor],
        "Last checkpoint": [
            each.last_model_path or (not each.monitor and each.best_model_path) or "" for each in savers
        ],
        "Logs": [logger.log_dir or logger.save_dir for logger in run.settings.loggers],
    }
    listed = {name: dict.fromkeys(map(os.fspath, filter(None, paths))) for name, paths in places.items()}
    if line := "; ".join(f"{name}: {', '.join(paths)}" for name, paths in listed.items() if paths):
        rank_zero_info(line)
