"""Tiny Hugging Face models, and what transformers and a plain loop make of them."""

import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import peft
import torch
import transformers
from strategy_kit import make_trainer
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM

import fulmen as L

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

FAMILIES = {
    "llama": transformers.LlamaForCausalLM,
    "qwen3": transformers.Qwen3ForCausalLM,
    "gemma2": transformers.Gemma2ForCausalLM,
}
TOKENS = torch.randint(1, 37, (3, 4, 9), generator=torch.Generator().manual_seed(0))


def pretrained(folder, family="llama", tied=True, dtype=torch.float32, seed=0, words=37):
    """Let transformers write a model in several files. No weight is as its initialisation would leave it."""
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 2, "num_key_value_heads": 2}
    kind = FAMILIES[family]
    config = kind.config_class(vocab_size=words, num_hidden_layers=2, head_dim=8, tie_word_embeddings=tied, **sizes)
    torch.manual_seed(seed)
    model = kind(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, max_shard_size="8KB")
    return str(folder)


def pretrained_with_tokenizer(folder):
    """It stands in for a model of the hub. Each byte is a token."""
    (tokenizer := ByteLevelBPETokenizer()).train_from_iterator([""], 257, special_tokens=["<end>"], show_progress=False)
    template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<end>{% endfor %}assistant: "
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    )
    wrapped.save_pretrained(folder)
    return pretrained(folder, words=257)


def read(folder, **options):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], **options))


class Tuned(L.LightningModule):
    def __init__(self, source, lora=None):
        super().__init__()
        self.save_hyperparameters()
        self.lm = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source), dtype=torch.get_default_dtype())
        L.load_weights(self.lm, source)
        if lora is not None:
            self.lm = with_lora(self.lm, **lora)

    def training_step(self, tokens, batch_idx):
        return self.lm(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self):
        return sgd(self)


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1, momentum=0.9)


def empty(strategy, devices, *args, kind=Tuned, **flags):
    trainer = make_trainer(strategy, devices, **flags)
    with trainer.init_module(empty_init=True):
        return trainer, kind(*args)


def own_batches(strategy):
    split = strategy.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
    return [batch[split["rank"] :: split["num_replicas"]] for batch in TOKENS]


def trained_plainly(model):
    optimizer = sgd(model.train())
    for tokens in TOKENS:
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
    return model.eval()


def assert_same(model, expected, tolerance=2e-5):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)
