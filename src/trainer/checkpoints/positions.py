"""Putting the loaders back where a saved run had them, or as near to that as a changed set-up allows."""

from typing import Any

from ...data.feed import Feed
from ..run.run import Run


def restore_positions(run: Run, point: dict[str, Any], saved: Any, of_validation: Any) -> list[str]:
    """Takes this rank's saved training and validation data. Returns what has changed, as phrases for a warning."""
    progress, strategy = run.progress, run.strategy
    if of_validation is not None and run.validates:
        feeds = run.data["val"].load_as_before(of_validation)
        for feed, state in zip(feeds, of_validation["feeds"], strict=False):
            if not _differences(feed, state):
                feed.load_state_dict(state)

    feed = run.train_feed
    feed.set_epoch(progress.epoch)
    for source in feed.sources:  # the epoch's start hooks may have changed the data
        source.measure()
    if saved is None:
        return _skip_batches(run, feed) if progress.in_epoch else []
    changes = _differences(feed, saved["feeds"][0])
    has_other_ranks = len(point["ranks"]) != run.strategy.world_size or point["data_ranks"] != strategy.data_ranks
    if has_other_ranks:
        changes = [change for change in changes if "number of batches" not in change]
        changes.insert(0, f"the world size was {len(point['ranks'])} and is {run.strategy.world_size}")
    changes = max(strategy.all_gather_object(changes), key=len)
    if not changes:
        feed.load_state_dict(saved["feeds"][0])
        return []
    if progress.in_epoch:
        states = [point["ranks"][rank]["train"]["feeds"][0] for rank in point["data_ranks"]]
        state, uses_each_once = feed.state_for_new_layout(states, progress.batches)
        feed.load_state_dict(state)
        rest = "goes on with the samples that it has not used" if uses_each_once else "may repeat or leave out samples"
        changes.append(f"the epoch {rest}")
    elif not has_other_ranks:  # between epochs, the loaders' generators go on whatever their sizes
        for source, state in zip(feed.sources, saved["feeds"][0]["sources"], strict=False):
            source.load_state_dict({**state, "own": None}, is_open=False)
    return changes


def _differences(feed: Feed, state: dict[str, Any]) -> list[str]:
    if len(feed.sources) != len(state["sources"]):
        return [f"the number of loaders was {len(state['sources'])} and is {len(feed.sources)}"]
    return [
        f"the {name} was {saved['layout'].get(name, 'another')} and is {value}"
        for source, saved in zip(feed.sources, state["sources"], strict=True)
        for name, value in source.layout.items()
        if value != saved["layout"].get(name)
    ]


def _skip_batches(run: Run, feed: Feed) -> list[str]:
    """For a checkpoint of Lightning's, which knows only how many batches the epoch has had."""
    progress = run.progress
    source: dict[str, Any] = {"consumed": progress.batches, "seen": None, "moments": {}}
    position = {"is_open": True, "is_complete": progress.is_last_batch, "sources": [source]}
    feed.load_state_dict(feed.state_for_new_layout([position] * len(run.strategy.data_ranks), progress.batches)[0])
    if progress.is_last_batch:
        return []
    return [
        f"the checkpoint holds no random state, so the epoch goes on after {progress.batches} batches of a new order"
    ]
