"""Choosing the ranks that an estimate runs takes work in proportion to the devices."""

import itertools
import sys

from fulmen.distributed.topology import CONTEXT, DATA, PIPELINE, TENSOR, Topology
from fulmen.estimator.fake_ranks import representatives


def test_groups_and_representatives_follow_from_each_ranks_place():
    sizes = {PIPELINE: 2, DATA: 3, CONTEXT: 2, TENSOR: 2}
    places = list(itertools.product(*map(range, sizes.values())))
    for rank, place in enumerate(places):
        topology = Topology(rank, sizes)
        assert topology.model_parallel_ranks == [other for other, at in enumerate(places) if at[1] == place[1]]
        run = [other if at[1:] == place[1:] else places.index((at[0], 0, 0, 0)) for other, at in enumerate(places)]
        assert representatives(topology, rank) == run
    pairs = [(stage, context) for stage in range(2) for context in range(2)]
    expected = [[rank for rank, at in enumerate(places) if (at[0], at[2]) == pair] for pair in pairs]
    assert Topology(0, sizes).groups_along((TENSOR, DATA)) == expected


def lines_run(devices):
    count = itertools.count()

    def trace(*_):
        next(count)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        representatives(Topology(0, {PIPELINE: 2, DATA: devices // 4, TENSOR: 2}))
    finally:
        sys.settrace(before)
    return next(count)


def test_ten_times_the_devices_take_ten_times_the_work():
    assert lines_run(2000) <= 10 * lines_run(200)
