"""A strategy and a precision of one's own need no change to the Trainer."""

import sys

import pytest
import torch
from kit import OneWeight, PerRank, batches, trainer

from fulmen.errors import MisconfigurationException
from fulmen.plugins import Precision, register_precision
from fulmen.plugins.precision import PRECISIONS
from fulmen.plugins.registry import Registry
from fulmen.strategies import ParallelStrategy, SingleDeviceStrategy, StrategyRegistry


class GradientsByHand(ParallelStrategy):
    """Data parallelism without a wrapper: gradients are combined just before the optimizer steps."""

    def __init__(self, reduce_op="mean"):
        super().__init__(start_method="fork")
        self.reduce_op = reduce_op

    def setup_optimizer(self, optimizer):
        optimizer.register_step_pre_hook(self.combine)

    def combine(self, optimizer, args, kwargs):
        for parameter in self.lightning_module.parameters():
            self.reduce(parameter.grad, reduce_op=self.reduce_op)

    @classmethod
    def register_strategies(cls, strategy_registry):
        strategy_registry.register("largest", cls, "The largest gradient wins", reduce_op="max")


class FixedScale(Precision):
    precision = "fixed-scale"

    def __init__(self):
        self.scaled_gradients = []

    def convert_input(self, data):
        return data.round()

    def pre_backward(self, tensor, module=None):
        return tensor * 8

    def unscale_gradients(self, optimizer):
        for parameter in self.main_params(optimizer):
            self.scaled_gradients.append(parameter.grad.item())
            parameter.grad /= 8


def test_a_strategy_of_ones_own_by_name():
    GradientsByHand.register_strategies(StrategyRegistry)
    try:
        assert "largest" in StrategyRegistry.available_strategies()
        trainer(strategy="largest", devices=2).fit(model := OneWeight(), PerRank([1, 5], [3, 2]))
    finally:
        StrategyRegistry.remove("largest")
    assert model.applied == 8.0
    assert "largest" not in StrategyRegistry


def test_a_precision_of_ones_own_by_name_and_as_an_object():
    register_precision("fixed-scale", lambda device: FixedScale())
    try:
        runs = [trainer(precision="fixed-scale"), trainer(plugins=FixedScale())]
    finally:
        del PRECISIONS["fixed-scale"]
    for run in runs:
        run.fit(model := OneWeight(), batches(1.2, 2.9))
        assert (model.applied, run.precision_plugin.scaled_gradients, run.precision) == (
            4.0,
            [8.0, 24.0],
            "fixed-scale",
        )


def test_a_strategys_methods_are_what_the_trainer_calls():
    class Wrapper(torch.nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

        def forward(self, *args):
            return 2 * self.module(*args)

    class Doubling(SingleDeviceStrategy):
        def setup_module(self, module):
            return Wrapper(module)

        def batch_to_device(self, batch, device=None, dataloader_idx=0):
            return batch + 1

    trainer(strategy=Doubling()).fit(model := OneWeight(), batches(2))
    assert model.applied == 6.0


def test_the_registry_as_a_decorator_with_presets_and_through_entry_points(tmp_path, monkeypatch):
    info = tmp_path / "other-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: other\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[fulmen.strategies]\nby_hand = {__name__}:GradientsByHand\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    registry = Registry("strategy", "fulmen.strategies", "register_strategies")

    @registry.register("summing", description="Sums", reduce_op="sum")
    class Summing(GradientsByHand):
        pass

    assert [registry.get(name).reduce_op for name in ("summing", "largest", "by_hand")] == ["sum", "max", "mean"]
    assert registry["summing"]["description"] == "Sums"
    with pytest.raises(MisconfigurationException, match="override=True"):
        registry.register("summing", Summing)
