"""Several optimizers under automatic optimization: one backward pass, one clip and one step for all."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from strategy_kit import (
    GLOBAL_BATCH,
    ROWS,
    Net,
    ParallelNet,
    assert_same_weights,
    batches_for,
    fit,
    make_trainer,
    ranks,
    whole,
)
from torch import nn

from fulmen.callbacks import ModelCheckpoint, StochasticWeightAveraging
from fulmen.errors import CudaGraphError, MisconfigurationException
from fulmen.plugins import MixedPrecision
from fulmen.strategies import ModelParallelStrategy

ACCELERATORS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))]


class Two(Net):
    def configure_optimizers(self):
        matrices = [p for p in self.blocks.parameters() if p.ndim == 2]
        rest = [p for p in self.parameters() if p not in set(matrices)]
        kind = torch.optim.Muon if self.hparams.optimizer == "muon" else torch.optim.SGD
        optimizers = [kind(matrices, lr=0.02, momentum=0.9), torch.optim.AdamW(rest, 0.01, eps=1e-2)]
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
        return optimizers, [{"scheduler": each, "interval": "step"} for each in schedulers]


class ParallelTwo(ParallelNet):
    configure_optimizers = Two.configure_optimizers


def by_torch_alone(model, accumulate=1, skips=()):
    optimizers, configs = model.configure_optimizers()
    for step, window in enumerate(ROWS.split(GLOBAL_BATCH * accumulate)):
        model.zero_grad()
        model.loss(window).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for stepped in () if step in skips else (*optimizers, *(config["scheduler"] for config in configs)):
            stepped.step()
    return model.state_dict()


def test_muon_with_adamw_has_the_plain_loops_bits():
    trainer = fit(model := Two("muon"), "auto", 1, gradient_clip_val=0.5)
    assert trainer.global_step == 5 and len(trainer.optimizers) == len(model.optimizers()) == 2
    assert_same_weights(model, by_torch_alone(Two("muon")), tolerance=0)


def check(kind, optimizer, strategy, devices, accelerator):
    flags = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "accelerator": accelerator}
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)
    trainer = fit(model := kind(optimizer), strategy(), devices, callbacks=[saver], enable_checkpointing=True, **flags)
    assert trainer.global_step == 3
    assert_same_weights(model, by_torch_alone(Two(optimizer), 2), label=f"{strategy()} {optimizer}")
    trainer, resumed = make_trainer(strategy(), devices, **flags), kind(optimizer, seed=1)
    trainer.fit(resumed, batches_for(trainer), ckpt_path="step=1.ckpt")
    assert_same_weights(resumed, whole(model.state_dict()), tolerance=0, label=str(strategy()))


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_in_one_process(accelerator):
    check(Two, "sgd", lambda: "auto", 1, accelerator)
    check(Two, "sgd", lambda: "dp", 2, accelerator)


@pytest.mark.long(but_for=["cpu"])
@pytest.mark.parametrize("accelerator", ACCELERATORS)
@ranks(2)
def test_on_ranks(accelerator):
    # Muon is made to work in float32, as bfloat16 turns a gradient's last bit into hundredths of the update.
    in_float32 = SimpleNamespace(**vars(torch) | {"bfloat16": torch.float32})  # newer versions of torch call `to`
    with (
        mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone),
        mock.patch("torch.optim._muon.torch", in_float32),
    ):
        for name in ("ddp", "ddp_sharded", "fsdp"):
            check(Two, "muon", lambda name=name: name, 2, accelerator)
        check(ParallelTwo, "muon", lambda: ModelParallelStrategy(1, 2), 2, accelerator)


class Overflowing(Two):
    def on_after_backward(self):
        if self.trainer.fit_loop.batch_idx == 2:
            self.head.bias.grad.fill_(float("inf"))

    def on_before_optimizer_step(self, optimizer):
        self.clip_gradients(self.optimizers()[0], 1e9)  # which must not unscale a second time

    def configure_gradient_clipping(self, optimizer, **_):
        self.clip_gradients(optimizer, 0.5)


def test_an_overflow_in_one_optimizers_gradients_skips_all():
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    trainer = fit(model := Overflowing(), "auto", 1, precision=precision)
    assert trainer.scaler.get_scale() == 32
    assert_same_weights(model, by_torch_alone(Two(), skips=[2]), tolerance=2e-4)


def test_hooks_get_one_optimizer_for_all_once_a_step():
    seen = []

    class Hooked(Two):
        def on_before_optimizer_step(self, optimizer):
            seen.append((len(optimizer.param_groups), optimizer.optimizers == self.trainer.optimizers))

        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.step(closure=closure)

    trainer = fit(model := Hooked(), "auto", 1, gradient_clip_val=0.5)
    assert seen == [(2, True)] * 5 and trainer.global_step == 5
    assert_same_weights(model, by_torch_alone(Two()), tolerance=0)


def share_the_head(self, batch, batch_idx):
    if batch_idx == 1:
        self.trainer.optimizers[0].add_param_group({"params": [self.head.bias]})


def optimizers_of(*kinds):
    return lambda self: [kind(part.parameters()) for kind, part in zip(kinds, (self, self.head), strict=True)]


@pytest.mark.parametrize(
    ("methods", "flags", "message"),
    [
        ({"configure_optimizers": optimizers_of(torch.optim.SGD, torch.optim.Adam)}, {}, "update it twice"),
        ({"on_train_batch_start": share_the_head}, {}, "update it twice"),
        ({"configure_optimizers": optimizers_of(torch.optim.SGD, torch.optim.LBFGS)}, {}, "LBFGS evaluates the loss"),
        ({"training_step": lambda self, batch, index, optimizer_idx: None}, {}, "takes optimizer_idx"),
        ({"optimizer_step": lambda self, *args: self.optimizers()[0].step(args[3])}, {}, "stepped together"),
        ({}, {"callbacks": [StochasticWeightAveraging(0.1)]}, "one optimizer"),
    ],
)
def test_what_cannot_share_a_step_is_refused(methods, flags, message):
    with pytest.raises(MisconfigurationException, match=message):
        fit(type("Bad", (Two,), methods)(), "auto", 1, **flags)


@pytest.mark.gpu
def test_a_cuda_graph_is_refused_by_name():
    with pytest.raises(CudaGraphError, match="several optimizers"):
        fit(Two(), "auto", 1, accelerator="cuda", cuda_graph=True)
