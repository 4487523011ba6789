"""Architectures written in plain torch, with no thought of being split."""

import torch
import torch.nn.functional as F
from architecture import ROWS, VOCABULARY, Architecture, classes, text
from torch import nn

WIDTH = 32


class Attention(nn.Module):
    """With fused queries, keys and values, and a stored number of heads."""

    def __init__(self):
        super().__init__()
        self.heads = 4
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        rows, length, _ = x.shape
        query, key, value = self.qkv(x).view(rows, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))


class Mixture(nn.Module):
    """It skips the experts that get no token, and keeps its router's balance loss in an attribute."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 5, bias=False)
        self.experts = nn.ModuleList(mlp() for _ in range(5))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        probabilities = self.router(tokens).softmax(-1)
        weights, chosen = probabilities.topk(2)
        self.balance_loss = probabilities.mean(0).square().sum()
        output = torch.zeros_like(tokens)
        for index in chosen.unique().tolist():
            rows, slots = torch.where(chosen == index)
            output.index_add_(0, rows, self.experts[index](tokens[rows]) * weights[rows, slots, None])
        return output.view_as(x)


class Block(nn.Module):
    def __init__(self, mixer, feed_forward):
        super().__init__()
        self.first_norm = nn.LayerNorm(WIDTH)
        self.mixer = mixer
        self.second_norm = nn.LayerNorm(WIDTH)
        self.feed_forward = feed_forward

    def forward(self, x):
        x = x + self.mixer(self.first_norm(x))
        return x + self.feed_forward(self.second_norm(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class LanguageModel(nn.Module):
    def __init__(self, mixer, feed_forward):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(mixer(), feed_forward()) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, batch):
        x = self.embedding(batch["input_ids"])
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 48, 0.0, batch_first=True), 2)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, batch):
        x = self.encoder(self.embedding(batch["input_ids"]), src_key_padding_mask=batch["attention_mask"] == 0)
        return F.cross_entropy(self.head(x).flatten(0, 1), batch["labels"].flatten())


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(10, WIDTH), nn.Tanh(), *mlp(), nn.Tanh(), nn.Linear(WIDTH, 2))

    def forward(self, batch):
        return F.cross_entropy(self.layers(batch["features"]), batch["labels"])


def output(model, batch):
    return model(batch)


def with_balance_loss(model, batch):
    return model(batch) + sum(block.feed_forward.balance_loss for block in model.blocks)


def features(step):
    return {"features": torch.randn(ROWS, 10), "labels": classes()}


ARCHITECTURES = [
    Architecture("torch_gpt", "plain torch", lambda: LanguageModel(Attention, mlp), text, output),
    Architecture("torch_moe", "plain torch", lambda: LanguageModel(Attention, Mixture), text, with_balance_loss, True),
    Architecture("torch_lstm", "plain torch", lambda: LanguageModel(Recurrent, mlp), text, output),
    Architecture("torch_encoder", "plain torch", Encoder, text, output),
    Architecture("torch_mlp", "plain torch", Perceptron, features, output),
]
