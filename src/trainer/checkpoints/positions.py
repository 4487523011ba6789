"""Putting the loaders back where a saved run had them, or as near to that as a changed set-up allows."""

from typing import Any

from ...data.feed import Feed
from ...data.same_samples import are_parts_of_one
from ...distributed.topology import DATA
from ...errors import MisconfigurationException
from ..run.run import Run


def restore_positions(run: Run, point: dict[str, Any], saved: Any, of_validation: Any) -> list[str]:
    """Takes this rank's saved training and validation data. Returns what has changed, as phrases for a warning."""
    progress = run.progress
    strategy = run.strategy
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
    _check_same_split(run, saved.get("subsets", []))
    has_other_ranks = len(point["ranks"]) != run.strategy.world_size or point["data_ranks"] != strategy.ranks.data_ranks
    has_other_shares = len(point["data_ranks"]) != len(strategy.ranks.data_ranks)
    if has_other_ranks:
        of_ranks = [f"the world size was {len(point['ranks'])} and is {strategy.world_size}"]
    else:
        of_ranks = []
    if has_other_ranks and not has_other_shares:  # the model is split otherwise, but the data is not
        saved = point["ranks"][point["data_ranks"][strategy.topology.index(DATA)]]["train"]
    changes = _differences(feed, saved["feeds"][0])
    if has_other_shares:
        changes = [change for change in changes if "number of batches" not in change]
    changes = max(strategy.ranks.all_gather_object(changes), key=len)
    is_in_other_order = False
    if not changes and not has_other_shares:
        if strategy.reduce_boolean_decision(feed.load_state_dict(saved["feeds"][0])):
            return of_ranks
        is_in_other_order = True
        changes = ["the data comes in another order than before"]
    changes = of_ranks + changes
    if progress.in_epoch:
        states = [point["ranks"][rank]["train"]["feeds"][0] for rank in point["data_ranks"]]
        changes.append(_go_on_inside_epoch(run, states, changes, is_in_other_order))
    elif not has_other_ranks:  # between epochs, the loaders' generators go on whatever their sizes
        for source, state in zip(feed.sources, saved["feeds"][0]["sources"], strict=False):
            source.load_state_dict({**state, "own": None}, is_open=False)
    return changes


def _may_be_inexact(run: Run) -> bool:
    return any(getattr(owner, "allow_inexact_resume", False) for owner in (run.datamodule, run.module))


def _check_same_split(run: Run, saved_subsets: list[list[int]]) -> None:
    """Raise if one data set has been cut into a training and a validation part anew."""
    validated = [source.loader for feed in run.data["val"].feeds or [] for source in feed.sources]
    is_redrawn = False
    for source, now, before in zip(run.train_feed.sources, run.data["train"].subsets, saved_subsets, strict=False):
        has_same_length = now[:1] == before[:1]
        if has_same_length and now != before and any(are_parts_of_one(source.loader, each) for each in validated):
            is_redrawn = True
    if run.strategy.reduce_boolean_decision(is_redrawn, all=False) and not _may_be_inexact(run):
        raise MisconfigurationException(
            "The data set is split into other training and validation samples than in the saved run, so validation "
            "would score samples that were trained on. Split it with the seed of that run, as in random_split(..., "
            "generator=torch.Generator().manual_seed(0)). To go on all the same, set `allow_inexact_resume = True` on "
            "the module or the data module."
        )


def _go_on_inside_epoch(run: Run, states: list[dict[str, Any]], changes: list[str], is_in_other_order: bool) -> str:
    """Go to the position after `changes`, or raise if that would lose samples. Returns a phrase for the warning."""
    feed = run.train_feed
    state, uses_each_once = feed.state_for_new_layout(states, run.progress.batches)
    if is_in_other_order:
        uses_each_once = state["sources"][0]["left_out"] is not None
    uses_each_once = run.strategy.reduce_boolean_decision(uses_each_once)
    if not uses_each_once and not _may_be_inexact(run):
        remedy = "Resume with the ranks and loaders that it was saved with"
        if is_in_other_order:
            remedy = "Seed the data's randomness, or give the loader state_dict() and load_state_dict()"
        raise MisconfigurationException(
            f"The checkpoint was saved inside an epoch, and {' and '.join(changes)}. Going on would lose some samples "
            f"and repeat others. {remedy}, or resume from the end of an epoch. If about the same place will do, set "
            "`allow_inexact_resume = True` on the module or the data module."
        )
    if uses_each_once or not is_in_other_order:  # else it is as near as it can get already
        feed.load_state_dict(state)
    if uses_each_once:
        return "the epoch goes on with the samples that it has not used"
    return "the epoch may repeat or leave out samples"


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
    feed.load_state_dict(
        feed.state_for_new_layout([position] * len(run.strategy.ranks.data_ranks), progress.batches)[0]
    )
    if progress.is_last_batch:
        return []
    return [
        f"the checkpoint holds no random state, so the epoch goes on after {progress.batches} batches of a new order"
    ]
