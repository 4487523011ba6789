import collections
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate

from fulmen.errors import MisconfigurationException
from fulmen.utils.slicing import count_samples, slice_batch, spans

Pair = collections.namedtuple("Pair", "left right")
LEAVES = st.sampled_from([lambda i: torch.full((2,), i), lambda i: np.full((3, 1), i), float, str])
MAKERS = st.recursive(
    LEAVES,
    lambda inner: st.tuples(st.sampled_from([list, Pair._make, lambda two: dict(enumerate(two))]), inner, inner).map(
        lambda parts: lambda i: parts[0]([parts[1](i), parts[2](i)])
    ),
    max_leaves=5,
)


@settings(max_examples=60)
@given(MAKERS, st.integers(1, 6), st.integers(1, 7))
def test_property_a_slice_is_what_collating_its_samples_gives(make, count, size):
    samples = list(map(make, range(count)))
    batch, pieces = default_collate(samples), spans(count, size)
    assert count_samples(batch) == count
    assert [index for span in pieces for index in range(*span)] == list(range(count))
    for start, stop in pieces:
        assert stop - start <= size
        assert repr(slice_batch(batch, start, stop)) == repr(default_collate(samples[start:stop]))


@dataclasses.dataclass(frozen=True)
class Frozen:
    rows: np.ndarray
    scale: torch.Tensor
    task: str
    names: list


def test_what_has_no_rows_is_in_every_slice():
    piece = slice_batch(Frozen(np.arange(3), torch.tensor(2.0), "sum", ["a", "b", "c"]), 1, 3)
    assert (piece.rows.tolist(), piece.scale, piece.task, piece.names) == ([1, 2], 2, "sum", ["b", "c"])


class Holder:
    def __init__(self):
        self.rows = torch.ones(2)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([torch.ones(2), torch.ones(3)], r"batch\[0\] has 2 rows, and batch\[1\] 3"),
        ({"x": torch.ones(2), "graph": Holder()}, r"batch\['graph'\] is a Holder"),
        ([torch.ones(2), pack_sequence([torch.ones(1)] * 2)], "PackedSequence"),
        (torch.eye(2).to_sparse(), "cannot be cut"),
        (torch.tensor(1), "holds no tensor"),
    ],
)
def test_a_doubtful_batch_is_refused(batch, message):
    with pytest.raises(MisconfigurationException, match=message):
        count_samples(batch)
