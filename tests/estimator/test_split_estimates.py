"""Estimates under tensor, pipeline and context parallelism, against real runs and against arithmetic."""

import os
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from gpu_kit import in_new_process
from strategy_kit import make_trainer, on_ranks
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fulmen as L
from fulmen.strategies import ModelParallelStrategy

WORDS, WIDTH, HEAD, DEPTH = 512, 128, 16, 4


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        parts = (each(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for each in (self.query, self.key, self.value))
        return self.mix(F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        up, down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(up, nn.GELU(), down)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Transformer(L.LightningModule):
    tensor_parallel_plan: ClassVar = {
        **{f"blocks.*.{name}": "colwise" for name in ("attention.query", "attention.key", "attention.value", "mlp.0")},
        **{f"blocks.*.{name}": "rowwise" for name in ("attention.mix", "mlp.2")},
    }

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def training_step(self, tokens, batch_idx):
        return F.cross_entropy(self.head(self.blocks(self.embedding(tokens))).flatten(0, 1), tokens.flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Llama(Transformer):
    tensor_parallel_plan = None

    def __init__(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        L.LightningModule.__init__(self)
        sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": DEPTH, "vocab_size": WORDS}
        self.lm = LlamaForCausalLM(LlamaConfig(num_attention_heads=8, num_key_value_heads=4, **sizes))

    def training_step(self, tokens, batch_idx):
        return self.lm(tokens, labels=tokens, use_cache=False).loss


def tokens(rows, length=64):
    return [torch.zeros(rows, length, dtype=torch.long)]


def sized(data=1, tensor=1, pipeline=1, context=1, **options):
    sizes = {"pipeline_parallel_size": pipeline, "context_parallel_size": context}
    return ModelParallelStrategy(data, tensor, **sizes, **options)


class Peaks(L.Callback):
    def on_train_start(self, trainer, module):
        torch.cuda.reset_peak_memory_stats()

    def on_train_end(self, trainer, module):
        self.of_ranks = trainer.strategy.ranks.all_gather_object(torch.cuda.max_memory_allocated())


def measured(kind, sizes, devices, rows, flags):
    flags = {"accelerator": "cuda", "use_distributed_sampler": False, **flags}
    with sdpa_kernel(SDPBackend.MATH):  # the only one that pretend GPUs have
        make_trainer(sized(**sizes), devices, callbacks=[peaks := Peaks()], **flags).fit(kind(), tokens(rows) * 3)
    return peaks.of_ranks


def estimated(kind, sizes, devices, rows, flags):
    with sdpa_kernel(SDPBackend.MATH):
        return L.estimate(kind, tokens(rows), strategy=sized(**sizes), devices=devices, rank="each", **flags)


def case(kind, sizes, rows, **flags):
    devices = 2 ** sum(size == 2 for size in sizes.values())
    name = "-".join([kind.__name__, *sizes, str(rows), *flags])
    return pytest.param(kind, sizes, devices, rows, flags, marks=pytest.mark.gpu(count=devices), id=name)


MIXED, RECOMPUTING = {"precision": "bf16-mixed"}, {"activation_checkpointing": True}
CASES = [
    case(Transformer, {"pipeline": 2}, 16),
    case(Transformer, {"tensor": 2}, 8),
    case(Transformer, {"context": 2}, 8),
    case(Transformer, {"pipeline": 2}, 32, micro_batch_size=16, **MIXED),
    case(Transformer, {"tensor": 2}, 1, gradient_clip_val=1.0),
    case(Transformer, {"context": 2, "sharding_strategy": "NO_SHARD"}, 16, **RECOMPUTING),
    case(Llama, {"pipeline": 2}, 32),
    case(Llama, {"tensor": 2}, 8, **MIXED, **RECOMPUTING),
    case(Llama, {"context": 2}, 8, **MIXED),
    case(Llama, {"pipeline": 2, "data": 2}, 16, **MIXED),
]


@pytest.mark.parametrize(
    ("kind", "sizes", "devices", "rows", "flags"), CASES if os.environ.get("FULMEN_FULL_MATRIX") else CASES[:1]
)
def test_matrix_of_each_stages_peak_on_gpus(kind, sizes, devices, rows, flags):
    real = on_ranks(devices, measured, kind, sizes, devices, rows, flags)
    found = in_new_process(estimated, kind, sizes, devices, rows, flags)
    assert len(found) == sizes.get("pipeline", 1) and not any(each.warnings for each in found)
    assert [each.peak for each in found] == pytest.approx([real[each.rank] for each in found], rel=0.1)


def sent_along(estimate, *dimensions):
    wanted = tuple(f"{name}_parallel" for name in dimensions)
    return sum(each.sent for each in estimate.traffic if each.dimensions == wanted)


@pytest.mark.long
def test_the_bytes_along_each_of_four_dimensions():
    rows, length, pieces, strategy = 2, 1024, 2, sized(data=8, tensor=4, pipeline=2, context=2)
    first, last = found = L.estimate(Transformer, tokens(rows, length), strategy=strategy, devices=128, rank="each")
    blocks, hidden = DEPTH // 2, 4 * rows * (length // 2) * WIDTH  # on one rank
    block, ends = 4 * (12 * WIDTH // 4 + 2) * WIDTH, 4 * 2 * WORDS * WIDTH // 4
    for stage in found:
        assert stage.weights == pytest.approx((blocks * block + ends) / 16, abs=4 * 512)  # a norm's shard is rounded up
        assert not stage.warnings
        assert sent_along(stage, "pipeline") == pytest.approx(hidden + ends / 16, rel=0.03)
        # For each piece, a block is gathered twice and the rest once, and the gradients are scattered.
        expected = pieces * (3 * blocks * block + 2 * ends) * 15 / 16
        assert sent_along(stage, "data", "context") == pytest.approx(expected, rel=0.01)
    # Attention and the MLP each sum their output, and the gradient of their input. The embedding sums whole rows.
    summed = (blocks * 4 * hidden + 2 * hidden) * 2 * 3 / 4
    assert sent_along(first, "tensor") == pytest.approx(summed, rel=0.01)
    # The output layer gathers the logits, and sums the gradient of its input.
    of_head = 4 * rows * length * WORDS * 3 / 4 + 2 * hidden * 2 * 3 / 4
    assert sent_along(last, "tensor") == pytest.approx(summed + of_head, rel=0.01)
    # Query, key, value and result are traded both ways. The last stage also joins the sequence, and sums its gradient.
    assert sent_along(first, "context") == pytest.approx(traded := blocks * 8 * (hidden / 4) / 2, rel=0.01)
    assert sent_along(last, "context") == pytest.approx(traded + hidden + 2 * hidden, rel=0.01)
    assert (first.rank, last.rank) == (0, 64)
    assert "pipeline 2, data 8, context 2, tensor 4" in str(found).splitlines()[1]


@pytest.mark.long
def test_names_take_the_number_of_devices_and_a_split_that_cannot_be_made_is_a_row():
    names = ["tensor_parallel", "context_parallel", "pipeline_parallel"]
    tensor, context, pipeline = L.estimate(Transformer, tokens(1), strategy=names, devices=8)
    assert (tensor.layout, context.layout) == ({"tensor_parallel": 8}, {"context_parallel": 8})
    whole = sum(each.nbytes for each in Transformer().parameters())
    assert [tensor.weights, context.weights] == pytest.approx([whole / 8] * 2, rel=0.01)
    assert "8 stages need as many blocks" in pipeline.refusal
