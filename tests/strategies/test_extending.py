"""A strategy and a precision of one's own need no change to the Trainer."""

import re
import sys
from pathlib import Path

import kit
import pytest
import torch
from kit import OneWeight, PerRank, batches, trainer

from fulmen import Fabric
from fulmen.errors import MisconfigurationException
from fulmen.plugins import Precision, register_precision
from fulmen.plugins.precision import PRECISIONS
from fulmen.plugins.registry import Registry
from fulmen.strategies import DDPStrategy, ParallelStrategy, SingleDeviceStrategy, StrategyRegistry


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


@pytest.fixture
def manuals_strategy():
    code = re.search(
        r"(?s)```python\n(.*?)\nclass Model", (Path(kit.__file__).parents[1] / "docs/extending.md").read_text()
    )
    exec(code[1], {})
    yield "by_hand"
    StrategyRegistry.remove("by_hand")


class Weighted(kit.WholeBatches):
    """The first half of the second global batch gives no loss."""

    def training_step(self, rows, batch_idx):
        if batch_idx == 1 and self.global_rank == 0:
            rows = rows[2:]
        return {"loss": self.loss(rows), "loss_weight": len(rows)} if len(rows) else None


class ByItself(kit.WholeBatches):
    automatic_optimization = False

    def training_step(self, rows, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(rows))
        self.clip_gradients(self.optimizers(), 0.1)
        self.optimizers().step()


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        (kit.WholeBatches, {"gradient_clip_val": 0.1}),
        (Weighted, {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}),
        (ByItself, {}),
    ],
)
def test_the_manuals_strategy_equals_one_process(manuals_strategy, kind, flags):
    trainer(strategy=manuals_strategy, devices=2, **flags).fit(on_ranks := kit.seeded(kind))
    trainer(**flags).fit(alone := kit.seeded(kind))
    kit.assert_same_weights(on_ranks, alone, 1e-6)


class InPieces(DDPStrategy):
    def forward_backward(self, batch, forward, backward):
        *others, last = batch.split(3)
        for piece in others:
            with self.block_backward_sync():
                backward(forward(piece, len(piece) / len(batch)), is_last=False)
        backward(forward(last, len(last) / len(batch)))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_strategy_can_replace_forward_and_backward(is_weighted):
    class Module(OneWeight):
        def training_step(self, batch, batch_idx):
            return {"loss": self(batch).mean(), **({"loss_weight": len(batch)} if is_weighted else {})}

    data = PerRank([[1, 2, 3, 10], [4, 4, 4, 8]], [[0, 0, 0, 4], [2, 2, 2, 2]])
    trainer(strategy=InPieces(start_method="fork"), devices=2, accumulate_grad_batches=2).fit(model := Module(), data)
    assert model.applied == pytest.approx(48 / 16)


@pytest.mark.parametrize("weigh", [None, len])
def test_fabric_runs_a_batch_as_its_strategy_says(weigh):
    def loop(fabric):
        model = fabric.setup(OneWeight())
        batch = torch.tensor([[1.0, 2, 3, 10], [0, 0, 0, 4]][fabric.global_rank])
        sizes = []

        def loss_fn(micro_batch):
            sizes.append(len(micro_batch))
            return model(micro_batch).mean()

        fabric.forward_backward(model, loss_fn, batch, weigh=weigh)
        assert sizes == [3, 1]
        assert model.w.grad.item() == pytest.approx(20 / 8)

    Fabric(accelerator="cpu", strategy=InPieces(start_method="fork"), devices=2).launch(loop)


def test_a_strategys_state_is_resumed():
    class Counting(SingleDeviceStrategy):
        count = 0

        def batch_to_device(self, batch, device=None, dataloader_idx=0):
            self.count += 1
            return batch * self.count

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state_dict):
            self.count = state_dict["count"]

    (first := trainer(strategy=Counting())).fit(OneWeight(), batches(1, 1))
    first.save_checkpoint("half.ckpt")
    trainer(strategy=Counting(), max_epochs=2).fit(model := OneWeight(), batches(1, 1), ckpt_path="half.ckpt")
    assert model.applied == 1 + 2 + 3 + 4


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
