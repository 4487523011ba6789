"""`plan` gives set-ups that fit, keep the global batch, and do not change what a loss means."""

import copy
import functools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from breadth import breadth
from split_kit import language_model
from strategy_kit import QUIET, assert_same_weights, on_ranks
from torch import nn

import fulmen as L
from fulmen.commands.main import main
from fulmen.errors import MisconfigurationException
from fulmen.estimator.estimate import Card, in_own_processes
from fulmen.estimator.trial import Trial
from fulmen.planner.profile import run_profile

MB = 10**6


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(L.LightningModule):
    """Residual blocks under one of several losses, or a language model of transformers."""

    def __init__(self, kind: str = "regression", width: int = 256, blocks: int = 4, options: dict | None = None):
        super().__init__()
        torch.manual_seed(0)
        self.kind = kind
        if options is None:
            self.net = nn.Sequential(*(Block(width) for _ in range(blocks)))
        else:
            sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": blocks}
            sizes |= {"head_dim": width // 4, "initializer_range": 0.02, "use_cache": False}
            self.net = language_model(kind, **sizes | options)
        if kind == "batch norm":
            self.net.append(nn.BatchNorm1d(width))

    def training_step(self, batch, batch_idx):
        if not batch.is_floating_point():
            return self.net(batch, labels=batch).loss
        output = self.net(batch)
        if self.kind == "contrastive":
            return F.cross_entropy(output @ batch.T / 100, torch.arange(len(batch), device=self.device))
        if self.kind == "centred":
            output = output - output.mean(0)
        if self.kind == "mixed up":
            batch = batch.flip(0)
        return (output - batch.sin()).square().sum() / 1e4 if self.kind == "summed" else F.mse_loss(output, batch.sin())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3, eps=1e-3)

    def train_dataloader(self):
        return [torch.zeros(64, 256)]


def test_a_batch_is_cut_only_where_that_keeps_the_loss():
    kinds = ["regression", "contrastive", "centred", *breadth([], ["batch norm", "mixed up", "summed"])]
    for kind in kinds:
        trial = Trial(functools.partial(Model, kind, 8, 2), [torch.zeros(16, 8)], {}, "auto", 1, 8, True)
        profile = in_own_processes(1, run_profile, trial)
        assert profile.may_cut == (kind == "regression"), kind
        assert profile.optimizer == pytest.approx(2 * profile.trained, rel=0.01) and profile.blocks == 2


def plans_for(memory, rows=64, devices=4, **options):
    return L.plan(Model, [torch.zeros(rows, 256)], devices=devices, memory=memory, accelerator="cpu", **options)


@pytest.mark.long(but_for=["25"])
@pytest.mark.parametrize(
    ("megabytes", "rows", "first"),
    [
        (100, 64, {"strategy": "ddp"}),
        (42, 64, {"strategy": "ddp_sharded"}),
        (25, 64, {"strategy": "fsdp"}),
        (100, 4096, {"strategy": "ddp", "micro_batch_size": 512}),
    ],
)
def test_the_simplest_set_up_that_fits_comes_first(megabytes, rows, first):
    plans = plans_for(megabytes * MB, rows, gradient_clip_val=1.0)
    assert plans[0].flags == {"devices": 4, "accelerator": "cpu", "gradient_clip_val": 1.0, **first}
    assert len(plans) > 1 and all(each.estimate.peak <= 0.9 * megabytes * MB for each in plans)
    assert str(plans).startswith(f'1. strategy="{first["strategy"]}", devices=4') and "no step time" in str(plans)
    assert ("ddp would need about" in plans[0].reason) == (first["strategy"] != "ddp")
    for each in plans:
        trainer = L.Trainer(**each.flags)
        assert trainer.accumulate_grad_batches * trainer.strategy.distributed_sampler_kwargs["num_replicas"] == 4


