"""Process groups within the limits of the system."""

import resource

import pytest
from strategy_kit import Net, batches_for, make_trainer, ranks


@ranks(2)
def test_starting_the_ranks_raises_a_low_limit_on_open_files():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 2048:
        pytest.skip("the hard limit leaves no room")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    trainer = make_trainer("ddp", 2)
    trainer.fit(Net(), batches_for(trainer))
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (1024 + 2 * 16, hard)
