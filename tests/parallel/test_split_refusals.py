"""A model that cannot be split is refused on all ranks before its first update, with the layer's name."""

import copy

import pytest
import torch
import torch.nn.functional as F
from split_kit import Tuned, fit, in_ranks, make_batches, strategy_for, trainer_for
from strategy_kit import assert_same_weights
from torch import nn

import fulmen as L
from fulmen.callbacks import LambdaCallback
from fulmen.errors import MisconfigurationException
from fulmen.strategies import ModelParallelStrategy

SEQUENCES = list(torch.randn(2, 8, 9, 8, generator=torch.Generator().manual_seed(0)))


class Layer(nn.Module):
    def __init__(self, oddity):
        super().__init__()
        self.oddity = oddity
        self.qkv, self.up, self.down = nn.Linear(8, 24), nn.Linear(8, 12), nn.Linear(12, 8)
        self.mixer = nn.Conv1d(8, 8, 3, padding=1) if oddity == "convolution" else None

    def forward(self, x, skipped=None, losses=None):
        heads = 1 if self.oddity == "one head" else 2
        query, key, value = self.qkv(x).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        if self.mixer is not None:
            x = self.mixer(x.mT).mT
        hidden = self.up(x.cumsum(1) / 9 if self.oddity == "cumulative sum" else x)
        hidden = hidden.softmax(-1) if self.oddity == "softmax" else hidden.tanh()
        if self.oddity == "auxiliary loss":
            self.side_loss = x.square().mean()
        if self.oddity == "listed loss":
            losses.append(x.square().mean())
        if self.oddity == "global loss":
            GLOBAL_LOSSES.append(x.square().mean())
        return x + self.down(hidden) + (0 if skipped is None else skipped)


