"""What the Trainer promises holds for a model that is split."""

import itertools
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from breadth import IS_FULL, breadth
from split_kit import (
    NAMES,
    Tuned,
    check_equal,
    fit,
    in_ranks,
    make_batches,
    on,
    plain_loop,
    share,
    strategy_for,
    trainer_for,
)
from strategy_kit import assert_same_weights
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from fulmen.plugins import AsyncCheckpointIO
from fulmen.strategies import StrategyRegistry
from fulmen.utilities import grad_norm


def assert_alike_on_all_ranks(value):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, value)
    for each in everyones:
        torch.testing.assert_close(each, value, rtol=0, atol=0)


class Bold(Tuned):
    """Its updates are large beside the rounding of a weight."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


@pytest.mark.long(but_for=["cuda"])
@on(2)
@in_ranks(2)
def test_every_precision(accelerator):
    def flat(model):
        return torch.cat([each.detach().double().flatten() for each in model.parameters()])

    tolerances = {"64-true": 1e-5, "16-mixed": 5e-3, "bf16-mixed": 4e-2, "16-true": 3e-2, "bf16-true": 0.2}
    batches = make_batches(2)
    start, expected = flat(Bold("gpt")), flat(plain_loop(Bold("gpt"), batches, clip=0.5)[0])
    for index, (precision, tolerance) in enumerate(tolerances.items()):
        for name in NAMES if IS_FULL or (precision, accelerator) == ("bf16-mixed", "cpu") else [NAMES[index % 3]]:
            fit(model := Bold("gpt"), name, 2, accelerator, batches, precision=precision, gradient_clip_val=0.5)
            assert (flat(model) - expected).norm() < tolerance * (expected - start).norm(), f"{name} {precision}"


class Overflowing(Tuned):
    def on_after_backward(self):
        weight = self.lm.blocks[0].mlp[0].weight
        if self.trainer.global_step == 1 and self.global_rank == 0 and weight.grad is not None:
            getattr(weight.grad, "_local_tensor", weight.grad).fill_(float("inf"))


@pytest.mark.long
@on(2, long="cpu")
@in_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all(accelerator):
    batches = make_batches()
    expected = plain_loop(Tuned("gpt"), batches[::2])[0].state_dict()
    for name in NAMES:
        trainer = fit(model := Overflowing("gpt"), name, 2, accelerator, precision="16-mixed")
        assert_same_weights(model, expected, 4e-3, name)
        assert_alike_on_all_ranks(trainer.precision_plugin.state_dict()["scale"])


@pytest.mark.long
@in_ranks(2)
def test_recomputing():
    for name in NAMES:
        check_equal(Tuned("qwen3", use_cache=False), name, batches=make_batches(2), activation_checkpointing=True)
        model = Tuned("gemma2")
        model.lm.gradient_checkpointing_enable()
        check_equal(model, name, batches=make_batches(2))


@pytest.mark.long
@in_ranks(2)
def test_micro_batches_of_a_given_size():
    for name in NAMES:
        check_equal(Tuned("gpt"), name, micro_batch_size=3, accumulate=2)


class Evaluated(Tuned):
    def __init__(self, family="llama"):
        super().__init__(family)
        self.mean, self.seen, self.losses = torchmetrics.MeanMetric(), 0, []

    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        self.seen += len(batch["labels"])
        self.mean(batch["attention_mask"].float())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.log("rows", float(len(batch["labels"])), reduce_fx="sum", on_epoch=True, on_step=False)
        return output

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch), batch_size=len(batch["labels"]))

    def predict_step(self, batch, batch_idx):
        return self.lm.generate(batch["input_ids"][:, :4], max_new_tokens=3, do_sample=False)


def evaluate(name, devices, accelerator):
    callbacks = [ModelCheckpoint(f"best-{name}", monitor="val"), EarlyStopping("train_loss", min_delta=9, patience=1)]
    trainer = trainer_for(name, devices, accelerator, max_epochs=4, callbacks=callbacks, enable_checkpointing=True)
    trainer.fit(model := Evaluated(), make_batches(2), make_batches(1))
    results = {key: float(value) for key, value in trainer.callback_metrics.items()}
    results |= {"epochs": trainer.current_epoch, "best": float(callbacks[0].best_model_score), "seen": model.seen}
    results |= trainer.validate(model, make_batches(3), verbose=False)[0]
    return results, model.losses, [each.cpu() for each in trainer.predict(model, make_batches(1))]


@on(2, long="cpu")
@in_ranks(2)
def test_logs_callbacks_validation_and_prediction_are_those_of_one_process(accelerator):
    expected = evaluate("single_device", 1, "cpu")
    assert expected[0]["epochs"] == 2
    for name in NAMES:
        torch.testing.assert_close({name: evaluate(name, 2, accelerator)}, {name: expected}, rtol=0, atol=1e-5)


@in_ranks(2)
def test_dropout_leaves_peers_alike_and_a_resumed_run_the_same_bits():
    def build():
        model = Tuned("qwen3", adam=True, attention_dropout=0.2)
        model.lm.model.norm.register_forward_hook(lambda _, __, x: torch.nn.functional.dropout(x, 0.2))
        torch.manual_seed(int(os.environ["LOCAL_RANK"]))
        return model

    for name in NAMES:
        saving = ModelCheckpoint(name, "{step}", every_n_train_steps=1, save_top_k=-1)
        flags = {"batches": make_batches(4), "accumulate_grad_batches": 2}
        fit(unbroken := build(), name, callbacks=[saving], enable_checkpointing=True, **flags)
        assert_alike_on_all_ranks(unbroken.state_dict())
        fit(resumed := build(), name, ckpt_path=f"{name}/step=1.ckpt", **flags)
        assert_same_weights(resumed, unbroken.state_dict(), 0, name)


class DrawingAlone(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        torch.rand(3 * trainer.global_rank)


@pytest.mark.long
@in_ranks(2)
def test_numbers_that_one_rank_draws_alone_change_nothing():
    for name in NAMES:
        models = [Tuned("gpt"), Tuned("gpt")]
        for model, callbacks in zip(models, ([], [DrawingAlone()]), strict=True):
            model.lm.blocks[0].register_forward_pre_hook(lambda _, x: torch.nn.functional.dropout(x[0], 0.2))
            torch.manual_seed(0)
            fit(model, name, batches=make_batches(2), callbacks=callbacks)
        assert_same_weights(models[1], models[0].state_dict(), 0, name)


class WithTwoOptimizers(Evaluated):
    def configure_optimizers(self):
        inner = list(self.lm.model.layers.parameters())
        outer = [each for each in self.parameters() if all(each is not other for other in inner)]
        optimizers = [torch.optim.SGD(inner, 0.05, 0.9), torch.optim.AdamW(outer, 0.01, eps=1e-4)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(each, 1) for each in optimizers]

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, 2))


@in_ranks(2)
def test_loaders_keep_their_order_and_gradient_norms_are_whole():
    (batch,) = make_batches(1)
    rows, results = [{key: value[row] for key, value in batch.items()} for row in range(7)], []
    for name in ("single_device", *NAMES):
        trainer = trainer_for(name, 1 if name == "single_device" else 2, num_sanity_val_steps=1)
        trainer.fit(model := WithTwoOptimizers(), DataLoader(rows, 4), DataLoader(rows[:3], 2))
        results.append((model.state_dict(), dict(trainer.callback_metrics)))
        torch.testing.assert_close({name: results[-1]}, {name: results[0]}, rtol=1e-5, atol=1e-5)


class Preempting(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 2 and trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def _scrambled(layer):
    for parameter in layer.parameters(recurse=False):
        torch.nn.init.normal_(parameter)


@in_ranks(2)
def test_a_signal_to_one_rank_saves_the_run():
    flags = {"batches": make_batches(9), "accumulate_grad_batches": 3}
    for name in breadth(NAMES[1:2], NAMES):
        fit(unbroken := Tuned("gpt", adam=True), name, **flags)
        saving = {"default_root_dir": name, "enable_checkpointing": True, **flags}
        with pytest.raises(SystemExit):
            fit(Tuned("gpt", adam=True), name, callbacks=[Preempting()], **saving)
        trainer = fit(resumed := Tuned("gpt", adam=True).apply(_scrambled), name, ckpt_path="last", **saving)
        assert trainer.ckpt_path
        assert_same_weights(resumed, unbroken.state_dict(), 0, name)


@on(2, long="cuda")
@in_ranks(2)
def test_a_checkpoint_opens_plainly_and_resumes_under_another_strategy(accelerator):
    batches = make_batches(1)
    halfway = plain_loop(Tuned("qwen3", adam=True), batches)[0].state_dict()
    expected = plain_loop(Tuned("qwen3", adam=True), batches * 2)[0].state_dict()
    names = ("t", "p", "c", "fsdp", "p", "t", "ddp", "p")[: breadth(5 if accelerator == "cpu" else 3, None)]
    for turn, (first, second) in enumerate(itertools.pairwise(names)):
        strategy = strategy_for(first, save_distributed_checkpoint=turn in (1, 2, 5))
        plugins = [AsyncCheckpointIO()] if turn % 3 == 1 else None
        saving = ModelCheckpoint(f"{turn}", "saved")
        flags = {"plugins": plugins, "callbacks": [saving], "enable_checkpointing": True}
        fit(Tuned("qwen3", adam=True), strategy, 2, accelerator, batches, **flags)
        assert_same_weights(Tuned.load_from_checkpoint(f"{turn}/saved.ckpt", "cpu"), halfway, label=first)
        fit(
            model := Tuned("qwen3", adam=True, seed=1),
            second,
            2,
            accelerator,
            batches,
            f"{turn}/saved.ckpt",
            max_epochs=2,
        )
        assert_same_weights(model, expected, label=f"{first} to {second}")


@in_ranks(2)
def test_weights_go_in_and_come_out():
    from transformers import AutoModelForCausalLM

    source = Tuned("qwen3", seed=3)
    expected = plain_loop(source)[0].lm.state_dict()
    for name in NAMES:
        trainer = trainer_for(name)
        source.lm.save_pretrained(folder := f"in-{trainer.global_rank}")
        with trainer.init_module(empty_init=True):
            model = Tuned("qwen3")
        L.load_weights(model.lm, folder)
        trainer.fit(model, share(trainer.strategy, make_batches()))
        assert sum(getattr(each, "_local_tensor", each).numel() for each in model.parameters()) < 0.7 * sum(
            each.numel() for each in source.parameters()
        )
        L.save_weights(model.lm, name)
        assert_same_weights(AutoModelForCausalLM.from_pretrained(name), expected, label=name)


@pytest.mark.long
@in_ranks(2)
def test_a_checkpoint_of_adapters_alone_resumes_under_the_next_name():
    def build():
        model = Tuned(lora=True, adam=True)
        model.save_trained_only = True
        return model

    batches = make_batches(1)
    expected = plain_loop(build(), batches * 4)[0].state_dict()
    for epochs, name in enumerate((*NAMES, "fsdp"), start=1):
        trainer = fit(
            model := build(),
            name,
            2,
            "cpu",
            batches,
            f"{epochs}.ckpt" if epochs > 1 else None,
            max_epochs=epochs,
            callbacks=[ModelCheckpoint(".", f"{epochs + 1}")],
            enable_checkpointing=True,
        )
        assert all("lora" in key for key in trainer.strategy.load_checkpoint(f"{epochs + 1}.ckpt")["state_dict"])
    assert_same_weights(model, expected)


@in_ranks(2)
def test_weight_averaging():
    fit(expected := Tuned("gpt"), "single_device", 1, callbacks=[EMAWeightAveraging(decay=0.5)])
    for name in NAMES:
        fit(model := Tuned("gpt"), name, callbacks=[EMAWeightAveraging(decay=0.5)])
        assert_same_weights(model, expected.state_dict(), label=name)


@pytest.mark.long
@in_ranks(2)
def test_compiling():
    for name in NAMES:
        check_equal(Tuned("gpt"), name, batches=make_batches(2, (8,)), compile={"backend": "aot_eager"})


@pytest.mark.parametrize("name", breadth(NAMES[1:2], NAMES))
def test_spawned_ranks_give_the_weights_back(name, monkeypatch):
    model = Tuned("gpt")
    expected = plain_loop(model)[0]
    monkeypatch.setitem(StrategyRegistry[f"{name}_spawn"]["init_params"], "start_method", "forkserver")
    fit(model, f"{name}_spawn")
    assert_same_weights(model, expected.state_dict())