@pytest.mark.long
def test_if_nothing_fits_it_says_what_fills_the_card_and_what_would_do():
    with pytest.raises(
        MisconfigurationException, match=r"(?s)Nothing fits on 1 .*: optimizer 16.8 MB, .*(\d+) dev"
    ) as e:
        plans_for(14 * MB, devices=1)
    count = int(str(e.value).rpartition("By formula, ")[2].split()[0])
    assert plans_for(14 * MB, devices=count)
    with pytest.raises(MisconfigurationException, match="More devices would not help"):
        plans_for(1000, devices=2)


def test_bad_arguments():
    for options, message in (({"strategy": "ddp"}, "chooses the strategy"), ({"devices": 12}, "does not fill nodes")):
        with pytest.raises(MisconfigurationException, match=message):
            plans_for("80GB", **options)


@pytest.mark.long
def test_the_command_plans_a_config(capsys, monkeypatch):
    monkeypatch.setattr("fulmen.compat.finder.install", lambda: None)  # other tests have imported Lightning
    monkeypatch.syspath_prepend(Path(__file__).parent)
    Path("run.yaml").write_text("model: {class_path: test_plan.Model}\ntrainer: {strategy: ddp, accelerator: cpu}\n")
    assert main(["plan", "--config", "run.yaml", "--devices", "4", "--memory", "25MB"]) == 0
    assert capsys.readouterr().out.startswith('1. strategy="fsdp", devices=4\n')


def text(rows, length, words):
    return lambda: torch.randint(1, words, (rows, length))


def features(*shape):
    return lambda: torch.randn(*shape)


EXPERTS = {"num_local_experts": 8, "intermediate_size": 512}
CASES = {
    "small": (("regression", 64, 2), features(32, 64), 1, 20),
    "large state": (("regression", 256, 4), features(8, 256), 2, 44),
    "large weights": (("regression", 256, 8), features(8, 256), 4, 32),
    "large batch": (("regression", 64, 4), features(4096, 64), 2, 20),
    "contrastive": (("contrastive", 64, 12), features(512, 64), 2, 20),
    "two wide blocks": (("regression", 512, 2), features(4, 512), 4, 34),
    "many words": (("llama", 32, 2, {"vocab_size": 16384}), text(1, 512, 16384), 1, 80),
    "long rows": (("qwen3", 64, 4, {}), text(1, 512, 37), 4, 9),
    "tied and capped": (("gemma2", 128, 4, {"vocab_size": 2048}), text(8, 64, 2048), 2, 24),
    "experts": (("mixtral", 64, 3, EXPERTS), text(2, 16, 37), 4, 26),
}


def train_within(capacity, build, flags, batches):
    import pretend_cuda

    trainer = L.Trainer(**flags, max_epochs=1, **QUIET)
    split = trainer.strategy.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
    model = build()
    expected = copy.deepcopy(model)
    optimizer = expected.configure_optimizers()
    for start in range(0, len(batches), flags["devices"]):
        optimizer.zero_grad()
        for batch in batches[start : start + flags["devices"]]:
            (expected.training_step(batch, 0) / flags["devices"]).backward()
        optimizer.step()
    pretend_cuda.set_capacity(capacity)
    trainer.fit(model, batches[split["rank"] :: split["num_replicas"]])
    assert trainer.global_step == 3
    assert_same_weights(model, expected.state_dict())


@pytest.mark.gpu(count=4)
@pytest.mark.long(but_for=["large batch"])
@pytest.mark.parametrize("name", CASES)
def test_the_first_plan_runs_within_the_cards_capacity_and_gives_a_plain_loops_update(name):
    pytest.importorskip("pretend_cuda")
    arguments, make_batch, devices, megabytes = CASES[name]
    build = functools.partial(Model, *arguments)
    torch.manual_seed(1)
    batches = [make_batch() for _ in range(3 * devices)]
    # Pretend GPUs take nothing for CUDA's context and for NCCL.
    with (
        mock.patch("fulmen.estimator.estimate._RESERVED_BYTES", 0),
        mock.patch.object(Card, "needed", lambda self, peak, communicators: peak),
        mock.patch("fulmen.planner.search.MOST_PLANS", 1),
    ):
        (plan,) = L.plan(build, batches, devices=devices, memory=megabytes * MB)
    print(plan)
    on_ranks(devices, train_within, megabytes * MB, build, plan.flags, batches)
