"""Language models under each dimension, and under several at once, equal a plain torch loop."""

import pytest
from breadth import IS_FULL, breadth
from split_kit import FAMILIES, NAMES, Tuned, check_equal, in_ranks, on

PAIRS = ("tc", "pc", "td", "pr", "tp", "pd", "cd", "cr", "tr")


@pytest.mark.long(but_for=["cuda"])
@on(2)
@in_ranks(2)
def test_each_name(accelerator):
    for turn, name in enumerate(NAMES):
        for family in breadth(FAMILIES[turn + 1 :][: 2 if accelerator == "cpu" else 1], FAMILIES):
            check_equal(Tuned(family), name, 2, accelerator)
        if IS_FULL or accelerator == "cpu":
            check_equal(Tuned("llama", lora=True, adam=True), name, 2, accelerator, accumulate=2)


@pytest.mark.long(but_for=["cpu"])
@on(4)
@in_ranks(4)
@pytest.mark.timeout(900)
def test_each_pair_of_dimensions(accelerator):
    for turn, name in enumerate(breadth(PAIRS[:4], PAIRS)):
        for family in FAMILIES if IS_FULL else [FAMILIES[(turn + 2) % len(FAMILIES)]]:
            check_equal(Tuned(family), name, 4, accelerator, accumulate=1 + turn % 2)


@pytest.mark.long
@on(8)
@in_ranks(8)
@pytest.mark.timeout(900)
def test_three_dimensions(accelerator):
    for name in ("tpd", "tpc", "pcd", "tcr") if IS_FULL else ("tpd",):
        check_equal(Tuned("qwen3"), name, 8, accelerator)