class Odd(L.LightningModule):
    tensor_parallel_plan = {"layers.*.up": "colwise", "layers.*.down": "rowwise"}  # noqa: RUF012

    def __init__(self, oddity=None):
        super().__init__()
        torch.manual_seed(0)
        self.oddity, self.automatic_optimization = oddity, oddity != "manual"
        self.first, self.layers = nn.Linear(8, 8), nn.ModuleList(Layer(oddity) for _ in range(4))

    def encode(self, x):
        outputs, self.losses = [self.first(x)], []
        for index, layer in enumerate(self.layers):
            skips = self.oddity == "skip" and index == 3
            x = outputs[-1].roll(1, 1) if self.oddity == "between" and index else outputs[-1]
            outputs.append(layer(x, outputs[1] if skips else None, self.losses))
        return outputs[-1]

    def training_step(self, x, batch_idx=0):
        GLOBAL_LOSSES.clear()
        loss = (self.encode(x) - (self.encode(x.flip(2)) if self.oddity == "twice" else x)).square().mean()
        loss = loss + sum(self.losses) + sum(GLOBAL_LOSSES)
        return loss + sum(layer.side_loss for layer in self.layers) if self.oddity == "auxiliary loss" else loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class NoUpdate(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        raise AssertionError("an update has begun")


REFUSED = {
    ("p", "manual"): r"automatic optimization",
    ("p", "global loss"): r"inside layers\.\d, such as an auxiliary loss.*Keep it in an attribute",
    ("t", "global loss"): r"inside layers\.\d, such as an auxiliary loss.*Keep it in an attribute",
    ("c", "global loss"): r"inside layers\.\d, such as an auxiliary loss.*Keep it in an attribute",
    ("c", "between"): r"layers\.1 does not get the output of the block before it",
}
SERVED = ("softmax", "skip", "twice", "auxiliary loss", "listed loss", "one head", "convolution", "cumulative sum")
GLOBAL_LOSSES = []


@in_ranks(2)
def test_an_odd_model_is_refused_or_equals_a_plain_loop():
    for oddity in (None, *SERVED, *dict.fromkeys(oddity for _, oddity in REFUSED)):
        for name in "p" if oddity == "manual" else "tpc":
            model = Odd(oddity)
            if (name, oddity) in REFUSED:
                with pytest.raises(MisconfigurationException, match=REFUSED[name, oddity]):
                    trainer_for(name, callbacks=[NoUpdate()]).fit(model, SEQUENCES)
                continue
            optimizer = (expected := copy.deepcopy(model)).configure_optimizers()
            for batch in SEQUENCES:
                optimizer.zero_grad()
                expected.training_step(batch).backward()
                optimizer.step()
            trainer_for(name).fit(model, SEQUENCES)
            assert_same_weights(model, expected.state_dict(), label=f"{name} {oddity}")


@in_ranks(2)
def test_the_ways_out_work():
    gathered = {"layers.*.up": "colwise_gather_output", "layers.*.down": "rowwise_split_input"}
    trainer_for("single_device", 1).fit(expected := Odd("softmax"), SEQUENCES)
    trainer_for(strategy_for("t", tensor_parallel_plan=gathered)).fit(model := Odd("softmax"), SEQUENCES)
    assert_same_weights(model, expected.state_dict())
    trainer_for("single_device", 1).fit(expected := Odd("skip"), SEQUENCES)
    trainer_for(strategy_for("p", pipeline_cuts=["layers.1"])).fit(model := Odd("skip"), SEQUENCES)
    assert_same_weights(model, expected.state_dict())


@in_ranks(2)
def test_what_does_not_fit_the_model_or_the_run_is_named():
    for model, strategy, message in (
        (Tuned(), strategy_for("t", tensor_parallel_plan={"lm.model.layer.*.mlp": "colwise"}), "matches no submodule"),
        (Tuned(), "expert_parallel", "no experts that Fulmen can find.*experts="),
        (Tuned(), strategy_for("e", experts="lm.model.layers.*.mlp"), r"layers\.0\.mlp, which is a LlamaMLP"),
        (Tuned(), strategy_for("r"), "sharding_strategy apply only where the strategy splits"),
        (Tuned(num_hidden_layers=1), "p", "2 stages need as many blocks"),
        (Tuned(), strategy_for("p", pipeline_cuts=["lm.model.layers.0"]), r"pipeline_cuts=.*'lm\.model\.layers\.1'"),
        (Tuned(), strategy_for("c", blocks="lm.layers"), "is no submodule"),
    ):
        with pytest.raises(MisconfigurationException, match=message):
            fit(model, strategy, callbacks=[NoUpdate()])

    def clip(trainer, module, optimizer):
        nn.utils.clip_grad_norm_(module.parameters(), 1)

    with pytest.raises(MisconfigurationException, match="only the gradients of this stage"):
        fit(Tuned(), "p", callbacks=[LambdaCallback(on_before_optimizer_step=clip), NoUpdate()])
    trainer = trainer_for("t", callbacks=[NoUpdate()])
    with pytest.raises(MisconfigurationException, match=r"got different batches.*distributed_sampler_kwargs"):
        trainer.fit(Tuned(), make_batches()[trainer.global_rank :][:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel_size": 0}, "pipeline_parallel_size=0 is not valid"),
        ({"context_parallel_size": 3}, "must be the number of ranks, 2"),
        ({"tensor_parallel_plan": {"up": "columns"}}, "colwise"),
        ({"pipeline_cuts": ["layers.1"]}, "pipeline_cuts has no effect"),
        ({"parallelize_fn": print, "pipeline_parallel_size": 2}, "parallelize_fn splits and shards"),
        ({"experts": "moe", "pipeline_parallel_size": 2, "tensor_parallel_size": 1}, "experts has no effect"),
        ({"expert_parallel_size": 2, "sharding_strategy": "NO_SHARD"}, "SHARD_GRAD_OP"),
        ({"blocks": 3}, "blocks=3 is not valid"),
        ({"sharding_strategy": "HYBRID"}, "FULL_SHARD"),
    ],
)
def test_options_are_checked_before_any_rank_starts(options, message):
    with pytest.raises(MisconfigurationException, match=message):
        trainer_for(ModelParallelStrategy(**options))
