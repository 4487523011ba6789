"""Limits that keep the way to the user's code short."""

import traceback
from pathlib import Path

import pytest
from split_kit import Tuned, fit, in_ranks

import fulmen
from fulmen.strategies import Strategy

SOURCE = str(Path(fulmen.__file__).parent)


class CountsFrames(Tuned):
    def training_step(self, batch, batch_idx):
        files = [frame.filename for frame in traceback.extract_stack()]
        last_fit = max(index for index, name in enumerate(files) if name.endswith("split_kit.py"))
        self.frames = sum(name.startswith(SOURCE) for name in files[last_fit:])
        return super().training_step(batch, batch_idx)


def frames_to_training_step(strategy, devices, **flags):
    model = CountsFrames("gpt")
    fit(model, strategy, devices, **flags)
    return model.frames


def test_frames_from_fit_to_training_step_on_one_device():
    assert 0 < frames_to_training_step("auto", 1) <= 12


@in_ranks(2)
def test_frames_from_fit_to_training_step_under_each_strategy():
    for strategy in ("ddp", "ddp_sharded", "fsdp", "tensor_parallel", "pipeline_parallel", "context_parallel"):
        assert frames_to_training_step(strategy, 2) <= 16, strategy


def test_strategy_adds_few_names_to_lightnings():
    theirs = pytest.importorskip("lightning.pytorch.strategies").Strategy
    of_fabric = pytest.importorskip("lightning.fabric.strategies").Strategy
    added = set(dir(Strategy)) - set(dir(theirs)) - set(dir(of_fabric))
    assert len([name for name in added if not name.startswith("_")]) <= 25
