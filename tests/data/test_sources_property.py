"""Data sources, ranks, workers and the step of interruption, drawn from a seed.

Each epoch has each sample as often as the source means it to, and a resumed run equals the unbroken one on every rank.
`FULMEN_DRAWS` multiplies the number of draws, and `FULMEN_SEED` chooses others.
"""

import os
import random
import warnings
from functools import partial

import pytest
from data_kit import COUNT, SAMPLES, SOURCES, WORKERS, join_ranks, loader, run
from strategy_kit import on_ranks


def draws(ranks):
    generator = random.Random(f"{os.environ.get('FULMEN_SEED', 0)} {ranks}")
    for source in list(SOURCES) * int(os.environ.get("FULMEN_DRAWS", 1)):
        yield {
            "source": source,
            "workers": generator.choices(list(WORKERS), [5, 1, 1, 1])[0],
            "is_stateful": generator.random() < 0.5,
            "combined": generator.choice([None, None, "shorter", "longer"]),
            "share_done": generator.random(),
        }


def check(share_done, **kind):
    make_loader, passes = partial(loader, **kind), 2 if kind["combined"] == "longer" else 1
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    step = 1 + int(share_done * passes * COUNT / ranks)  # in the first two epochs of three
    unbroken = run(make_loader, save_at=step)
    strategy = unbroken.trainer.strategy
    for epoch in range(3):
        samples = [each for of_rank in strategy.ranks.all_gather_object(unbroken.of_epoch(epoch)) for each in of_rank]
        assert sorted(samples) == sorted(SAMPLES * passes), f"epoch {epoch}"
    resumed = run(make_loader, seed=50, ckpt_path="saved.ckpt")
    assert all(strategy.ranks.all_gather_object(resumed.seen == unbroken.seen[step:])), f"resumed after {step} steps"


def check_all(ranks):
    if ranks > 1:
        join_ranks()
    warnings.filterwarnings("error", "This run cannot|The training")
    faults = []
    for draw in draws(ranks):
        try:
            check(**draw)
        except (AssertionError, UserWarning) as fault:
            faults.append(f"{draw}: {str(fault).splitlines()[0]}")
    assert not faults, "\n".join(faults)


def test_a_shorter_loader_has_started_over_for_the_batch_that_is_fetched_ahead():
    check(share_done=3 / COUNT, source="stream", combined="shorter")


@pytest.mark.long(but_for=["1"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_each_sample_once_and_the_same_after_a_resume(ranks):
    on_ranks(ranks, check_all, ranks) if ranks > 1 else check_all(1)
