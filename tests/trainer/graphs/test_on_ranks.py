"""`cuda_graph` under DDP. Ranks replay, capture and give up together, as NCCL needs them to."""

import kit
import pytest
from graph_kit import Net, assert_same, fit, replayed_like_eager
from strategy_kit import ranks

from fulmen.callbacks import LambdaCallback
from fulmen.errors import CudaGraphError
from fulmen.strategies import DDPStrategy


def under_ddp(**flags):
    return {"strategy": DDPStrategy, "devices": 2, **flags}


class Synced(Net):
    """Its forward pass reads a buffer that DDP sends from rank zero."""

    rows = 160

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch - self.net[1].running_mean[:5].clone())
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return {"loss": loss, "loss_weight": (batch[:, 0] > 0).sum() + 1}


@pytest.mark.gpu(count=2)
@ranks(2)
def test_replays_equal_eager_steps():
    graphed, _ = replayed_like_eager(Synced, **under_ddp(gradient_clip_val=0.5))
    assert graphed.counts["captures"] == 1
    replayed_like_eager(Synced, **under_ddp(accumulate_grad_batches=3, max_epochs=4, precision="16-mixed"))


@pytest.mark.gpu
@ranks(1)
def test_one_rank_over_nccl():
    for flags in ({}, {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}):
        replayed_like_eager(Synced, **under_ddp(devices=1, **flags))


class Uneven(Net):
    """The ranks change their shapes at different steps, and one of them has no loss for one shape."""

    def train_dataloader(self):
        sizes = [1 if index % 7 == 6 else 3 if index % 5 == 4 else 4 for index in range(self.global_rank, 40)][:36]
        return [kit.rows(size) + self.global_rank for size in sizes]

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) if len(batch) > 1 else None


def on_one_rank(step, action):
    def hook(trainer, module, *_):
        if (trainer.global_rank, trainer.global_step) == (1, step):
            action(module)

    return lambda: [LambdaCallback(on_train_batch_end=hook)]


@pytest.mark.long
@pytest.mark.gpu(count=2)
@ranks(2)
def test_what_happens_on_one_rank_counts_for_all():

    def counts_of(kind, **flags):
        graphed, _ = replayed_like_eager(kind, **under_ddp(**flags))
        own, other = graphed.trainer.strategy.ranks.all_gather_object(graphed.counts)
        assert own == other
        return own | {"steps": graphed.trainer.global_step}

    counts_of(Uneven)
    assert counts_of(Synced, callbacks=on_one_rank(22, lambda module: setattr(module, "scale", 2.0)))["captures"] == 2
    stop = on_one_rank(30, lambda module: setattr(module.trainer, "should_stop", True))
    assert counts_of(Synced, callbacks=stop)["steps"] == 31


class Ragged(Net):
    """Either rank has few enough shapes, but together they have too many."""

    def train_dataloader(self):
        return [kit.rows(2 + index % (3 + self.global_rank)) for index in range(24)]


@pytest.mark.gpu(count=2)
@ranks(2)
def test_the_warning_names_the_ranks_if_they_fill_the_cache():
    run = fit(Ragged, cuda_graph=True, **under_ddp(max_epochs=1))
    assert len(run.warnings) == run.trainer.is_global_zero
    assert all("combination of the 2 ranks' shapes" in each and "one length" in each for each in run.warnings)


class ReadsOnOneRank(Net):
    rows = 160

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss / loss.item() if self.global_rank == 1 else loss


@pytest.mark.gpu(count=2)
@ranks(2)
def test_one_ranks_obstacle_is_everyones():
    auto = fit(ReadsOnOneRank, cuda_graph="auto", **under_ddp())
    assert not auto.counts and len(auto.warnings) == auto.trainer.is_global_zero
    assert_same(auto, fit(ReadsOnOneRank, **under_ddp()))
    with pytest.raises(CudaGraphError, match=r"(?s)reads a tensor's value.*loss\.item"):
        fit(ReadsOnOneRank, cuda_graph=True, **under_ddp())
