"""QLoRA through bitsandbytes, and torchao's 8-bit optimizers: they train, resume exactly and export."""

import peft
import pytest
import torch
import transformers
from strategy_kit import make_trainer, on_forked_ranks, whole
from weights_kit import TOKENS, own_batches, read, sgd, trained_plainly

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.commands.main import main
from fulmen.integrations.torchao import dequantized, requantize

pytest.importorskip("bitsandbytes")
AdamW8bit = pytest.importorskip("torchao.optim").AdamW8bit

QUANTIZATIONS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "float storage": {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.float32},
    "int8": {"load_in_8bit": True},
}


def write_source():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=37, initializer_range=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("source")


class Quantized(L.LightningModule):
    def __init__(self, quantization=None, save_trained_only=False):
        super().__init__()
        self.save_trained_only = save_trained_only
        torch.manual_seed(0)
        if quantization is None:
            self.lm = read("source").train()
        else:
            config = transformers.BitsAndBytesConfig(**QUANTIZATIONS[quantization])
            base = read("source", quantization_config=config, dtype=torch.float32)
            self.lm = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"])).train()
        self.is_lora = quantization is not None

    def training_step(self, tokens, batch_idx):
        return self.lm(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self):
        return sgd(self) if self.is_lora else AdamW8bit(self.parameters(), 0.01)


def fit(module, name, ckpt_path=None, max_epochs=2, **flags):
    saving = ModelCheckpoint(name, "{epoch}", save_top_k=-1)
    trainer = make_trainer(name, 2, max_epochs=max_epochs, enable_checkpointing=True, callbacks=[saving], **flags)
    trainer.fit(module, own_batches(trainer.strategy), ckpt_path=ckpt_path)
    return trainer


def trained(module):
    return whole({name: each.detach() for name, each in module.lm.named_parameters() if each.requires_grad})


def logits(model):
    return model.train()(TOKENS[0]).logits.detach()


@pytest.mark.long(but_for=["nf4-fsdp_shards", "int8-fsdp]"])
@pytest.mark.parametrize("name", ["ddp", "fsdp", "fsdp_shards"])
@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_qlora(quantization, name):
    write_source()
    tolerance = 5e-2 if quantization == "int8" else 1e-4  # that quantizes the activations too

    def in_rank():
        for save_trained_only in (False, True):
            fit(unbroken := Quantized(quantization, save_trained_only), name)
            L.save_weights(unbroken.lm, "adapter")
            L.save_weights(unbroken.lm, "merged", merge=True)
            fit(resumed := Quantized(quantization, save_trained_only), name, f"{name}/epoch=0.ckpt")
            torch.testing.assert_close(trained(resumed), trained(unbroken), rtol=0, atol=0)
        fit(module := Quantized(quantization), name, max_epochs=1)
        expected = trained_plainly(Quantized(quantization).lm)
        torch.testing.assert_close(logits(module.lm), logits(expected), rtol=0, atol=tolerance)
        return logits(unbroken.lm)

    expected = on_forked_ranks(2, in_rank)
    base = Quantized(quantization).lm.unload()
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base, "adapter")), expected)
    torch.testing.assert_close(logits(read("merged")), expected, rtol=0, atol=3 * tolerance)
    assert main(["export", f"{name}/epoch=1.ckpt", "exported"]) == 0


@pytest.mark.long
def test_qlora_in_mixed_precision_under_fsdp():
    write_source()

    def in_rank():
        for quantization in QUANTIZATIONS:
            modules = {name: Quantized(quantization) for name in ("ddp", "fsdp")}
            for name, module in modules.items():
                fit(module, name, max_epochs=1, precision="bf16-mixed")
            torch.testing.assert_close(trained(modules["fsdp"]), trained(modules["ddp"]), rtol=0, atol=1e-2)

    on_forked_ranks(2, in_rank)


@pytest.mark.long(but_for=["fsdp_shards"])
@pytest.mark.parametrize("name", ["ddp", "fsdp", "fsdp_shards", "pipeline_parallel"])
def test_an_8_bit_optimizer_resumes_with_the_same_bits(name):
    write_source()

    def in_rank():
        torch.compiler.set_stance("force_eager")  # its step compiles itself, which takes a minute
        fit(unbroken := Quantized(), name)
        trainer = fit(resumed := Quantized(), name, f"{name}/epoch=0.ckpt")
        torch.testing.assert_close(trained(resumed), trained(unbroken), rtol=0, atol=0)
        states = [
            getattr(each["exp_avg"], "_local_tensor", each["exp_avg"]) for each in trainer.optimizers[0].state.values()
        ]
        assert any(type(each).__name__ == "OptimState8bit" for each in states)
        fit(other := Quantized(), "fsdp" if name == "ddp" else "ddp", f"{name}/epoch=0.ckpt")
        torch.testing.assert_close(trained(other), trained(unbroken), rtol=0, atol=2e-2)

    on_forked_ranks(2, in_rank)


def test_8_bit_states_come_back_exactly_from_their_values():
    generator = torch.Generator().manual_seed(0)
    parameter = torch.nn.Parameter(torch.zeros(2048, 256))
    optimizer = AdamW8bit([parameter])
    values = torch.randn(2048, 256, generator=generator) * 10 ** torch.linspace(-16, 4, 2048)[:, None]
    values[0] = 0
    state = {"exp_avg": optimizer._new_buffer(parameter, True), "exp_avg_sq": optimizer._new_buffer(parameter, False)}
    state["exp_avg"].copy_(values)
    state["exp_avg_sq"].copy_(values.square())
    expected = {name: dequantized(each) for name, each in state.items()}
    requantize(optimizer, {parameter: expected})
    found = {name: dequantized(each) for name, each in optimizer.state[parameter].items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
