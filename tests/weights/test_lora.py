"""LoRA through peft on a pretrained base, checkpoints without that base, and `fulmen export`."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from strategy_kit import make_trainer, on_forked_ranks, whole
from weights_kit import TOKENS, Tuned, assert_same, empty, own_batches, pretrained, read, trained_plainly, with_lora

import fulmen as L
from fulmen.commands.main import main
from fulmen.errors import CheckpointError, MisconfigurationException


class Adapted(Tuned):
    save_trained_only = True

    def on_train_start(self):
        if not self.global_step:
            L.save_weights(self.lm, f"start-{type(self.trainer.strategy).__name__}")


def with_adapter(source, adapter):
    return peft.PeftModel.from_pretrained(read(source), adapter, is_trainable=True)


def test_lora_trains_resumes_and_exports_as_with_peft_alone(capsys):
    source, other = pretrained("source"), pretrained("other", seed=1)
    lora = {"modules_to_save": ["norm"], "lora_alpha": 5}

    def in_rank():
        for name in ("fsdp_shards", "ddp"):
            for steps, resumed in ((3, None), (1, None), (3, f"{name}-1.ckpt")):
                L.seed_everything(0)
                trainer, module = empty(name, 2, source, lora, kind=Adapted, max_steps=steps)
                trainer.fit(module, own_batches(trainer.strategy), ckpt_path=resumed)
                trainer.save_checkpoint(f"{name}-{steps}.ckpt")
                L.save_weights(module.lm, f"{name}-{steps}{'-resumed' if resumed else ''}")
            L.save_weights(module.lm, f"{name}-merged", merge=True)
        for name, saved in (("fsdp", "ddp-1.ckpt"), ("ddp", "fsdp_shards-1.ckpt")):
            trainer, module = empty(name, 2, other, lora, kind=Adapted)
            with pytest.raises(CheckpointError, match=r"another base: lm\..*embed_tokens.weight and \d+ more"):
                trainer.fit(module, own_batches(trainer.strategy), ckpt_path=saved)
            trainer, module = empty(name, 2, source, lora, kind=Adapted)
            trainer.fit(module, own_batches(trainer.strategy), ckpt_path=saved)
            assert trainer.global_step == 3

    on_forked_ranks(2, in_rank)
    for name, start in (("fsdp_shards", "start-FSDPStrategy"), ("ddp", "start-DDPStrategy")):
        first = load_file(f"{start}/adapter_model.safetensors")
        assert all(value.any() == ("lora_B" not in key) and value.isfinite().all() for key, value in first.items())
        expected = trained_plainly(with_adapter(source, start))
        assert_same(unbroken := with_adapter(source, f"{name}-3"), expected)
        assert_same(with_adapter(source, f"{name}-3-resumed"), unbroken, 0)
        assert_same(Adapted.load_from_checkpoint(f"{name}-3.ckpt").lm, unbroken, 0)
        assert main(["export", f"{name}-3.ckpt", "adapter"]) == 0
        assert_same(with_adapter(source, "adapter"), unbroken, 0)

        assert_same(read(f"{name}-merged"), expected.merge_and_unload())
        assert main(["export", f"{name}-3.ckpt", "merged", "--merge", "--base", source]) == 0
        assert_same(read("merged"), read(f"{name}-merged"), 0)
    for arguments, message in ((["--base", other], "another base"), ([], "--base")):
        assert main(["export", "ddp-3.ckpt", "wrong", "--merge", *arguments]) == 2
        assert message in capsys.readouterr().err and not Path("wrong").exists()
    assert all("lora_" in key or "modules_to_save" in key for key in torch.load("ddp-3.ckpt")["state_dict"])
    with pytest.raises(CheckpointError, match="another base"):
        Adapted.load_from_checkpoint("ddp-3.ckpt", source=other)


def test_an_adapter_is_added_outside_init_module_or_loaded_onto_a_base_in_bfloat16():
    source = pretrained("source", dtype=torch.bfloat16)
    (trained := with_lora(read(source), init_lora_weights=False)).save_pretrained("adapter")

    def in_rank():
        for adapter in (None, "adapter"):
            trainer, module = empty("fsdp", 2, source, precision="bf16-true", limit_train_batches=0)
            module.lm = with_lora(module.lm)
            if adapter:
                L.load_weights(module.lm, adapter)
            trainer.fit(module, own_batches(trainer.strategy))
            expected = (trained if adapter else read(source)).bfloat16()
            assert torch.equal(module.lm(TOKENS[0]).logits, expected(TOKENS[0]).logits)
        trainer, module = empty("fsdp", 2, source, {"use_dora": True})
        with pytest.raises(MisconfigurationException, match="only plain LoRA"):
            trainer.fit(module, own_batches(trainer.strategy))

    on_forked_ranks(2, in_rank)


class Thawing(Tuned):
    """Its last norm is frozen but for the second step."""

    save_trained_only = True

    def setup(self, stage):
        self.lm.model.requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.lm.model.norm.requires_grad_(batch_idx == 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_frozen_weight_that_has_changed_is_saved(precision):
    source = pretrained("source", tied=False)
    (trainer := make_trainer("auto", 1, precision=precision)).fit(module := Thawing(source), list(TOKENS))
    trainer.save_checkpoint("a.ckpt")
    make_trainer("auto", 1, precision=precision).fit(resumed := Thawing(source), list(TOKENS), ckpt_path="a.ckpt")
    resumed.trainer.save_checkpoint("b.ckpt")
    assert_same(resumed, module, 0)
    for path in ("a.ckpt", "b.ckpt"):
        assert set(torch.load(path)["state_dict"]) == {"lm.lm_head.weight", "lm.model.norm.weight"}
    assert main(["export", "b.ckpt", "out", "--base", source]) == 0
    assert_same(read("out"), module.lm, 0)


def test_what_cannot_be_exported_is_said():
    source = pretrained("source")
    with pytest.raises(MisconfigurationException, match="no plain LoRA"):
        L.save_weights(with_lora(read(source), use_dora=True), "out", merge=True)
    with pytest.raises(MisconfigurationException, match="merge=True is for"):
        L.save_weights(read(source), "out", merge=True)
    with pytest.raises(MisconfigurationException, match="could not tell a model from an adapter"):
        L.save_weights(with_lora(read(source)), pretrained("other"))


def test_a_merged_embedding_is_as_pefts():
    config = peft.LoraConfig(target_modules=["embed_tokens", "v_proj"], init_lora_weights=False, use_rslora=True)
    L.save_weights(model := peft.get_peft_model(read(pretrained("source", tied=False)), config), "out", merge=True)
    assert_same(read("out"), model.merge_and_unload())


def test_the_command_exports_files_and_shards_without_the_modules_code(capsys):
    source = pretrained("source", "qwen3")

    def in_rank():
        for name in ("fsdp", "fsdp_shards"):
            trainer, module = empty(name, 2, source)
            trainer.fit(module, own_batches(trainer.strategy))
            trainer.save_checkpoint(f"{name}.ckpt")
        return whole(module.lm.state_dict())

    trained = on_forked_ranks(2, in_rank)
    shutil.rmtree(source)
    for name in ("fsdp", "fsdp_shards"):
        assert main(["export", f"{name}.ckpt", name, "--max-file-size=5KB"]) == 0
        torch.testing.assert_close(read(name).state_dict(), trained, rtol=0, atol=0)
        assert main(["export", f"{name}.ckpt", "all", "--module=", "--dtype=bfloat16"]) == 0
        stored = load_file("all/model.safetensors")
        assert len(stored) == len(trained) - 1  # one is tied
        assert torch.equal(stored["lm.model.norm.weight"], trained["model.norm.weight"].bfloat16())
    for arguments, message in (("--module=lm.modle", "Did you mean 'lm.model'"), ("--merge", "is for a peft model")):
        assert main(["export", "fsdp.ckpt", "out", arguments]) == 2 and message in capsys.readouterr().err

    shard = max(Path("fsdp_shards.ckpt").glob("*.distcp"))
    shard.write_bytes(bytes(shard.stat().st_size))
    assert main(["export", "fsdp_shards.ckpt", "out"]) == 2 and "damaged" in capsys.readouterr().err
    assert not list(Path().glob("*out*"))

    torch.save({"model": trained, "step": 3}, "own.pt")
    assert main(["export", "own.pt", "out"]) == 2 and "--module" in capsys.readouterr().err
    assert main(["export", "own.pt", "out", "--module=model"]) == 0
    torch.testing.assert_close(load_file("out/model.safetensors"), trained, rtol=0, atol=0)
