"""Translating between our progress and the `"loops"` entry of Lightning 2.x's checkpoints."""

from typing import Any

from ..state.progress import Progress, Task


def _counter(total: int, current: int, with_phases: bool = True) -> dict[str, Any]:
    phases = ["ready", "completed"]
    if with_phases:
        phases += ["started", "processed"]
    return {"total": dict.fromkeys(phases, total), "current": dict.fromkeys(phases, current)}


def to_loops(progress: Progress, is_automatic: bool) -> dict[str, Any]:
    """The entry with which Lightning resumes at this point."""
    has_ended = not progress.in_epoch and Task.CLOSE_EPOCH in progress.due
    epochs = _counter(progress.epoch, progress.epoch)
    for counts in epochs.values():
        counts["ready"] = counts["started"] = progress.epoch + (progress.in_epoch or has_ended)
        counts["processed"] += has_ended
    steps = progress.global_step
    unused = {"state_dict": {}, "batch_progress": {**_counter(0, 0), "is_last_batch": False}}
    fit_loop = {
        "state_dict": {},
        "epoch_loop.state_dict": {"_batches_that_stepped": progress.windows},
        "epoch_loop.batch_progress": {
            **_counter(progress.total_batches, progress.batches),
            "is_last_batch": progress.is_last_batch,
        },
        "epoch_loop.scheduler_progress": _counter(0, 0, False),
        "epoch_loop.automatic_optimization.state_dict": {},
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": _counter(steps * is_automatic, 0, False), "zero_grad": _counter(0, 0, False)}
        },
        "epoch_loop.manual_optimization.state_dict": {},
        "epoch_loop.manual_optimization.optim_step_progress": _counter(steps * (not is_automatic), 0, False),
        **{f"epoch_loop.val_loop.{key}": value for key, value in unused.items()},
        "epoch_progress": epochs,
    }
    predict_loop = {"state_dict": {}, "batch_progress": _counter(0, 0)}
    return {"fit_loop": fit_loop, "validate_loop": unused, "test_loop": unused, "predict_loop": predict_loop}


def progress_from(checkpoint: dict[str, Any]) -> Progress:
    """Where the run stood that wrote a checkpoint without our own entry."""
    step = checkpoint.get("global_step", 0)
    loop = (checkpoint.get("loops") or {}).get("fit_loop")
    if loop is None:
        return Progress(epoch=checkpoint.get("epoch", 0), global_step=step, windows=step)
    epochs = loop["epoch_progress"]["current"]
    batches = loop["epoch_loop.batch_progress"]
    in_epoch = epochs["started"] > epochs["processed"]
    # Lightning counts a batch, and its window, only after the hooks in which it saves.
    is_in_batch = batches["current"]["processed"] > batches["current"]["completed"]
    is_validating = in_epoch and checkpoint["epoch"] == epochs["processed"] and batches["current"]["completed"] > 0
    windows = loop["epoch_loop.state_dict"].get("_batches_that_stepped", step)
    return Progress(
        epoch=epochs["processed"],
        global_step=step,
        step_before_batch=step,
        windows=min(windows + (is_in_batch or is_validating), step),
        total_batches=batches["total"]["processed"],
        batches=batches["current"]["processed"],
        in_epoch=in_epoch,
        is_last_batch=batches["is_last_batch"],
        due=[Task.CLOSE_BATCH] if in_epoch and is_in_batch else [],
    )
