"""A batch that several devices work on together counts once."""

import pytest
from kit import OneWeight, batches, trainer
from strategy_kit import ranks
from torch import nn

import fulmen as L
from fulmen.callbacks import ThroughputMonitor
from fulmen.fabric import ThroughputMonitor as FabricMonitor
from fulmen.strategies import ModelParallelStrategy


class Counted(OneWeight):
    flops_per_batch = 1000

    def __init__(self):
        super().__init__()
        self.tensor_parallel_plan = {"net.0": "colwise", "net.1": "rowwise"}
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    def training_step(self, batch, batch_idx):
        return self.net(batch).sum() * self.w


@ranks(2)
def test_under_tensor_parallelism():
    monitor = ThroughputMonitor(len, available_flops=1e6)
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    fit = trainer(strategy=strategy, devices=2, callbacks=[monitor], log_every_n_steps=3)
    fit.fit(Counted(), batches(*[[1, 2, 3, 4]] * 3))
    if fit.is_global_zero:
        figures = {name.removeprefix("train/"): value.item() for name, value in fit.callback_metrics.items()}
        seconds = figures["time"]
        assert figures["samples_per_sec"] == pytest.approx(12 / seconds)
        assert figures["flops_per_sec"] == pytest.approx(3000 / seconds)
        assert figures["device/mfu"] == pytest.approx(1500 / seconds / 1e6)

    strategy = ModelParallelStrategy(lambda module, mesh: module, data_parallel_size=1, tensor_parallel_size=2)
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    rates = FabricMonitor(fabric, available_flops=1e3)
    rates.update(time=0, batches=0, samples=0)
    rates.update(time=1, batches=1, samples=4, flops=1000)
    assert (rates.compute()["samples_per_sec"], rates.compute()["device/mfu"]) == (4, 0.5)
