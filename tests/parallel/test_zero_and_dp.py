"""`ddp_sharded` and `dp`."""

from collections import namedtuple

import pytest
import torch
from strategy_kit import ROWS, Net, assert_same_weights, fit, make_trainer, plain_loop, ranks
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from fulmen.errors import MisconfigurationException
from fulmen.parallel.replica_results import merge_outputs, split_batch

pytestmark = pytest.mark.filterwarnings("ignore:There is a validation_step")


class ParentCalling(torch.optim.SGD):
    def step(self, closure):
        return super().step(closure)


@ranks(3)
def test_zero_keeps_each_state_on_one_rank_also_for_groups_added_later():
    class Growing(Net):
        def configure_optimizers(self):
            return ParentCalling(self.blocks.parameters(), 0.03, momentum=0.9)

        def on_train_start(self):
            self.trainer.optimizers[0].add_param_group({"params": [*self.first.parameters(), *self.head.parameters()]})

    class Reference(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.03, momentum=0.9)

    model = Growing()
    trainer = fit(model, "ddp_sharded", 3, gradient_clip_val=0.3)
    assert_same_weights(model, plain_loop(Reference(), clip=("norm", 0.3)))
    held = trainer.strategy.ranks.all_gather_object(sum(p.numel() for p in trainer.optimizers[0].state))
    assert sum(held) == sum(p.numel() for p in model.parameters())
    assert max(held) < 0.45 * sum(held)


@ranks(2)
def test_zero_skips_together_when_one_rank_overflows():
    class Overflowing(Net):
        def on_after_backward(self):
            if self.global_rank == 1:
                self.first.weight.grad.fill_(float("inf"))

    model = Overflowing()
    trainer = fit(model, "ddp_sharded", 2, ROWS[:12], precision="16-mixed")
    assert trainer.precision_plugin.scaler.get_scale() == 2.0**15
    assert_same_weights(model, Net().state_dict(), 0)


@ranks(2)
def test_lbfgs_cannot_be_sharded():
    class Searching(Net):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    for name in ("ddp_sharded", "fsdp"):
        with pytest.raises(MisconfigurationException, match=r"LBFGS.*ddp"):
            fit(Searching(), name, 2)


def test_dp_splits_the_batch_and_weights_what_is_logged():
    class Logging(Net):
        def __init__(self):
            super().__init__()
            self.mean, self.sizes = MeanMetric(), []

        def test_step(self, rows, batch_idx):
            self.sizes.append(len(rows))
            self.mean(rows[:, 0])
            self.log_dict({"mean": rows[:, 0].mean(), "metric": self.mean}, on_step=True)
            self.log("count", len(rows) * 1.0, reduce_fx="sum")
            self.log("largest", rows.max(), reduce_fx=torch.max)
            if (positive := rows[rows[:, 1] > 0, 0]).numel():
                self.log("positive", positive.mean(), batch_size=len(positive))

        def on_test_batch_end(self, outputs, rows, batch_idx):
            for name in ("mean_step", "metric_step"):
                assert self.trainer.logged_metrics[name] == pytest.approx(rows[:, 0].mean().item(), abs=1e-6)

    model, rows = Logging(), ROWS[:9]
    (results,) = make_trainer("dp", 3).test(model, DataLoader(rows, 7), verbose=False)
    assert model.sizes == [3, 2, 2, 1, 1]
    mean, positive = rows[:, 0].mean().item(), rows[rows[:, 1] > 0, 0].mean().item()
    assert results == pytest.approx(
        {"mean_epoch": mean, "metric_epoch": mean, "count": 9, "largest": rows.max().item(), "positive": positive}
    )


def test_dp_weights_losses_by_loss_weight():
    class Masked(Net):
        def loss(self, rows):
            return super().loss(rows[rows[:, 0] > 0])

        def training_step(self, rows, batch_idx):
            return {"loss": self.loss(rows), "loss_weight": (rows[:, 0] > 0).sum()}

    model = Masked()
    expected = plain_loop(model)
    fit(model, "dp", 5)
    assert_same_weights(model, expected)


def test_dp_keeps_the_structure_and_order_of_a_batch():
    pair = namedtuple("pair", "inputs names")
    for size in (4, 5):
        batch = {"pair": pair([ROWS[:size], ROWS[:size, 0]], list("abcde"[:size])), "array": ROWS[:size].numpy()}
        parts, sizes = split_batch(batch, 2)
        assert [len(part["pair"].names) for part in parts] == sizes == [size - 2, 2]
        merged = merge_outputs(parts, sizes)
        assert merged["pair"].names == batch["pair"].names
        torch.testing.assert_close((merged["pair"].inputs, merged["array"]), (batch["pair"].inputs, batch["array"]))


def test_dp_refuses_what_needs_ranks():
    model = Net()
    model.automatic_optimization = False
    with pytest.raises(MisconfigurationException, match="manual optimization"):
        fit(model, "dp", 2)
    with pytest.raises(MisconfigurationException, match="num_nodes=2"):
        make_trainer("dp", 2, num_nodes=2)
