"""Hugging Face causal models on padded batches."""

import re

import kit
import pytest
import torch
from graph_kit import Net, assert_same, fit, replayed_like_eager
from strategy_kit import ranks

from fulmen.callbacks import LambdaCallback
from fulmen.strategies import DDPStrategy

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.gpu

TOKENS = {"vocab_size": 32, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
CONFIGS = {
    "gpt2": {"n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2},
    "llama": {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "attention_dropout": 0.1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    },
}


def padded(lengths, width, seed):
    """What a tokenizer's collator gives. Every other batch is padded on the left."""
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if seed % 2 else mask
    tokens = torch.randint(2, 32, mask.shape, generator=torch.Generator().manual_seed(seed)) * mask
    labels = tokens.masked_fill(mask == 0, -100)
    return transformers.BatchEncoding({"input_ids": tokens, "attention_mask": mask, "labels": labels})


class Language(Net):
    family, attention, has_lora, has_padding, widths = "llama", "sdpa", False, True, (8,) * 10

    def __init__(self):
        super().__init__()
        config = transformers.AutoConfig.for_model(self.family, **TOKENS, **CONFIGS[self.family])
        self.net = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=self.attention)
        if self.has_lora:
            peft = pytest.importorskip("peft")
            options = {"r": 2, "lora_dropout": 0.1, "fan_in_fan_out": self.family == "gpt2"}
            self.net = peft.get_peft_model(self.net, peft.LoraConfig(task_type="CAUSAL_LM", **options))

    def train_dataloader(self):
        for_width = lambda width, index: [width, 2 + index % (width - 2) if self.has_padding else width]  # noqa: E731
        return [padded(for_width(width, index), width, index) for index, width in enumerate(self.widths)]

    def loss(self, batch):
        return self.net(**batch).loss

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss


def language(**settings):
    return type("Module", (Language,), settings)


ONE_EPOCH = {"max_epochs": 1, "limit_val_batches": 0}


@pytest.mark.parametrize("has_lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", CONFIGS)
def test_padded_batches_are_replayed_like_eager_ones(family, attention, has_lora):
    kind = language(family=family, attention=attention, has_lora=has_lora)
    graphed, _ = replayed_like_eager(kind, least=6, precision="bf16-mixed" if has_lora else "32-true", **ONE_EPOCH)
    assert graphed.counts["captures"] == 1 and not graphed.warnings
    assert any(each is not None and each.any() for each in graphed.results["gradients"][-1])


def test_a_graph_that_was_captured_without_padding_heeds_it_later():
    class Later(Language):
        def train_dataloader(self):
            return [padded([8, 8 if index < 6 else 3], 8, index) for index in range(10)]

    graphed, eager = fit(Later, cuda_graph=True, **ONE_EPOCH), fit(Later, **ONE_EPOCH)
    assert graphed.counts == {"captures": 1, "replays": 6}
    # Without padding, eager transformers drops the mask, and so may take another kernel.
    torch.testing.assert_close(graphed.results["outputs"], eager.results["outputs"], rtol=1e-4, atol=0)


def test_real_steps_take_the_path_of_the_graph_and_all_else_its_own():
    masks = set()

    def watch(trainer, module):
        def note(layer, args, kwargs):
            masks.add((layer.training, kwargs["attention_mask"] is not None, torch.cuda.is_current_stream_capturing()))

        module.net.model.layers[0].self_attn.register_forward_pre_hook(note, with_kwargs=True)

    kind = language(has_padding=False, val_dataloader=Language.train_dataloader, validation_step=Language.training_step)
    flags = {"max_steps": 1, "val_check_interval": 1, "limit_val_batches": 1}
    fit(kind, cuda_graph=True, callbacks=lambda: [LambdaCallback(on_train_start=watch)], **flags)
    assert masks == {(True, True, False), (False, False, False)}


def test_each_length_gets_its_graph_and_a_resumed_run_has_the_same_bits():
    def save(trainer, *_):
        if trainer.global_step == 11:
            trainer.save_checkpoint("middle.ckpt")

    kind = language(has_lora=True, has_padding=False, widths=(8, 16) * 11)
    whole = fit(kind, cuda_graph=True, callbacks=lambda: [LambdaCallback(on_train_batch_end=save)], **ONE_EPOCH)
    resumed = fit(kind, cuda_graph=True, ckpt_path="middle.ckpt", **ONE_EPOCH)
    assert whole.counts == {"captures": 2, "replays": 14} and resumed.counts["captures"] == 2
    kit.assert_same_weights(whole.module, resumed.module)


@pytest.mark.long
@pytest.mark.gpu(count=2)
@ranks(2)
def test_lora_under_ddp():
    graphed, _ = replayed_like_eager(
        language(has_lora=True, widths=(8,) * 20), least=4, strategy=DDPStrategy, devices=2, **ONE_EPOCH
    )
    assert graphed.counts["captures"] == 1


def test_lengths_that_never_repeat_are_named_with_the_cure():
    kind = language(family="gpt2", widths=range(4, 40))
    graphed = fit(kind, cuda_graph=True, **ONE_EPOCH)
    (warning,) = graphed.warnings
    assert re.search(r"run eagerly.*33 shapes, such as \[2, 4\], \[2, 5\].*pad_to_multiple_of", warning)
    assert_same(graphed, fit(kind, **ONE_EPOCH))


def test_a_tokenizers_output_reaches_the_device_without_a_wait():
    strategy, batch = kit.trainer(accelerator="cuda", devices=1).strategy, padded([4, 2], 4, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = strategy.batch_to_device(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert moved["attention_mask"].is_cuda and moved["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 0, 0]]
