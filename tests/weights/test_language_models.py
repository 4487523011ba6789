"""Hugging Face models go in, train and come out as in a plain loop."""

import itertools
import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file
from strategy_kit import make_trainer, on_forked_ranks, whole
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification
from weights_kit import FAMILIES, TOKENS, Tuned, assert_same, empty, own_batches, pretrained, read, sgd, trained_plainly

import fulmen as L
from fulmen.commands.main import main
from fulmen.errors import CheckpointError, MisconfigurationException
from fulmen.strategies import FSDPStrategy, build_strategy


def tune(source, strategy, out, devices=2, **flags):
    trainer, module = empty(strategy, devices, source, **flags)
    trainer.fit(module, own_batches(trainer.strategy))
    L.save_weights(module.lm, out, max_file_size=6000)
    return module


def test_three_families_tied_and_not_come_out_as_from_a_plain_loop():
    cases = [
        (pretrained(f"{name}-{tied}", name, tied), tied) for name, tied in itertools.product(FAMILIES, (True, False))
    ]

    def in_rank():
        for source, tied in cases:
            lm = tune(source, "fsdp", f"{source}-out").lm
            assert (lm.lm_head.weight is lm.model.embed_tokens.weight) == tied
            assert lm.lm_head.weight.to_local().shape[0] < 37

    on_forked_ranks(2, in_rank)
    for source, tied in cases:
        assert_same(model := read(f"{source}-out"), trained_plainly(read(source)))
        listed = json.loads(Path(f"{source}-out/model.safetensors.index.json").read_text())["weight_map"]
        assert ("lm_head.weight" in listed) != tied and model.config.architectures == [type(model).__name__]


class Split(Tuned):
    def configure_model(self):
        for block in self.lm.model.layers:
            plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
            parallelize_module(block.mlp, self.device_mesh["tensor_parallel"], plan)
            fully_shard(block, mesh=self.device_mesh["data_parallel"])


@pytest.mark.long
def test_every_strategy_gives_the_same_folder():
    source = pretrained("source", dtype=torch.bfloat16)
    names = ["ddp", "ddp_sharded", "fsdp_hybrid", "fsdp_cpu_offload"]

    def in_rank():
        for name in names:
            tune(source, name, name, 4)
        trainer, module = empty("model_parallel", 4, source, kind=Split)
        trainer.fit(module, own_batches(trainer.strategy))
        L.save_weights(module.lm, "model_parallel")

    on_forked_ranks(4, in_rank)
    for name, devices in (("single_device", 1), ("dp", 2)):
        tune(source, name, name, devices)
    spawned = tune(source, FSDPStrategy(start_method="fork"), "unused", limit_train_batches=0)
    expected = read(source, dtype=torch.float32)
    torch.testing.assert_close(spawned.lm.eval()(TOKENS[0]).logits, expected(TOKENS[0]).logits)
    trained_plainly(expected)
    for name in (*names, "model_parallel", "single_device", "dp"):
        assert_same(read(name), expected)


def test_a_plain_loop_on_a_strategy_with_a_model_built_on_the_meta_device_by_hand():
    source = pretrained("source", "gemma2")

    def in_rank():
        for name in ("fsdp", "ddp"):
            (strategy := build_strategy("cpu", name, 2)).setup_environment()
            with torch.device("meta"):
                lm = Tuned(source).lm
            strategy.setup_optimizer(optimizer := sgd(lm)) if name == "ddp" else None  # before its weights exist
            model = strategy.place(lm)
            strategy.setup_optimizer(optimizer := sgd(lm)) if name == "fsdp" else None
            for tokens in own_batches(strategy):
                optimizer.zero_grad()
                logits = model(tokens).logits[:, :-1]
                strategy.run_backward(torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()))
                optimizer.step()
            L.save_weights(model, name)
            strategy.teardown()

    on_forked_ranks(2, in_rank)
    for name in ("fsdp", "ddp"):
        assert_same(read(name), trained_plainly(read(source)))


class Classifier(L.LightningModule):
    def __init__(self, source):
        super().__init__()
        self.lm = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(source, num_labels=200))
        L.load_weights(self.lm, source, new="score", unused="lm_head")
        self.own = torch.nn.Linear(100, 30)

    def validation_step(self, batch, batch_idx):
        self.seen = whole(self.state_dict())


def test_new_layers_get_their_own_initialisation_under_any_strategy():
    source = pretrained("source", tied=False)

    def in_rank():
        for name in ("fsdp", "ddp"):
            trainer, module = empty(name, 2, source, kind=Classifier)
            trainer.validate(module, [0], verbose=False)
            assert module.seen["lm.score.weight"].std().item() == pytest.approx(0.02, rel=0.1)
            assert module.seen["own.weight"].abs().max().item() == pytest.approx(0.1, rel=0.02)
            assert torch.equal(module.seen["lm.model.norm.weight"], read(source).model.norm.weight)

    on_forked_ranks(2, in_rank)


def test_empty_init_on_one_device_draws_nothing_for_weights_that_are_loaded():
    config = AutoConfig.from_pretrained(pretrained("source"))
    before = torch.get_rng_state()
    with make_trainer("auto", 1).init_module(empty_init=True):
        L.load_weights(lm := AutoModelForCausalLM.from_config(config), "source")
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(lm, read("source"), 0)


