"""`Trainer(compile=...)`: the same run from few graphs."""

import pytest
import torch
from kit import Regression, assert_same_weights, on_ranks, rows, seeded, trainer
from torch import nn
from torch.utils.data import DataLoader

from fulmen.errors import MisconfigurationException


class Blocks(Regression):
    """Counts the graphs that its `backend` is given, and their runs."""

    def __init__(self):
        super().__init__()
        block = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)]
        self.net = nn.Sequential(*block, nn.Linear(4, 1))
        self.counts = {"graphs": 0, "runs": 0}

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        self.log_dict({"half": loss / 2, "constant": 1.0})
        return loss

    def val_dataloader(self):
        return DataLoader(rows(8), 4)

    def backend(self, graph, inputs):
        def run(*args):
            self.counts["runs"] += 1
            return graph(*args)

        self.counts["graphs"] += 1
        return run


class Manual(Blocks):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def compare(kind, build, options=(), **flags):
    model, eager = seeded(kind), seeded(kind)
    (run := build(max_epochs=3, compile={"backend": model.backend, **dict(options)}, **flags)).fit(model)
    (plain := build(max_epochs=3, **flags)).fit(eager)
    run.save_checkpoint("model.ckpt")

    assert_same_weights(model, eager)
    torch.testing.assert_close(run.callback_metrics, plain.callback_metrics, rtol=0, atol=0)
    assert torch.load("model.ckpt")["state_dict"].keys() == eager.state_dict().keys()
    return model.counts


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_logging_causes_no_graph_break_and_no_recompile(precision):
    counts = compare(Blocks, trainer, {"fullgraph": True}, precision=precision)
    assert counts == {"graphs": 2, "runs": 3 * 4 + 4 * 2}


def test_manual_optimization_compiles_the_submodules():
    assert compare(Manual, trainer, {"fullgraph": True}) == {"graphs": 2, "runs": 3 * 4 + 4 * 2}


@pytest.mark.long(but_for=["fsdp"])
@pytest.mark.parametrize(("strategy", "runs_a_step"), [("ddp_fork", 1), ("ddp_sharded", 1), ("fsdp", 3)])
def test_each_strategy_compiles_at_its_own_place(strategy, runs_a_step, monkeypatch):
    monkeypatch.setattr("fulmen.strategies.launchers.launcher.Launcher.spawned_by", "fork")
    counts = compare(Blocks, on_ranks, {"fullgraph": True}, strategy=strategy)
    assert counts["runs"] == runs_a_step * (3 * 2 + 4 * 1)
    assert counts["graphs"] <= 2 * runs_a_step


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"compile": "yes"}, "Give True"),
        ({"compile": {"moed": "default"}}, "Did you mean 'mode'"),
        ({"compile": True, "strategy": "dp"}, "'ddp'"),
    ],
)
def test_what_cannot_be_compiled_is_refused(flags, message):
    with pytest.raises(MisconfigurationException, match=message):
        trainer(**flags)
