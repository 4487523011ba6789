"""`ModelParallelStrategy` on a 2 x 2 mesh."""

import pytest
import torch
import torch.distributed as dist
from strategy_kit import ROWS, Net, ParallelNet, assert_same_weights, fit, loader_for, make_trainer, plain_loop, ranks
from torchmetrics import SumMetric

from fulmen.errors import MisconfigurationException
from fulmen.strategies import ModelParallelStrategy


@ranks(4)
def test_ways_to_shard():
    dist.init_process_group("gloo")
    expected = plain_loop(Net(), clip=("norm", 0.3), rows=ROWS[:24])
    for fsdp in (None, "root"):
        model = ParallelNet(seed=dist.get_rank(), fsdp=fsdp)
        fit(model, "model_parallel", 4, ROWS[:24], gradient_clip_val=0.3)
        assert_same_weights(model, expected, label=f"fully_shard on {fsdp}")

    with torch.device("meta"):
        model = ParallelNet()
    fit(model, "model_parallel", 4, ROWS[:24], gradient_clip_val=0.3)
    assert_same_weights(model, expected, label="meta")

    fit(model := Net(), "model_parallel", 4, ROWS[:24], gradient_clip_val=0.3)
    assert_same_weights(model, expected, label="an inferred plan")


@ranks(2)
def test_tensor_parallel_alone():
    fit(model := ParallelNet(fsdp=None), ModelParallelStrategy(1, 2), 2, ROWS[:24])
    assert_same_weights(model, plain_loop(Net(), rows=ROWS[:24]))


@ranks(4)
def test_peers_read_the_same_data_and_draw_the_same_numbers():
    class Noting(ParallelNet):
        def training_step(self, rows, batch_idx):
            self.seen = (rows.sum().item(), torch.rand(()).item())
            self.count.update(len(rows))
            self.log("count", self.count, on_step=False, on_epoch=True)
            loss = self.loss(rows)
            return loss if self.global_rank < 2 else None

    trainer = make_trainer(ModelParallelStrategy(tensor_parallel_size=2), 4)
    model = Noting(seed=trainer.global_rank)
    model.count = SumMetric()
    trainer.fit(model, loader_for(trainer, ROWS[:12]))
    assert trainer.callback_metrics["count"] == 12
    seen = trainer.strategy.ranks.all_gather_object(model.seen)
    assert seen[0] == seen[1] != seen[2] == seen[3]
    assert seen[0][0] + seen[2][0] == pytest.approx(ROWS[:12].sum().item(), abs=1e-5)
    assert_same_weights(model, plain_loop(Net(), rows=ROWS[:12:2]))


def test_sizes():
    assert make_trainer(ModelParallelStrategy(), 4).strategy.ranks.data_ranks == [0]
    assert make_trainer(ModelParallelStrategy(data_parallel_size=2), 4).strategy.ranks.data_ranks == [0, 2]
    with pytest.raises(MisconfigurationException, match="must be the number of ranks, 4"):
        make_trainer(ModelParallelStrategy(3, 2), 4)
    with pytest.raises(MisconfigurationException, match="tensor_parallel_size=0 is not valid"):
        ModelParallelStrategy(tensor_parallel_size=0)