class WithoutNorm(Tuned):
    strict_loading = False

    def on_load_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["lm.model.norm.weight"]


def test_a_resume_does_not_read_the_source():
    source = pretrained("source")

    def in_rank():
        trainer, module = empty("fsdp_shards", 2, source, max_steps=2)
        trainer.fit(module, own_batches(trainer.strategy))
        trainer.save_checkpoint("half.ckpt")
        trainer, module = empty("fsdp", 2, source, kind=WithoutNorm, max_steps=2)
        trainer.fit(module, own_batches(trainer.strategy), ckpt_path="half.ckpt")
        assert torch.equal(module.lm.model.norm.weight.full_tensor(), read(source).model.norm.weight)
        runs = {name: empty(name, 2, source) for name in ("fsdp", "ddp")}
        with torch.device("meta"):
            runs["ddp on meta"] = make_trainer("ddp", 2), Tuned(source)
        trainer.strategy.barrier()
        trainer.strategy.ranks.on_rank_zero(lambda: shutil.move(source, "gone"))
        for name, (trainer, module) in runs.items():
            trainer.fit(module, own_batches(trainer.strategy), ckpt_path="half.ckpt")
            L.save_weights(module.lm, name)

    on_forked_ranks(2, in_rank)
    for name in ("fsdp", "ddp", "ddp on meta"):
        assert_same(read(name), trained_plainly(read("gone")))


def test_a_fault_on_one_rank_is_raised_on_all():
    sources = [pretrained(f"node{rank}") for rank in range(2)]

    def in_rank():
        rank = make_trainer("fsdp", 2).global_rank
        trainer, module = empty("fsdp", 2, sources[rank])
        if rank:
            os.truncate(max(Path(sources[1]).glob("*.safetensors")), 500)
        with pytest.raises(CheckpointError, match=r"node1/model-.* is cut short"):
            trainer.fit(module, own_batches(trainer.strategy))

        trainer, module = empty("fsdp", 2, sources[0])
        with torch.device("meta"):
            module.lm = AutoModelForCausalLM.from_config(module.lm.config) if rank else module.lm
        with pytest.raises(MisconfigurationException, match="call load_weights on each"):
            trainer.fit(module, own_batches(trainer.strategy))

    on_forked_ranks(2, in_rank)


def test_dtypes_are_converted_both_ways():
    source = pretrained("source")
    lm = tune(source, "single_device", "half", 1, precision="bf16-true", limit_train_batches=0).lm
    assert_same(read("half"), read(source, dtype=torch.bfloat16), 0)
    L.save_weights(lm, "full", dtype=torch.float32)
    assert_same(read("full"), read(source, dtype=torch.bfloat16).float(), 0)


@pytest.mark.long
def test_under_fabric_in_full_and_with_lora():
    source = pretrained("source", "qwen3")
    cases = list(itertools.product(("fsdp", "ddp"), (False, True)))

    def in_rank():
        for name, has_lora in cases:
            (fabric := L.Fabric(accelerator="cpu", strategy=name, devices=2)).launch()
            with fabric.init_module(empty_init=True):
                lm = Tuned(source, {} if has_lora else None).lm
            assert next(lm.parameters()).is_meta == (name == "fsdp")
            model, optimizer = fabric.setup(lm, sgd(lm))
            L.save_weights(model, f"{name}-{has_lora}-start")
            for tokens in own_batches(fabric.strategy):
                optimizer.zero_grad()
                fabric.backward(model(tokens, labels=tokens, use_cache=False).loss)
                optimizer.step()
            L.save_weights(model, f"{name}-{has_lora}", merge=has_lora)
            if not has_lora:
                fabric.save(f"{name}.ckpt", {"model": model, "optimizer": optimizer, "step": 3})
                L.load_weights(model, source)  # into the shards, at once
                L.save_weights(model, f"{name}-reloaded")

    on_forked_ranks(2, in_rank)
    expected = trained_plainly(read(source))
    for name in ("fsdp", "ddp"):
        assert_same(read(f"{name}-False"), expected)
        assert_same(read(f"{name}-reloaded"), read(source), 0)
        adapted = peft.PeftModel.from_pretrained(read(source), f"{name}-True-start", is_trainable=True)
        assert_same(read(f"{name}-True"), trained_plainly(adapted).merge_and_unload())
        assert main(["export", f"{name}.ckpt", name, "--module=model", f"--config={source}/config.json"]) == 0
        assert_same(read(name), expected)
    assert main(["export", "ddp.ckpt", "out", "--module=model", "--config=ddp.ckpt"]) == 2


def test_a_base_fits_a_model_with_a_head_and_the_other_way_round():
    (model := read(source := pretrained("source"))).model.save_pretrained("base")
    L.load_weights(with_head := read(other := pretrained("other", seed=1)), "base")
    assert_same(with_head, model, 0)
    L.load_weights(base := read(other).model, source)
    assert_same(base, model.model, 0)

    save_file({**model.model.state_dict(), "layers.0.mask": torch.ones(1)}, "old.safetensors")
    with pytest.raises(CheckpointError, match=r"Not in the module: layers.0.mask"):
        L.load_weights(base, "old.safetensors")
    base._keys_to_ignore_on_load_unexpected = [r"\d\.mask", "norm"]
    base.norm.weight.data.zero_()
    L.load_weights(base, "old.safetensors")
    assert_same(base, model.model, 0)
