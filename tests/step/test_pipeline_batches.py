"""A pipeline cuts a batch only where that keeps the result, and a split model is watched in every step."""

import copy
import itertools
import random
import sys
import warnings
from collections import defaultdict, deque

import pytest
import torch
import torch.nn.functional as F
from breadth import breadth
from split_kit import in_ranks, on, trainer_for
from strategy_kit import assert_same_weights
from torch import nn

import fulmen as L
from fulmen.callbacks import LambdaCallback
from fulmen.errors import MisconfigurationException
from fulmen.parallel.pipeline.cuts import _balanced

WIDTH = 6


def make_batches(rows=16, count=3):
    """The first batch has no padding, so that it hides what a mask does."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, rows, 4, WIDTH, generator=generator)
    masks = torch.rand(count, rows, 4, generator=generator) < torch.linspace(0, 1, rows)[:, None]
    masks[0] = True
    return list(zip(inputs, masks, strict=True))


def labels_of(inputs, mask):
    return inputs.argmax(-1).masked_fill(~mask, -100)


def squares(hidden, inputs):
    return (hidden - inputs.flip(-1)).square().mean(-1)


def contrastive(hidden, inputs, mask):
    scores = hidden.mean(1) @ inputs.mean(1).T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def pairs(hidden, inputs, mask):
    """As in DPO, the margin is zero at first, whichever rows are paired."""
    chosen, rejected = (hidden - hidden.detach()).sum((1, 2)).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, mask):
        context.save_for_backward(2 * hidden * mask[..., None] / mask.sum())
        return (hidden.square().sum(-1) * mask).sum() / mask.sum()

    @staticmethod
    def backward(context, gradient):
        return context.saved_tensors[0] * gradient, None


def masked(hidden, inputs, mask):
    return (squares(hidden, inputs) * mask).sum() / mask.sum()


def normalised(hidden, inputs, mask):
    scores = inputs.sum((1, 2))
    return (squares(hidden, inputs).mean(1) * (scores - scores.mean())).mean()


CUT = {
    "mean": lambda hidden, inputs, mask: F.mse_loss(hidden, inputs.flip(-1)),
    "means": lambda hidden, inputs, mask: 1 - squares(hidden, inputs).mean() / -2 + 0.1 * hidden.abs().mean(),
    "batch mean": lambda hidden, inputs, mask: squares(hidden, inputs).sum() / len(inputs),
    "mean of rows": lambda hidden, inputs, mask: squares(hidden, inputs).mean(1).mean(),
    "listed tokens": lambda *args: sum([CUT["tokens"](*args)]),
    "tokens": lambda hidden, inputs, mask: F.cross_entropy(hidden.mT, labels_of(inputs, mask)),
    "masked, with its weight": lambda *args: {"loss": masked(*args), "loss_weight": args[2].sum()},
}
WHOLE = {
    "contrastive": contrastive,
    "summed": lambda hidden, inputs, mask: 0.01 * squares(hidden, inputs).sum(),
    "masked": masked,
    "selected": lambda hidden, inputs, mask: squares(hidden, inputs)[mask].mean(),
    "fused": lambda hidden, inputs, mask: Fused.apply(hidden, mask),
    "pairs": pairs,
    "pairs, with a weight": lambda *args: {"loss": pairs(*args), "loss_weight": len(args[0])},
    "scaled tokens": lambda *args: 2 * CUT["tokens"](*args),
    "normalised": normalised,
    "rescaled mask": lambda hidden, inputs, mask: (squares(hidden, inputs) * mask / mask.float().mean()).mean(),
    "balanced classes": lambda hidden, inputs, mask: F.cross_entropy(
        hidden.mT, inputs.argmax(-1), 1 / (1 + F.one_hot(inputs.argmax(-1), WIDTH).sum((0, 1)))
    ),
    "fixed size": lambda hidden, inputs, mask: hidden.view(-1, 16, 4, WIDTH).square().mean(),
}


class Block(nn.Module):
    def __init__(self, norm=None):
        super().__init__()
        self.layer, self.norm, self.side_loss, self.routes = nn.Linear(WIDTH, WIDTH), norm, None, False
        self.dropout = nn.Dropout(0.0)

    def forward(self, hidden):
        change = self.dropout(self.layer(hidden))
        if self.routes:
            self.side_loss = change.square().mean()
        return hidden + (change if self.norm is None else self.norm(change.mT).mT).tanh()


class Stack(L.LightningModule):
    def __init__(self, kind="mean", has_batch_norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.kind = kind
        self.blocks = nn.ModuleList(Block(nn.BatchNorm1d(WIDTH) if has_batch_norm else None) for _ in range(4))

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

    def training_step(self, batch, batch_idx):
        return (CUT | WHOLE)[self.kind](self(batch[0]), *batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def plain_loop(model, batches):
    model = copy.deepcopy(model)
    optimizer = model.configure_optimizers()
    for index, batch in enumerate(batches):
        optimizer.zero_grad()
        output = model.training_step(batch, index)
        (output["loss"] if isinstance(output, dict) else output).backward()
        optimizer.step()
    return model


def check(model, name="pipeline_parallel", devices=2, accelerator="cpu", rows=16, **flags):
    """Returns the warning that batches run whole, if there is one."""
    batches = make_batches(rows)
    expected, run = plain_loop(model, batches), trainer_for(name, devices, accelerator, **flags)
    share = run.strategy.distributed_sampler_kwargs
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.fit(model, [[each[share["rank"] :: share["num_replicas"]] for each in batch] for batch in batches])
    assert_same_weights(model, expected.state_dict(), label=model.kind)
    said = [str(each.message) for each in caught if "runs each batch whole" in str(each.message)]
    return run.strategy.broadcast(said[0] if said else None)


@pytest.mark.long(but_for=["cpu"])
@on(2)
@in_ranks(2)
def test_each_kind_of_loss_gives_one_processs_update(accelerator):
    for kind, rows in itertools.product(CUT, breadth([24], [8, 16, 24])):
        assert check(Stack(kind), accelerator=accelerator, rows=rows) is None, kind
    assert check(Stack("mean of rows"), accelerator=accelerator, rows=8) is None
    for kind in WHOLE:
        assert "micro_batch_size" in str(check(Stack(kind), accelerator=accelerator)), kind
    assert "self.blocks.0.norm.running_mean" in check(Stack(has_batch_norm=True), accelerator=accelerator)


@pytest.mark.long
@in_ranks(4)
def test_with_sharded_stages():
    assert check(Stack("tokens"), "pd", 4, rows=32) is None
    assert check(Stack("masked, with its weight"), "pd", 4) is None
    assert check(Stack("fixed size"), "pd", 4, rows=32) is not None


@in_ranks(2)
def test_dropout_does_not_keep_a_batch_whole():
    model, run = Stack(), trainer_for("pipeline_parallel")
    for block in model.blocks:
        block.dropout.p = 0.5
    run.fit(model, make_batches())
    assert run.global_step == 3 and not run.strategy.ranks.pipeline.runs_batches_whole


class Meter:
    def __init__(self):
        self.total = 0


class Collecting(Stack):
    def __init__(self, counts_calls=False):
        super().__init__()
        self.recent, self.meter, self.calls, self.counts_calls = deque(maxlen=20), Meter(), 0, counts_calls
        self.by_name, self.listed = defaultdict(Meter), [Meter()]

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.recent.extend(batch[0][:, 0, 0].tolist())
        for meter in (self.meter, self.by_name["rows"], self.listed[0]):
            meter.total += len(batch[0])
        self.calls += self.counts_calls
        return loss


@in_ranks(2)
def test_what_the_step_counts_and_collects_is_one_processs():
    for counts_calls in (False, True):
        expected = plain_loop(model := Collecting(counts_calls), make_batches())
        said = check(model)
        assert (model.recent, model.meter.total, model.calls) == (expected.recent, 48, 3 * counts_calls)
        assert model.by_name["rows"].total == model.listed[0].total == 48
        assert "self.calls" in said if counts_calls else said is None


class Changing(Stack):
    """Its later steps differ from its first."""

    changes_at = 1

    def training_step(self, batch, batch_idx):
        is_later = batch_idx >= self.changes_at
        routers = self.blocks[:1] if self.kind.endswith("first block") else self.blocks
        for block in routers:
            block.routes = is_later if self.kind.startswith("auxiliary loss") else self.kind == "kept, and used later"
        hidden = batch[0]
        for block in self.blocks[:-1] if is_later and self.kind == "layer drop" else self.blocks:
            hidden = block(hidden)
        loss = hidden.square().mean()
        if self.kind == "contrastive":  # in a batch that is not checked beforehand
            loss = loss + int(batch_idx == 2) * (hidden.mean(1) @ hidden.mean(1).T).logsumexp(1).mean()
        if self.kind == "centred":
            scores = batch[0].sum((1, 2))
            loss = (hidden.square().mean((1, 2)) * (scores - scores.mean() if is_later else scores)).mean()
        if is_later and self.kind == "another mean":
            loss = loss + hidden.abs().mean()
        if is_later:
            loss = loss + sum(block.side_loss for block in self.blocks if block.side_loss is not None)
        return loss


LATER = {
    "auxiliary loss": r"value from inside blocks\.\d",
    "auxiliary loss of the first block": r"value from inside blocks\.0",
}


@in_ranks(2)
def test_what_begins_in_a_later_step_is_refused_before_its_update():
    cases = [(name, *case) for name in ("pipeline_parallel", "context_parallel") for case in LATER.items()]
    cases.append(("context_parallel", "layer drop", r"left the blocks before blocks\.3"))
    cases.append(("pipeline_parallel", "contrastive", "no longer give the whole batch's result"))
    for name, kind, message in cases:
        updates = []
        model = Changing(kind)
        model.changes_at = 2
        noting = LambdaCallback(on_before_optimizer_step=lambda *_, updates=updates: updates.append(1))
        with pytest.raises(MisconfigurationException, match=message):
            trainer_for(name, callbacks=[noting]).fit(model, make_batches())
        assert len(updates) == 2, (name, kind)
    assert "from inside the blocks" in check(Changing("auxiliary loss"))  # the second batch is tried beforehand
    for name in ("pipeline_parallel", "context_parallel"):
        check(Changing("kept, and used later"), name)
    assert check(Changing("another mean")) is None
    assert "statistic of the batch" in check(Changing("centred"))


class LaterStatistic(Stack):
    """From its third batch on, which is not checked beforehand, its targets depend on the whole batch."""

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), self.targets(batch[0], is_later=batch_idx >= 2))

    def targets(self, inputs, is_later):
        if self.kind == "computed later":
            return inputs - inputs.mean() if is_later else inputs
        if self.kind == "used later":
            centred = inputs - inputs.mean()
            return centred if is_later else inputs
        if self.kind == "a Python number":
            mean = inputs.mean().item()
            return inputs - (mean if is_later else 0.0)
        return inputs.flip(-1) if is_later else inputs


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.long)])
@in_ranks(2)
def test_a_later_change_without_a_gradient_is_seen_in_its_step(is_compiled):
    def model_of(kind):
        model = LaterStatistic(kind)
        if is_compiled:
            torch.compiler.reset()
            model.targets = torch.compile(model.targets, backend="aot_eager")
            for block in model.blocks:
                block.compile(backend="aot_eager")
        return model

    for kind in ("computed later", "used later", "a Python number"):
        run = trainer_for("pipeline_parallel")
        with pytest.raises(MisconfigurationException, match="no longer give the whole batch's result"):
            run.fit(model_of(kind), make_batches())
        assert run.global_step == 2, kind
    run = trainer_for("pipeline_parallel")
    run.fit(model := model_of("of each sample"), make_batches())
    assert_same_weights(model, plain_loop(LaterStatistic("of each sample"), make_batches()).state_dict())


class Projecting(Stack):
    """From some batch on, only micro-batches without weight use a layer of the first stage."""

    def __init__(self, begins_at):
        super().__init__("masked, with its weight")
        self.projection, self.begins_at = nn.Linear(WIDTH, WIDTH), begins_at

    def training_step(self, batch, batch_idx):
        inputs, mask = batch
        is_projected = batch_idx >= self.begins_at and not mask.any()
        return CUT[self.kind](self(self.projection(inputs) if is_projected else inputs), inputs, mask)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, weight_decay=0.1)


@on(2)
@in_ranks(2)
def test_a_parameter_that_only_empty_micro_batches_use_is_not_moved(accelerator):
    batches = make_batches(rows=4)
    for _, mask in batches:
        mask[:2] = False
        mask[3] = True
    run = trainer_for("pipeline_parallel", 2, accelerator, micro_batch_size=2)
    run.fit(model := Projecting(begins_at=0), batches)
    assert_same_weights(model, plain_loop(Projecting(begins_at=0), batches).state_dict())
    run = trainer_for("pipeline_parallel", 2, accelerator, micro_batch_size=2)
    if accelerator == "cpu":
        run.fit(model := Projecting(begins_at=2), batches)
        assert_same_weights(model, plain_loop(Projecting(begins_at=2), batches).state_dict())
    else:  # the weights are no longer read by then
        with pytest.raises(MisconfigurationException, match="Return the weight on the host"):
            run.fit(Projecting(begins_at=2), batches)
        assert run.global_step == 2


@in_ranks(2)
def test_under_fabric():
    for kind in ("tokens", "contrastive", "masked"):
        batches, module = make_batches(), Stack(kind)
        expected = plain_loop(module, batches)
        fabric = L.Fabric(strategy="pipeline_parallel", devices=2, accelerator="cpu")
        fabric.launch()
        model, optimizer = fabric.setup(module, module.configure_optimizers())
        for batch in batches:
            optimizer.zero_grad()
            with warnings.catch_warnings(record=True):
                fabric.forward_backward(model, lambda part: (CUT | WHOLE)[kind](model(part[0]), *part), batch)  # noqa: B023
            optimizer.step()
        assert fabric.strategy.ranks.pipeline.runs_batches_whole == (kind != "tokens")
        for own, reference in zip(module.parameters(), expected.parameters(), strict=True):
            if L.strategies.is_on_this_rank(own):
                torch.testing.assert_close(own, reference)


def test_stages_are_as_equal_as_they_can_be():
    def cost(sizes, starts):
        return sum(sum(sizes[start:stop]) ** 2 for start, stop in itertools.pairwise([*starts, len(sizes)]))

    draw = random.Random(0)
    for _ in range(100):
        sizes = [draw.choice([1, 1, 2, 9]) for _ in range(draw.randint(4, 10))]
        count = draw.randint(1, 4)
        every_way = ([0, *cuts] for cuts in itertools.combinations(range(1, len(sizes)), count - 1))
        assert cost(sizes, _balanced(sizes, count)) == min(cost(sizes, starts) for starts in every_way)


@in_ranks(2)
def test_the_first_step_grows_with_the_blocks_and_no_faster():
    def calls_for(blocks):
        model, calls = Stack(), itertools.count()
        model.blocks = nn.ModuleList(Block() for _ in range(blocks))
        run = trainer_for("pipeline_parallel", micro_batch_size=2)
        sys.setprofile(lambda *_: next(calls))
        try:
            run.fit(model, make_batches(rows=2, count=1))
        finally:
            sys.setprofile(None)
        return next(calls)

    assert calls_for(100) < 11 * calls_for(10)
