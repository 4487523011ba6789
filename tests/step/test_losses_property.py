"""Each kind of loss gives the update that the manual promises, under ddp, accumulation and pipeline parallelism.

FULMEN_DRAWS multiplies the number of draws, and FULMEN_SEED chooses others.
"""

import os
import random
import warnings
from dataclasses import dataclass
from datetime import timedelta

import pytest
import torch
import torch.nn.functional as F
from breadth import breadth
from strategy_kit import make_trainer, on_ranks
from torch import nn

import fulmen as L
from fulmen.errors import MisconfigurationException
from fulmen.strategies import DDPStrategy, ModelParallelStrategy, is_on_this_rank

TIMES, SEED = float(os.environ.get("FULMEN_DRAWS", 1)), int(os.environ.get("FULMEN_SEED", 0))
SOON = timedelta(seconds=60)  # a hang ends as an error
UPDATES, LENGTH, WIDTH = 3, 4, 5
STRATEGIES = {
    "single_device": lambda: "single_device",
    "ddp": lambda: DDPStrategy(timeout=SOON),
    "pipeline": lambda: ModelParallelStrategy(1, 1, pipeline_parallel_size=2, timeout=SOON),
}

pytestmark = pytest.mark.timeout(180 * max(TIMES, 1))


def squares(hidden, inputs):
    return (hidden - inputs.flip(-1)).square().mean(-1)


def contrastive(hidden, inputs, mask):
    scores = hidden.mean(1) @ inputs.mean(1).T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


class Fused(torch.autograd.Function):
    """A masked mean that has its gradient ready after the forward pass."""

    @staticmethod
    def forward(context, hidden, mask):
        context.save_for_backward(2 * hidden * mask[..., None] / (WIDTH * mask.sum()))
        return (hidden.square().mean(-1) * mask).sum() / mask.sum()

    @staticmethod
    def backward(context, gradient):
        return context.saved_tensors[0] * gradient, None


LOSSES = {
    "mean": lambda hidden, inputs, mask: squares(hidden, inputs).mean(),
    "tokens": lambda hidden, inputs, mask: F.cross_entropy(hidden.mT, inputs.argmax(-1).masked_fill(~mask, -100)),
    "masked": lambda hidden, inputs, mask: (squares(hidden, inputs) * mask).sum() / mask.sum(),
    "fused": lambda hidden, inputs, mask: Fused.apply(hidden, mask),
    "summed": lambda hidden, inputs, mask: 0.02 * squares(hidden, inputs).sum(),
    "contrastive": contrastive,
}
OVER_TOKENS = ("tokens", "masked", "fused")
LATER_TERMS = {
    "a mean": lambda hidden: hidden.abs().mean(),
    "a sum": lambda hidden: 0.01 * hidden.abs().sum(),
    "a comparison": lambda hidden: 0.2 * (hidden.mean(1) @ hidden.mean(1).T).logsumexp(1).mean(),
}


@dataclass(frozen=True)
class Draw:
    """`later` begins with the update `start`: a further term, padding, or no loss for every other batch."""

    seed: int
    kind: str
    has_weight: bool
    later: str | None
    start: int
    accumulate: int
    rows: int

    @classmethod
    def of(cls, seed):
        draw = random.Random(seed)
        kind = list(LOSSES)[seed % len(LOSSES)]
        later = draw.choice([None, None, "padding", "skipping", *LATER_TERMS])
        sizes = draw.randint(1, 3), draw.choice([4, 9, 17])
        return cls(seed, kind, draw.random() < 0.5, later, draw.randint(1, UPDATES - 1), *sizes)

    @property
    def counts_tokens(self):
        return self.kind == "tokens" or (self.has_weight and self.kind in OVER_TOKENS)

    @property
    def adds_up(self):
        """Whether parts of a batch are promised to give the whole, until a further term begins."""
        return self.counts_tokens or self.kind == "mean"

    @property
    def stops_adding_up(self):
        return self.adds_up and self.later in LATER_TERMS and (self.kind, self.later) != ("mean", "a mean")

    def skips(self, batch_idx):
        return self.later == "skipping" and batch_idx >= self.start * self.accumulate and batch_idx % 2 == 0

    def term_at(self, batch_idx):
        return LATER_TERMS.get(self.later) if batch_idx >= self.start * self.accumulate else None

    def batches(self, ranks):
        """Those of each rank. Rows may be without tokens, and so may batches where the loss counts by them."""
        generator, count = torch.Generator().manual_seed(self.seed), UPDATES * self.accumulate
        inputs = torch.randn(ranks, count, self.rows, LENGTH, WIDTH, generator=generator)
        masks = torch.arange(LENGTH) < torch.randint(LENGTH + 1, (ranks, count, self.rows, 1), generator=generator)
        masks[:, :, 0, 0] = True
        if self.counts_tokens:
            masks[torch.rand(ranks, count, generator=generator) < 0.25] = False
        if self.later == "padding":
            masks[:, : self.start * self.accumulate] = True
        return [list(zip(*own, strict=True)) for own in zip(inputs, masks, strict=True)]


