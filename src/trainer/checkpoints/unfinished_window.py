"""Resuming inside an accumulation window, so that each of its batches counts once."""

from typing import Any

from torch import Tensor

from ...errors import CheckpointError
from ...parallel.saved_gradients import carried_over
from ...step.window import EMPTY, Window, as_number
from ..run.run import Run
from .point import is_inside_batch


def has_same_ranks(run: Run, point: dict[str, Any]) -> bool:
    """Whether as many ranks as in the saved run share the data in the same way."""
    return len(point["ranks"]) == run.strategy.world_size and point["data_ranks"] == run.strategy.ranks.data_ranks


def usable_gradients(run: Run, point: dict[str, Any], has_same_scale: bool) -> dict[int, Tensor] | None:
    """The saved gradients as this rank takes them, or `None` if they cannot serve. All ranks come to the same."""
    strategy = run.strategy
    ranks = point["ranks"]
    batches = run.progress.window.batches
    was_in_backward = any(is_inside_batch(rank) and rank["window_absent"] == batches for rank in ranks)
    if not ranks or not has_same_scale or (batches and was_in_backward):
        return None
    if has_same_ranks(run, point) and point["strategy"] == strategy.placed.sync.layout:
        gradients: dict[int, Tensor] = ranks[strategy.global_rank]["gradients"]
        return gradients
    if len({rank["window_absent"] for rank in ranks}) > 1:
        return None
    return carried_over(strategy.placed, point["strategy"], point["data_ranks"], [rank["gradients"] for rank in ranks])


def window_of_rank(run: Run, point: dict[str, Any], own: dict[str, Any]) -> Window:
    """The window that goes with what `usable_gradients` has given, with its tensors on the device."""
    surplus = own.get("window_surplus")
    if not (has_same_ranks(run, point) and point["strategy"] == run.strategy.placed.sync.layout):
        surpluses = [rank["window_surplus"] for rank in point["ranks"] if rank.get("window_surplus") is not None]
        surplus = sum(surpluses) / len(point["ranks"]) if surpluses else None
    window = run.progress.window._replace(without_loss=own["window_absent"], surplus=surplus)
    device = run.strategy.root_device
    return Window._make(as_number(each.to(device)) if isinstance(each, Tensor) else each for each in window)


def back_to_first_batch(run: Run, point: dict[str, Any]) -> dict[str, Any]:
    """Move the progress to the start of the window, and return the point with the data's positions there."""
    progress = run.progress
    count = run.progress.window.batches
    if obstacle := _obstacle(run, point, count):
        raise CheckpointError(
            f"{run.ckpt_path} was saved {count} batches into an accumulation window. Their gradients cannot be used, "
            "as it was saved in a backward pass or under another strategy or precision, and the batches cannot be "
            f"read again, as {obstacle}. Resume from a checkpoint that was saved after an optimizer step. To get "
            "one, train for one step with the set-up that saved this one."
        )
    progress.batches -= count
    progress.total_batches -= count
    progress.window = EMPTY
    progress.is_last_batch = False
    progress.due, progress.notified = [], []  # they are due again when their batch has run again
    return point | {"ranks": [rank | {"train": _earlier(rank["train"], count)} for rank in point["ranks"]]}


def _obstacle(run: Run, point: dict[str, Any], count: int) -> str | None:
    if len(point["data_ranks"]) != len(run.strategy.ranks.data_ranks):
        return f"the data was split in {len(point['data_ranks'])} and is split in {len(run.strategy.ranks.data_ranks)}"
    sources = [source for rank in point["ranks"] for source in rank["train"]["feeds"][0]["sources"]]
    if any(source["own"] is not None for source in sources):
        return "the loader's own state is from after them"
    if any(source["consumed"] < count for source in sources):
        return "a loader has started over among them"
    sizes = [source.layout["batch size"] for source in run.train_feed.sources]
    if sizes != [source["layout"]["batch size"] for source in point["ranks"][0]["train"]["feeds"][0]["sources"]]:
        return "the batch size has changed"
    return None


def _earlier(train: dict[str, Any], count: int) -> dict[str, Any]:
    """A rank's position in the training data, `count` batches before."""
    (feed,) = train["feeds"]
    sources = []
    for source in feed["sources"]:
        # Without "now", the generators stay where reading up to the new position leaves them.
        moments = {name: moment for name, moment in source["moments"].items() if name != "now"}
        position = {"consumed": source["consumed"] - count, "has_ended": False, "ahead": [], "moments": moments}
        sources.append(source | position)
    position = {"delivered": feed["delivered"] - count, "is_complete": False, "next_batch": None, "sources": sources}
    return train | {"feeds": [feed | position]}
