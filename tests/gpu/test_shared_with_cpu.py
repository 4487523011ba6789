"""What was first seen on GPUs, and needs none to be checked."""

import kit
import pytest
import torch
from strategy_kit import Net, assert_same_weights, batches_for, fit, make_trainer, plain_loop, ranks
from torch import nn

from fulmen.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging
from fulmen.strategies import DDPStrategy, FSDPStrategy
from fulmen.utils.throughput import get_available_flops


class Normed(kit.OneWeight):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1, momentum=1.0, affine=False)

    def forward(self, batch):
        return self.w * self.norm(batch[:, None])

    def validation_step(self, batch, batch_idx):
        self.validated_with = self.norm.running_mean.item()


@ranks(2)
def test_ranks_keep_their_own_buffers_if_told_to():
    rank, own = torch.distributed.get_rank, (2.0, 20.0)  # the means of the ranks' batches
    settings = [({}, True), ({"broadcast_buffers": False}, False)]
    if hasattr(nn.parallel.DistributedDataParallel, "broadcast_buffers"):  # as the older name of the next
        settings += [({"forward_sync_buffers": False}, False)]
        settings += [({"forward_sync_buffers": True, "broadcast_buffers": False}, True)]
    data = kit.PerRank([[1, 3]], [[10, 30]])
    for options, syncs in settings:
        for callbacks in ([], [EMAWeightAveraging()], [StochasticWeightAveraging(0.1, 1)]):
            trainer = kit.trainer(strategy=DDPStrategy(**options), devices=2, callbacks=callbacks)
            trainer.fit(module := Normed(), data, data)
            assert module.validated_with == own[0 if syncs else rank()], (options, callbacks)
        assert module.norm.running_mean.item() == (sum(own) / 2 if syncs else own[rank()]), options


@ranks(2)
def test_fsdp_uses_no_prefetch_from_before_a_checkpoint_was_loaded():
    saver = ModelCheckpoint("points", "{step}", every_n_train_steps=2, save_top_k=-1)
    fit(Net(), "fsdp", 2, callbacks=[saver], enable_checkpointing=True)
    trainer = make_trainer(FSDPStrategy(forward_prefetch=True), 2)
    trainer.fit(module := Net(seed=1), batches_for(trainer), ckpt_path="points/step=2.ckpt")
    assert_same_weights(module, plain_loop(Net()))


def test_a_run_in_float64_resumes_with_all_its_bits():
    kit.trainer(precision="64-true", max_epochs=2).fit(unbroken := kit.seeded())
    (first := kit.trainer(precision="64-true")).fit(kit.seeded())
    first.save_checkpoint("half.ckpt")
    kit.trainer(precision="64-true", max_epochs=2).fit(resumed := kit.Regression(), ckpt_path="half.ckpt")
    kit.assert_same_weights(resumed, unbroken)


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H200", 989),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA RTX A1000 6GB Laptop GPU", None),
        ("NVIDIA A10", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("GRID A100-10C", None),
    ],
)
def test_peak_rates_go_by_the_whole_name(name, teraflops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert get_available_flops(torch.device("cuda", 0), torch.bfloat16) == (teraflops and teraflops * 1e12)
