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
    resuming = f" Resuming from {run.ckpt_path} at step {run.progress.global_step}." if run.ckpt_path else ""
    rank_zero_info(f"Training on {', '.join(filter(None, parts))}.{resuming}")


def _devices(run: Run) -> str:
    strategy, device = run.strategy, run.strategy.root_device
    count = max(strategy.world_size, len(getattr(strategy, "parallel_devices", None) or ()))
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    nodes = getattr(strategy, "num_nodes", 1)
    return f"{count} x {kind}" + (f" in {nodes} nodes" if nodes > 1 else "")


def _batch(run: Run) -> str | None:
    """What one optimizer step sees. The first loader counts, if it tells its batch size."""
    size = run.train_feed.sources[0].layout["batch size"]
    ranks = len(run.strategy.ranks.data_ranks) if run.strategy.ranks.is_distributed else 1
    accumulated, pieces = run.settings.accumulate_grad_batches, run.settings.micro_batch_size
    factors = [f"{count} {name}" for count, name in ((ranks, "ranks"), (accumulated, "accumulated")) if count > 1]
    if isinstance(size, int):
        whole = f"global batch {size * ranks * accumulated}" + f" ({' x '.join([str(size), *factors])})" * bool(factors)
    else:
        whole = f"{ranks * accumulated} batches a step ({' x '.join(factors)})" if factors else ""
    pieces = run.progress.micro_batch_size or pieces if pieces == "auto" else pieces
    return ", ".join(filter(None, [whole, f"micro-batches of {pieces}" if pieces else None]))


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
