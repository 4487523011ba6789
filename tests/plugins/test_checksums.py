"""A checkpoint is verified in the one pass that loads it."""

import io
import random

import pytest
import torch

from fulmen.errors import CheckpointError
from fulmen.plugins.io.serialization import load_stream


class Counting(io.BytesIO):
    count = 0

    def read(self, size=-1):
        self.count += len(data := super().read(size))
        return data

    def readinto(self, buffer):
        self.count += (size := super().readinto(buffer))
        return size


def saved(size):
    state = {name: torch.rand(size, generator=torch.Generator().manual_seed(ord(name))) for name in "abc"}
    torch.save(state, file := io.BytesIO())
    return state, file.getvalue()


def test_each_byte_is_read_once():
    state, content = saved(500_000)
    torch.testing.assert_close(load_stream(file := Counting(content), "file"), state, rtol=0, atol=0)
    assert len(content) <= file.count < 1.05 * len(content)


@pytest.mark.parametrize("weights_only", [None, False])
def test_a_flipped_bit_is_an_error_or_changes_nothing(weights_only):
    (state, content), generator, errors = saved(100), random.Random(0), 0
    for place in generator.sample(range(len(content)), 300):
        damaged = bytearray(content)
        damaged[place] ^= 1 << generator.randrange(8)
        try:
            torch.testing.assert_close(
                load_stream(io.BytesIO(damaged), "file", None, weights_only), state, rtol=0, atol=0
            )
        except CheckpointError:
            errors += 1
    assert errors > 100
