"""Averages of sharded weights equal those that torch alone takes of whole ones."""

import copy

import pytest
import torch
from strategy_kit import (
    GLOBAL_BATCH,
    ROWS,
    Net,
    ParallelNet,
    assert_same_weights,
    batches_for,
    make_trainer,
    ranks,
    whole,
)
from torch import nn
from torch.optim import swa_utils

from fulmen.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging
from fulmen.strategies import FSDPStrategy, ModelParallelStrategy

ACCELERATORS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))]
FEW = ROWS[: 2 * GLOBAL_BATCH]


def train_an_epoch(model, optimizer, after_step=lambda _: None):
    for batch in FEW.split(GLOBAL_BATCH):
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()
        after_step(model)


def run(model, strategy, callback, path=None, saves=(), **flags):
    savers = [ModelCheckpoint(".", name, **when, enable_version_counter=False) for name, when in saves]
    flags |= {"callbacks": [callback, *savers], "enable_checkpointing": bool(saves), "num_sanity_val_steps": 0}
    trainer = make_trainer(strategy, 2, **flags)
    trainer.fit(model, batches_for(trainer, FEW), [FEW], ckpt_path=path)
    return trainer


@pytest.mark.long
@pytest.mark.parametrize("accelerator", ACCELERATORS)
@ranks(2)
def test_a_moving_average_is_validated_saved_and_resumed(accelerator):
    model, averages = Net(), []
    optimizer, average = (
        model.configure_optimizers(),
        swa_utils.AveragedModel(model, avg_fn=lambda a, b, _: (a + b) / 2),
    )
    for _ in range(2):
        train_an_epoch(model, optimizer, average.update_parameters)
        averages.append(copy.deepcopy(average.module))
    saves = [("in-step-{step}", {"every_n_train_steps": 1, "save_top_k": -1})]
    saves += [("in-validation-{epoch}", {"save_on_train_epoch_end": False, "save_top_k": -1})]
    flags = {"accelerator": accelerator, "max_epochs": 2}
    for kind, strategy in (
        (ParallelNet, lambda: ModelParallelStrategy(1, 2)),
        (Net, lambda: FSDPStrategy(cpu_offload=accelerator == "cuda")),
        (Net, lambda: "fsdp_shards"),
    ):
        trainer = run(model := kind(), strategy(), EMAWeightAveraging(decay=0.5), saves=saves, **flags)
        assert_same_weights(model, averages[1].state_dict())
        assert trainer.callback_metrics["loss"].item() == pytest.approx(averages[1].loss(FEW).item(), abs=1e-5)
        for path in ("in-step-step=2.ckpt", "in-validation-epoch=0.ckpt"):
            assert_same_weights(Net.load_from_checkpoint(path, "cpu"), averages[0].state_dict(), label=path)
            run(resumed := kind(seed=1), strategy(), EMAWeightAveraging(decay=0.5), path, **flags)
            assert_same_weights(resumed, whole(model.state_dict()), tolerance=0, label=path)
    run(resumed := Net(seed=1), "ddp", EMAWeightAveraging(decay=0.5), "in-step-step=3.ckpt", **flags)
    assert_same_weights(resumed, averages[1].state_dict())

    trainer = run(Net(), "fsdp", EMAWeightAveraging(decay=0.5), accelerator=accelerator)
    trainer.save_checkpoint("after.ckpt")
    run(resumed := Net(seed=1), "fsdp", EMAWeightAveraging(decay=0.5), "after.ckpt", **flags)
    assert_same_weights(resumed, averages[1].state_dict())


@pytest.mark.long(but_for=["cpu"])
@pytest.mark.parametrize("accelerator", ACCELERATORS)
@ranks(2)
def test_stochastic_weight_averaging(accelerator):
    model = Net()
    optimizer, average = model.configure_optimizers(), swa_utils.AveragedModel(model)
    for _ in range(3):
        average.update_parameters(model)
        train_an_epoch(model, optimizer)
    flags, saves = {"accelerator": accelerator, "max_epochs": 3}, [("{step}", {"every_n_train_steps": 5})]
    for strategy in ("fsdp", "fsdp_shards"):
        run(model := Net(), strategy, StochasticWeightAveraging(0.03, 1), saves=saves, **flags)
        assert_same_weights(model, average.module.state_dict(), label=strategy)
        resumed = Net(seed=1)
        resumed.on_train_epoch_start = lambda: None  # around such a hook, the callbacks' states are loaded once more
        run(resumed, strategy, StochasticWeightAveraging(0.03, 1), "step=5.ckpt", **flags)
        assert_same_weights(resumed, model.state_dict(), tolerance=0, label=strategy)

    model = Net()
    model.first = nn.Sequential(model.first, nn.BatchNorm1d(7))
    run(model, "fsdp", StochasticWeightAveraging(0.03, 1), **flags)
    torch.testing.assert_close(model.first[1].running_mean, model.first[0](FEW[:, :5]).mean(0))
