"""A mixture of experts is estimated with its tokens spread evenly."""

import of_torch
import pytest
import torch
import transformers

import fulmen as L

TOKENS = [torch.randint(37, (4, 256), generator=torch.Generator().manual_seed(0))] * 2
WIDTH, EXPERTS, BLOCKS = 256, 8, 2


class Packed(L.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": WIDTH, "intermediate_size": 1024, "num_hidden_layers": BLOCKS, "vocab_size": 64}
        config = transformers.MixtralConfig(**sizes, num_attention_heads=8, output_router_logits=True)
        self.lm = transformers.AutoModelForCausalLM.from_config(config)

    def training_step(self, tokens, batch_idx):
        return self.lm(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Listed(Packed):
    def __init__(self):
        L.LightningModule.__init__(self)
        self.lm = of_torch.LanguageModel(of_torch.Attention, of_torch.Mixture)

    def training_step(self, tokens, batch_idx):
        return self.lm({"input_ids": tokens, "labels": tokens})


def test_packed_experts():
    (alone,) = L.estimate(Packed, TOKENS)
    (split,) = L.estimate(Packed, TOKENS, strategy="expert_parallel", devices=4)
    assert not alone.warnings and not split.warnings
    assert split.weights == pytest.approx(alone.weights / 4, rel=0.01)
    assert split.activations == pytest.approx(alone.activations, rel=0.35)

    # Three quarters of each token's two copies leave the rank, there and back, forward and backward.
    tokens = 4 * BLOCKS * 0.75 * 2 * TOKENS[0].numel() * WIDTH * 4
    others = alone.weights - BLOCKS * EXPERTS * 3 * WIDTH * 1024 * 4
    assert sum(each.sent for each in split.traffic) == pytest.approx(tokens + 3 * 0.75 * others, rel=0.05)


def test_a_list_of_experts():
    (alone,) = L.estimate(Listed, TOKENS)
    (split,) = L.estimate(Listed, TOKENS, strategy="expert_parallel", devices=2)
    assert 0.5 < split.weights / alone.weights < 0.7
