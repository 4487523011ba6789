"""`static_graph=True` changes speed, and nothing else."""

import pytest
import torch
from split_kit import on
from strategy_kit import ROWS, Net, assert_same_weights, batches_for, fit, make_trainer, plain_loop, ranks
from torch.utils.checkpoint import checkpoint

import fulmen as L
from fulmen.errors import MisconfigurationException
from fulmen.strategies import DDPShardedStrategy, DDPStrategy


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, rows, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(rows))
        self.optimizers().step()


class Reentrant(Net):
    """What the option is for: a block that gets two gradients in a pass, and one that gets none."""

    def hidden(self, rows):
        x = self.first(rows[:, :5])
        for _ in range(2):
            x = checkpoint(self.blocks[0], x, use_reentrant=True)
        return x


class Late(Net):
    def training_step(self, rows, batch_idx):
        return None if (self.global_rank, batch_idx) == (1, 0) else self.loss(rows)


@on(2)
@ranks(2)
def test_with_the_trainer(accelerator):
    for kind in (DDPStrategy, DDPShardedStrategy):
        for model, flags in [
            (Manual(), {}),
            (Net(), {"accumulate_grad_batches": 2}),
            (Net(), {"micro_batch_size": 4}),
            (Reentrant(), {"accumulate_grad_batches": 2, "micro_batch_size": 4}),
        ]:
            expected = plain_loop(model, accumulate=flags.get("accumulate_grad_batches", 1), rows=ROWS[:48])
            fit(model, kind(static_graph=True), 2, ROWS[:48], accelerator=accelerator, **flags)
            assert_same_weights(model, expected, label=f"{kind} {type(model)} {flags}")

    # The ranks have different numbers of micro-batches.
    trainer = make_trainer(DDPStrategy(static_graph=True), 2, accelerator=accelerator, micro_batch_size=4)
    model = Net()
    model.training_step = lambda rows, _: {"loss": model.loss(rows), "loss_weight": len(rows)}
    trainer.fit(model, [rows.split([9, 3])[trainer.global_rank] for rows in ROWS.split(12)])
    assert_same_weights(model, plain_loop(Net()))

    fit(model := Late(), DDPStrategy(static_graph=True), 2, accelerator=accelerator)
    expected = Net()
    optimizer = expected.configure_optimizers()
    for index, rows in enumerate(ROWS.split(12)):
        optimizer.zero_grad()
        expected.loss(rows if index else rows[::2]).backward()
        optimizer.step()
    assert_same_weights(model, expected.state_dict())


@ranks(2)
def test_in_a_loop_of_ones_own():
    fabric = L.Fabric(accelerator="cpu", strategy=DDPStrategy(static_graph=True), devices=2)
    fabric.launch()
    model = Net()
    placed, optimizer = fabric.setup(model, model.configure_optimizers())
    for index, rows in enumerate(batches_for(fabric, ROWS[:48])):
        with fabric.no_backward_sync(placed, enabled=index % 2 == 0):
            fabric.backward(torch.nn.functional.mse_loss(placed(rows), rows[:, 5:]) / 2)
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, plain_loop(Net(), accumulate=2, rows=ROWS[:48]))
    with pytest.raises(MisconfigurationException, match=r"call of the whole module.*find_unused_parameters"):
        fabric.backward(model.loss(ROWS))