class Block(nn.Linear):
    def forward(self, hidden):
        return hidden + super().forward(hidden).tanh()


class Model(L.LightningModule):
    def __init__(self, draw):
        super().__init__()
        torch.manual_seed(draw.seed)
        self.draw, self.blocks = draw, nn.ModuleList(Block(WIDTH, WIDTH) for _ in range(2))

    def loss(self, inputs, mask, batch_idx):
        hidden = inputs
        for block in self.blocks:
            hidden = block(hidden)
        loss, term = LOSSES[self.draw.kind](hidden, inputs, mask), self.draw.term_at(batch_idx)
        return loss if term is None else loss + term(hidden)

    def training_step(self, batch, batch_idx):
        inputs, mask = batch
        loss = self.loss(inputs, mask, batch_idx)
        if self.draw.skips(batch_idx):
            return None
        if not self.draw.has_weight:
            return loss
        return {"loss": loss, "loss_weight": mask.sum() if self.draw.kind in OVER_TOKENS else len(inputs)}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def promised_loss(model, window):
    """The manual's table. `window` has the inputs, the mask and the index of each batch that gives a loss."""
    draw, (inputs, masks, indices) = model.draw, zip(*window, strict=True)
    has_tokens = torch.cat(masks).any()
    if draw.counts_tokens and draw.has_weight and not has_tokens:
        return None
    if draw.adds_up and draw.term_at(indices[0]) is None:
        return model.loss(torch.cat(inputs), torch.cat(masks), indices[0])
    weights = [int(mask.sum()) if draw.counts_tokens and has_tokens else 1 for mask in masks]
    pairs = zip(window, weights, strict=True)
    return sum(model.loss(*batch) * weight / sum(weights) for batch, weight in pairs if weight)


def plain_loop(draw, batches, updates):
    model = Model(draw)
    optimizer = model.configure_optimizers()
    for update in range(updates):
        indices = range(update * draw.accumulate, (update + 1) * draw.accumulate)
        window = [(*own[index], index) for own in batches for index in indices if not draw.skips(index)]
        if window and (loss := promised_loss(model, window)) is not None:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model.state_dict()


def outcome(name, draw, accelerator):
    model, batches = Model(draw), draw.batches(2 if name == "ddp" else 1)
    devices = 1 if name == "single_device" else 2
    trainer = make_trainer(
        STRATEGIES[name](), devices, accelerator=accelerator, accumulate_grad_batches=draw.accumulate
    )
    result = "equal"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer.fit(model, batches[trainer.global_rank if name == "ddp" else 0])
        except MisconfigurationException as error:
            assert name == "pipeline" and draw.stops_adding_up and "micro_batch_size" in str(error)
            result = "refused"
    assert trainer.global_step == (draw.start if result == "refused" else UPDATES)
    expected = plain_loop(draw, batches, trainer.global_step)
    # A refusal leaves each stage with its own weights.
    own = {key: each.detach().cpu() for key, each in model.named_parameters() if is_on_this_rank(each)}
    assert own and (result == "refused" or own.keys() == expected.keys())
    torch.testing.assert_close(own, {key: expected[key] for key in own}, rtol=1e-5, atol=1e-5)
    # Where a term begins with a batch that is checked beforehand, batches run whole from there on.
    if name == "pipeline" and trainer.is_global_zero and not draw.stops_adding_up:
        assert any("runs each batch whole" in str(each.message) for each in caught) != draw.adds_up
    return result


def check(name, count, accelerator):
    seen = []
    for seed in range(SEED * 10**6, SEED * 10**6 + max(round(count * TIMES), 1)):
        draw = Draw.of(seed)
        try:
            seen.append(outcome(name, draw, accelerator))
        except Exception as error:
            raise AssertionError(f"{name}: {draw}") from error
    assert seen.count("equal") >= len(seen) // 2


def check_on_ranks(count, accelerator):
    check("ddp", count, accelerator)
    check("pipeline", count, accelerator)


def test_in_one_process():
    check("single_device", 48, "cpu")


def test_on_ranks():
    on_ranks(2, check_on_ranks, breadth(12, 18), "cpu")


def check_seeds(*seeds):
    return [outcome("pipeline", Draw.of(seed), "cpu") for seed in seeds]


def test_a_later_term_is_seen_among_rows_without_tokens_or_with_equally_many():
    assert on_ranks(2, check_seeds, 157, 158, 445, 529) == ["equal", "refused", "refused", "equal"]


@pytest.mark.gpu(count=2)
def test_on_gpus():
    check("single_device", 12, "cuda")
    on_ranks(2, check_on_ranks, 6, "cuda")
