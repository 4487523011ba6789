"""Under tensor parallelism, split features get independent masks, and all else the same on each rank."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from split_kit import Tuned, in_ranks, make_batches, on, share, strategy_for, trainer_for
from split_kit import fit as fit_tuned
from strategy_kit import ROWS, Net, assert_same_weights, fit, ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from fulmen.errors import MisconfigurationException

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
DRAWS = {
    "layer": lambda block, x: block.dropout(x),
    "function": lambda block, x: F.dropout(x, 0.5, block.training),
    "by hand": lambda block, x: x * (torch.rand_like(x) < 0.5) if block.training else x,
    "attention": lambda block, x: (
        F.scaled_dot_product_attention(*[x.T[..., None, None]] * 3, dropout_p=0.5 * block.training)[..., 0, 0].T
    ),
}
MASKS = {}


class Dropping(nn.Module):
    def __init__(self, how, rate):
        super().__init__()
        self.how, self.up, self.down, self.dropout = how, nn.Linear(7, 32), nn.Linear(32, 7), nn.Dropout(rate)

    def forward(self, x):
        features = torch.tanh(self.up(x))
        beside = self.dropout(x.type_as(features))  # as an adapter does
        if self.how == "checkpoint":
            dropped = checkpoint(self.dropout, features, use_reentrant=False)
        else:
            dropped = DRAWS[self.how](self, features)
        output = self.dropout(self.down(dropped))
        if self.training:
            MASKS.update(split=dropped == 0, whole=torch.cat([beside, output]) == 0)
        return x + beside + output


class Dropped(Net):
    def __init__(self, how="layer", rate=0.5):
        super().__init__()
        self.blocks = nn.ModuleList([Dropping(how, rate), Dropping(how, rate)])


class Scheduled(Dropped):
    def on_train_batch_end(self, *_):
        self.blocks[1].dropout.p = 0.5


@on(2)
@ranks(2)
def test_masks(accelerator):
    def train(model, **flags):
        fit(model, strategy_for("t", tensor_parallel_plan=PLAN), 2, ROWS[:24], accelerator=accelerator, **flags)
        return model

    for model in (*map(Dropped, DRAWS), Scheduled(rate=0.0)):
        train(model)
        everyones = [None, None]
        dist.all_gather_object(everyones, {name: mask.cpu() for name, mask in MASKS.items()})
        first, second = everyones
        assert first["whole"].any() and torch.equal(first["whole"], second["whole"])
        assert 0.35 < (first["split"] == second["split"]).float().mean() < 0.65, model.blocks[0].how
    assert_same_weights(train(Dropped(), activation_checkpointing=True), train(Dropped()).state_dict(), 0)
    with pytest.raises(MisconfigurationException, match=r"blocks\.0 has dropout inside.*activation_checkpointing"):
        train(Dropped("checkpoint"))


@pytest.mark.long
@ranks(2)
def test_compiled_blocks_draw_the_same_masks():
    def train(compiles):
        model = Dropped()
        if compiles:
            for block in model.blocks:
                block.compile(backend="eager")
        fit(model, strategy_for("t", tensor_parallel_plan=PLAN), 2, ROWS[:24])
        return model

    assert_same_weights(train(True), train(False).state_dict())


@pytest.mark.long
@on(2, long="cuda")
@in_ranks(2)
def test_a_language_model_resumes_exactly_and_its_copies_stay_alike(accelerator):
    def build():
        model = Tuned(lora=True, attention_dropout=0.5)
        for layer in model.modules():
            if hasattr(layer, "lora_dropout"):
                layer.lora_dropout["default"] = nn.Dropout(0.5)
        return model

    batches = make_batches(2)
    fit_tuned(unbroken := build(), "t", 2, accelerator, batches)
    everyones = [None, None]
    dist.all_gather_object(everyones, unbroken.state_dict())
    assert_same_weights(unbroken, everyones[0], 0)
    assert_same_weights(unbroken, everyones[1], 0)
    first = trainer_for("t", 2, accelerator, max_steps=1)
    first.fit(build(), share(first.strategy, batches))
    first.save_checkpoint("first.ckpt")
    fit_tuned(resumed := build(), "t", 2, accelerator, batches, ckpt_path="first.ckpt")
    assert_same_weights(resumed, unbroken.state_dict(), 0)
