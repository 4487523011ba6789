"""Estimates against the peaks of real runs, and against arithmetic."""

import functools
import os
import resource
import sys
from itertools import accumulate
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from gpu_kit import in_new_process
from strategy_kit import make_trainer, on_ranks
from torch import nn

import fulmen as L
from fulmen.commands.main import main
from fulmen.distributed.topology import Topology
from fulmen.errors import MisconfigurationException, RankError
from fulmen.plugins import MixedPrecision
from fulmen.strategies import FSDPStrategy, ModelParallelStrategy, ParallelStrategy

WORDS = 512


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        query, key, value = self.heads(self.norm(x)).chunk(3, -1)
        x = x + F.dropout((query @ key.mT).softmax(-1), 0.1) @ value
        return x + self.down(F.gelu(self.up(x)))


class Language(L.LightningModule):
    def __init__(self, width: int = 128, depth: int = 4):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS, bias=False)
        self.layers = nn.Sequential(*(Layer(width) for _ in range(depth)))

    def training_step(self, tokens, batch_idx):
        loss = F.cross_entropy(self.head(self.layers(self.embedding(tokens))).flatten(0, 1), tokens.flatten())
        self.log("loss", loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(each for each in self.parameters() if each.requires_grad)


class Split(Language):
    def configure_model(self):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        for layer in self.layers:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(layer, self.device_mesh["tensor_parallel"], plan)


def tokens(rows=4, length=64):
    return [torch.zeros(rows, length, dtype=torch.long)]


def weight_bytes(width=128, depth=4):
    return 4 * (2 * WORDS * width + depth * (11 * width + 2) * width)


class Peak(L.Callback):
    def on_train_start(self, trainer, module):
        torch.cuda.reset_peak_memory_stats()

    def on_train_end(self, trainer, module):
        self.bytes = max(trainer.strategy.ranks.all_gather_object(torch.cuda.max_memory_allocated()))


def set_up(name):
    return (Split, ModelParallelStrategy(1, 2)) if name == "tensor_parallel" else (Language, name)


def measured(name, devices, rows, flags):
    kind, strategy = set_up(name)
    trainer = make_trainer(strategy, devices, accelerator="cuda", callbacks=[peak := Peak()], **flags)
    trainer.fit(kind(), tokens(rows) * 6)
    return peak.bytes


def estimated(name, devices, rows, flags):
    kind, strategy = set_up(name)
    return L.estimate(kind, tokens(rows), strategy=strategy, devices=devices, **flags)[0].peak


CASES = [
    ("fsdp", 2, 4, {"precision": "bf16-mixed"}),
    ("ddp", 2, 1, {}),
    ("auto", 1, 16, {"activation_checkpointing": True}),
    ("auto", 1, 1, {}),
    ("auto", 1, 16, {"precision": "bf16-mixed"}),
    ("auto", 1, 4, {"precision": "16-mixed", "gradient_clip_val": 1.0}),
    ("auto", 1, 4, {"precision": "bf16-true"}),
    ("auto", 1, 16, {"micro_batch_size": 4}),
    ("ddp", 2, 8, {"accumulate_grad_batches": 3}),
    ("ddp_sharded", 2, 1, {}),
    ("fsdp", 2, 1, {}),
    ("fsdp", 2, 16, {"activation_checkpointing": True}),
    ("fsdp", 2, 2, {"accumulate_grad_batches": 3}),
    ("fsdp_cpu_offload", 2, 2, {}),
    ("tensor_parallel", 2, 4, {}),
]


@pytest.mark.long(but_for=["fsdp"])
@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("case", CASES if os.environ.get("FULMEN_FULL_MATRIX") else CASES[:3], ids=str)
def test_matrix_of_peaks_on_gpus(case):
    name, devices, rows, flags = case
    real = on_ranks(devices, measured, name, devices, rows, flags | {"use_distributed_sampler": False})
    found = in_new_process(estimated, *case)
    assert found == pytest.approx(real, rel=0.1)


def test_the_peak_on_the_cpu_is_that_of_a_plain_loop():
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        optimizer = (model := Language()).configure_optimizers()
        model.log = lambda *_: None
        for batch in tokens() * 2:
            loss = model.training_step(batch, 0)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    changes = sorted((each for each in profile.kineto_results.events() if each.nbytes()), key=lambda e: e.start_ns())
    (found,) = L.estimate(Language, tokens(), accelerator="cpu")
    assert found.peak == pytest.approx(max(accumulate(each.nbytes() for each in changes)), rel=0.02)
    assert found.weights == found.gradients == weight_bytes() and not found.traffic
    assert found.optimizer == pytest.approx(2 * weight_bytes(), rel=0.01)


def large_and_what_it_took():
    def build():
        L.load_weights(model := Language(4096, 8), "nowhere/to-be-found")
        return model

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    strategies = {"ddp": "ddp", "fsdp": "fsdp", "hybrid": FSDPStrategy(sharding_strategy="HYBRID_SHARD"), "dp": "dp"}
    found = L.estimate(build, tokens(2, 1024), strategy=strategies, devices=64, memory="16GB", precision="bf16-mixed")
    return found, (resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss - before) * 1024


def test_a_large_model_on_many_ranks_takes_no_memory():
    found, growth = in_new_process(large_and_what_it_took)
    (ddp, fsdp, hybrid, dp), size = found, weight_bytes(4096, 8)
    assert size > 5e9 and (growth < 5e8 or sys.platform != "linux")
    assert [each.weights for each in (ddp, fsdp, hybrid)] == pytest.approx([size, size / 64, size / 8], rel=0.001)
    assert [each.fits for each in found] == [False, True, True, False] and "one process" in dp.refusal
    assert ddp.traffic[0].sent == pytest.approx(2 * size * 63 / 64, rel=0.001)
    inside, between = hybrid.traffic[:2]
    assert inside.ranks == tuple(range(8)) and between.ranks == tuple(range(0, 64, 8))
    assert between.crosses_nodes and not inside.crosses_nodes
    assert between.sent == pytest.approx(2 * (size / 8) * 7 / 8, rel=0.001)  # gradients go in float32
    assert "5.9 GB" in str(found).splitlines()[1] and dp.refusal in str(found)


def test_traffic_is_counted_by_group_for_a_whole_optimizer_step():
    strategy = ModelParallelStrategy(4, 8)
    (found,) = L.estimate(Split, tokens(), strategy=strategy, devices=32, rank=11, accumulate_grad_batches=5)
    data, tensor = found.traffic[:2]
    assert (found.rank, tensor.ranks, tensor.dimensions) == (11, tuple(range(8, 16)), ("tensor_parallel",))
    assert (data.ranks, data.dimensions) == ((3, 11, 19, 27), ("data_parallel",))
    # Each layer sums its output, and the gradient of its input.
    assert tensor.sent == pytest.approx(5 * 4 * 2 * (4 * 64 * 128 * 4) * 2 * 7 / 8, rel=0.01)
    assert data.sent == pytest.approx(5 * found.gradients * 2 * 3 / 4, rel=0.01)  # after every batch


def test_pieces_of_a_batch_send_what_accumulated_batches_do():
    estimate = functools.partial(L.estimate, Language, strategy="fsdp", devices=8)
    (pieces,), (batches,) = estimate(tokens(4), micro_batch_size=2), estimate(tokens(2), accumulate_grad_batches=2)
    assert pieces.traffic[0].sent == pytest.approx(batches.traffic[0].sent, rel=0.001)


class Attending(Language):
    def training_step(self, tokens, batch_idx):
        heads = self.embedding(tokens).unflatten(2, (4, -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).sum()


def test_attention_with_dropout_keeps_its_scores_only_on_the_cpu():
    on_gpu, on_cpu = (L.estimate(Attending, tokens(1, 1024), accelerator=each)[0] for each in ("cuda", "cpu"))
    assert 0 < on_gpu.activations < 4 * 1024 * 1024 * 4 < on_cpu.activations


class GroupedQueries(Language):
    def training_step(self, tokens, batch_idx):
        heads = self.embedding(tokens).unflatten(2, (4, -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads[:, :2], heads[:, :2], enable_gqa=True).sum()


def test_grouped_queries_keep_their_scores_in_float32():
    full, half = (L.estimate(GroupedQueries, tokens(1, 1024), precision=each)[0] for each in ("32-true", "bf16-true"))
    assert 0 < 8 * half.activations < 4 * 1024 * 1024 * 4 < full.activations


def test_each_communicator_counts_against_the_card():
    (split,) = L.estimate(Split, tokens(), strategy=ModelParallelStrategy(2, 2), devices=4)
    (replicas,) = L.estimate(Language, tokens(), strategy="ddp", devices=4, memory="1GB")
    assert (replicas.communicators, split.communicators) == (0.5e9, 1.5e9)  # the default group, and one a dimension
    assert replicas.peak < 0.1e9 and not replicas.fits


class TwoStages(ParallelStrategy):
    @property
    def topology(self):
        return Topology(self.global_rank, {"stage": 2, "data_parallel": self.world_size // 2})


class Staged(L.LightningModule):
    """The second stage has the larger layer, and learns the shape of its input from the first."""

    def configure_model(self):
        topology = self.trainer.strategy.topology
        self.is_last = bool(topology.index("stage"))
        self.other = topology.ranks_along("stage")[not self.is_last]
        self.layer = nn.Linear(512, 2048 if self.is_last else 512, bias=False)

    def training_step(self, rows, batch_idx):
        count = torch.tensor([0])
        waiting = dist.irecv(count, self.other)
        dist.isend(torch.tensor([3 * len(rows)]), self.other).wait()
        waiting.wait()
        if self.is_last:
            dist.recv(rows := torch.empty(int(count), 512), self.other)
            return self.layer(rows).square().mean()
        dist.send((hidden := self.layer(rows.repeat(3, 1))).detach(), self.other)
        return hidden.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_ranks_that_do_different_work_have_their_own_figures():
    estimate = functools.partial(L.estimate, Staged, [torch.ones(100, 512)], strategy=TwoStages(), devices=16)
    first, last = estimate(rank="each")
    assert [(each.rank, each.weights) for each in (first, last)] == [(0, 1 << 20), (8, 4 << 20)]
    assert last.activations == pytest.approx(4 * 300 * (512 + 2048), rel=0.01)
    assert (first.traffic[0].ranks, first.traffic[0].sent) == ((0, 8), 4 * 300 * 512 + 8)
    assert estimate() == [last] and estimate(rank=13)[0].activations == last.activations


class Routed(Language):
    def training_step(self, tokens, batch_idx):
        hidden = self.embedding(tokens)
        return hidden.sum() + hidden[hidden[..., 0] > 0].sum()

    def train_dataloader(self):
        return {"a": torch.utils.data.DataLoader(tokens(64)[0], 32)}

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch["a"]


def test_what_depends_on_values_is_said():
    text = str(L.estimate(Routed))
    assert "shapes depend on values" in text and "got no gradient" in text and not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"build": nn.Linear(1, 1)}, "Pass a function"),
        ({"build": nn.Identity}, "needs a LightningModule"),
        ({"strategy": ["ddp", "fsdpp"]}, "Did you mean 'fsdp'"),
        ({"strategy": []}, "nothing to estimate"),
        ({"devices": 12}, "does not fill nodes of 8"),
        ({"devices": [2, 8], "rank": 2}, "rank=2 is not valid"),
        ({"memory": "large"}, "memory='large' is not valid"),
        ({"compile": True}, "takes no account of compile"),
        ({"micro_batch_size": "auto"}, "Give a number"),
        ({"max_steps": 1}, "before its second step"),
        ({"data": []}, "gives no batch"),
        ({"precision": MixedPrecision("bf16-mixed", "cuda")}, "would not act on the CPU"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(MisconfigurationException, match=message):
        L.estimate(**{"build": Language, "data": tokens(), **arguments})


def test_a_fault_in_the_step_keeps_its_traceback():
    with pytest.raises(RankError, match=r"(?s)training_step.*Expected tensor for argument #1 'indices'"):
        L.estimate(Language, [torch.zeros(4, 64)])


class Tokens(L.LightningDataModule):
    def train_dataloader(self):
        return tokens()


@pytest.mark.long
def test_the_command_reads_a_config_of_fit(capsys, monkeypatch):
    monkeypatch.setattr("fulmen.compat.finder.install", lambda: None)
    Path("run.yaml").write_text(
        f"model: {{class_path: {__name__}.Language}}\ndata: {{class_path: {__name__}.Tokens}}\nckpt_path: last\n"
        "optimizer: {class_path: torch.optim.SGD}\ntrainer: {accelerator: cuda, strategy: fsdp, logger: false}"
    )
    command = ["estimate", "--config", "run.yaml", "--model.width=4096"]
    assert main([*command, "--trainer.devices=4", "--trainer.num_nodes=2"]) == 0
    share = [f"{weight_bytes(4096) / 8e9:.1f}", "GB"]
    assert capsys.readouterr().out.splitlines()[1].split()[:8] == ["fsdp", "8", *share, *share, "0.0", "GB"]
    assert main([*command, "--strategy", "ddp", "fsdp", "--devices", "16", "--memory=8GB"]) == 0
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()[:3]] == ["Fits", "no", "yes"]
    assert main(command) == 2 and "Pass --devices" in capsys.readouterr().err
