"""The small language model and the data with which `fulmen doctor --strategies` tries a strategy."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..trainer.module import LightningModule

STEPS = 6
CLIP = 1.0
MOST_RANKS = 8
"""The blocks, the heads and the rows of a batch divide between any power of two up to this."""

_WORDS = 50
_WIDTH = 32
_HEAD_WIDTH = 4
_ROWS = 16
_LENGTH = 16


class Block(nn.Module):
    """Causal attention and a feed-forward layer."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(_WIDTH, _WIDTH) for _ in range(4))
        self.up = nn.Linear(_WIDTH, 2 * _WIDTH)
        self.down = nn.Linear(2 * _WIDTH, _WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.norm(hidden)
        layers = (self.query, self.key, self.value)
        query, key, value = (layer(normed).unflatten(2, (-1, _HEAD_WIDTH)).transpose(1, 2) for layer in layers)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        result: Tensor = hidden + self.down(F.gelu(self.up(hidden)))
        return result


class Experts(nn.Module):
    """Stacked, as those of transformers are. It computes all of them, so that a CUDA graph can capture it."""

    def __init__(self) -> None:
        super().__init__()
        self.num_experts = MOST_RANKS
        self.weight = nn.Parameter(torch.randn(MOST_RANKS, _WIDTH, _WIDTH) / _WIDTH)

    def forward(self, tokens: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        of_all = torch.einsum("ti,eio->teo", tokens, self.weight)
        is_chosen = indices == torch.arange(self.num_experts, device=indices.device)
        return (of_all * (is_chosen * weights)[..., None]).sum(1)


class Model(LightningModule):
    """It starts with the same weights in every process. Its recurrent layer is there to try cuDNN."""

    tensor_parallel_plan: ClassVar[dict[str, str]] = {
        **{f"blocks.*.{name}": "colwise" for name in ("query", "key", "value", "up")},
        **{f"blocks.*.{name}": "rowwise" for name in ("out", "down")},
    }

    def __init__(self, blocks: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(_WORDS, _WIDTH)
        self.recurrent = nn.LSTM(_WIDTH, _WIDTH, batch_first=True)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.experts = Experts()
        self.head = nn.Linear(_WIDTH, _WORDS)

    def training_step(self, tokens: Tensor, batch_idx: int = 0) -> Tensor:
        hidden = self.embedding(tokens[:, :-1])
        hidden = hidden + self.recurrent(hidden)[0]
        for block in self.blocks:
            hidden = block(hidden)
        hidden = hidden.flatten(0, 1)
        chosen = tokens[:, :-1].reshape(-1, 1) % MOST_RANKS  # a router's choice could turn on rounding
        hidden = hidden + self.experts(hidden, chosen, torch.ones_like(hidden[:, :1]))
        return F.cross_entropy(self.head(hidden), tokens[:, 1:].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # With a small eps, Adam would blow up the rounding errors of gradients that are nearly zero.
        return torch.optim.AdamW(self.parameters(), lr=0.02, eps=1e-2)


def batches() -> list[Tensor]:
    """The global batch of each step."""
    generator = torch.Generator().manual_seed(0)
    return list(torch.randint(_WORDS, (STEPS, _ROWS, _LENGTH + 1), generator=generator))


def trained_by_torch_alone(blocks: int) -> dict[str, Tensor]:
    """The weights that a plain loop gives on the CPU."""
    model = Model(blocks)
    optimizer = model.configure_optimizers()
    for batch in batches():
        optimizer.zero_grad()
        model.training_step(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
    return model.state_dict()
