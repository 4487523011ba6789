"""Four models, from one that waits for Python to one that keeps an H100 busy, and their batches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(*normed(inputs, outputs, 3, stride), nn.ReLU(True), *normed(outputs, outputs, 3, 1))
        self.shortcut = nn.Sequential(*normed(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, images):
        return self.main(images).add_(self.shortcut(images)).relu_()


def normed(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet18():
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = (*normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.attention_in(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.attention_out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, vocabulary, width, layers, context):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Parameter(torch.zeros(context, width))
        self.layers = nn.Sequential(
            *(Layer(width) for _ in range(layers)), nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        )

    def forward(self, text):
        return self.layers(self.tokens(text) + self.positions)


class WithLoss(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, inputs, labels):
        return F.cross_entropy(self.body(inputs).flatten(0, -2), labels.flatten())


class WithOwnLoss(WithLoss):
    def forward(self, tokens, mask, labels):
        return self.body(tokens, attention_mask=mask, labels=labels, use_cache=False).loss


@dataclass
class Workload:
    body: Callable[[], nn.Module]
    batch: Callable[[], tuple[torch.Tensor, torch.Tensor]]
    steps: int
    is_bf16: bool = True
    rounds: int = 3
    with_loss: Callable[[nn.Module], nn.Module] = WithLoss


def language(vocabulary, width, layers, context, steps, rounds=3):
    return Workload(
        lambda: Transformer(vocabulary, width, layers, context),
        lambda: (torch.randint(vocabulary, (16, context)), torch.randint(vocabulary, (16, context))),
        steps,
        rounds=rounds,
    )


WORKLOADS = {
    "mlp": Workload(
        lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
        lambda: (torch.randn(32, 64), torch.randint(10, (32,))),
        steps=2000,
        is_bf16=False,
    ),
    "resnet18": Workload(resnet18, lambda: (torch.randn(256, 3, 32, 32), torch.randint(10, (256,))), steps=300),
    "gpt_small": language(8192, 384, 6, 256, steps=300),
    "gpt2": language(50304, 768, 12, 1024, steps=50, rounds=1),
}


def llama():
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16, "num_attention_heads": 16}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128256, num_key_value_heads=4, **sizes))


def padded_text(rows=8, length=2048):
    """Half of it is padding, and the first third of each text is a prompt without labels."""
    tokens = torch.randint(1, 128256, (rows, length))
    lengths = torch.linspace(length // 32, length, rows)[:, None]
    places = torch.arange(length)
    mask = places < lengths
    return tokens * mask, mask.long(), tokens.masked_fill(~mask | (places < lengths / 3), -100)


ON_GPUS = {"llama": Workload(llama, padded_text, steps=30, rounds=1, with_loss=WithOwnLoss)}
