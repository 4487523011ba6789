"""A mean cross-entropy counts by its tokens: the update is that of the whole global batch, however it is divided."""

import copy

import pytest
import torch
import torch.nn.functional as F
from breadth import breadth
from gpu_kit import noting_waits
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import trainer
from split_kit import NAMES, Tuned, check_equal, in_ranks, on
from strategy_kit import assert_same_weights, ranks, whole
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import fulmen as L
from fulmen.callbacks import LambdaCallback
from fulmen.integrations.checkpointed_losses import counting_checkpointed_tokens
from fulmen.integrations.compiled_losses import count_compiled_tokens
from fulmen.integrations.loss_graph import is_mean_over_tokens, tokens_of_mean
from fulmen.strategies import DDPStrategy

WORDS, LENGTH = 7, 8
CRITERION = nn.CrossEntropyLoss()
CLASS_WEIGHTS = torch.arange(1.0, WORDS + 1)

LOSSES = {
    "plain": F.cross_entropy,
    "smoothed": lambda logits, labels: F.cross_entropy(logits, labels, label_smoothing=0.2),
    "class weights": lambda logits, labels: F.cross_entropy(logits, labels, CLASS_WEIGHTS.to(logits.device)),
    "nll": lambda logits, labels: F.nll_loss(logits.log_softmax(1), labels).float().mean(),
    "flat": lambda logits, labels: CRITERION(logits.mT.flatten(0, 1), labels.flatten()),
}


class Tagger(L.LightningModule):
    def __init__(self, kind="plain", penalty=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.penalty = kind, penalty
        self.embedding, self.head = nn.Embedding(WORDS, 4), nn.Linear(4, WORDS)

    def forward(self, batch):
        loss = LOSSES[self.kind](self.head(self.embedding(batch[0])).mT, batch[1])
        return loss + self.penalty * self.head.weight.square().sum() if self.penalty else loss

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self(batch))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)


class Slow(Tagger):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def rows_with(*counts, seed=0):
    """A batch whose rows have that many labels."""
    words = torch.randint(WORDS, (2, len(counts), LENGTH), generator=torch.Generator().manual_seed(seed))
    return words[0], words[1].masked_fill(torch.arange(LENGTH) >= torch.tensor(counts)[:, None], -100)


UPDATES = [rows_with(8, 1, 0, 3, 2, 2, 8, 5), rows_with(0, 0, 0, 0, 1, 8, 0, 4, seed=1), rows_with(*[1, 8] * 4, seed=2)]


def plain_loop(model, updates=UPDATES):
    model = copy.deepcopy(model).cpu()
    optimizer = model.configure_optimizers()
    for batch in updates:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    return model.state_dict()


def divided(strategy, accumulate=1, updates=UPDATES):
    share = strategy.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
    batches = [part for words, labels in updates for part in zip(words.chunk(accumulate), labels.chunk(accumulate))]  # noqa: B905
    return [[rows[share["rank"] :: share["num_replicas"]] for rows in batch] for batch in batches]


def check(model, updates=UPDATES, **flags):
    expected, run = plain_loop(model, updates), trainer(**flags)
    run.fit(model, divided(run.strategy, run.accumulate_grad_batches, updates))
    assert_same_weights(model, expected, label=f"{model.kind} {flags}")
    return run


@settings(max_examples=breadth(25, 250))
@given(
    counts=st.lists(st.integers(0, LENGTH), min_size=16, max_size=16),
    kind=st.sampled_from(sorted(LOSSES)),
    penalty=st.sampled_from([0.0, 0.1]),
    accumulate=st.sampled_from([1, 2, 4]),
    division=st.sampled_from([{}, {"micro_batch_size": 1}, {"micro_batch_size": 3}, {"strategy": "dp", "devices": 2}]),
)
def test_any_division_in_one_process(counts, kind, penalty, accumulate, division):
    counts[3], counts[12] = counts[3] or 1, counts[12] or 1
    updates = [rows_with(*counts[:8]), rows_with(*counts[8:], seed=1)]
    check(Tagger(kind, penalty), updates, accumulate_grad_batches=accumulate, **division)


@pytest.mark.long(but_for=["cuda"])
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))])
@ranks(2)
def test_over_ranks(accelerator):
    divisions = [{}, {"accumulate_grad_batches": 4}, {"accumulate_grad_batches": 2, "micro_batch_size": 1}]
    for name in ("ddp", "ddp_find_unused_parameters_true", "ddp_sharded", "fsdp"):
        for division in divisions:
            check(Tagger(), strategy=name, devices=2, accelerator=accelerator, **division)
    check(Tagger("smoothed"), strategy=DDPStrategy(static_graph=True), devices=2, accelerator=accelerator)
    check(Tagger(), strategy="ddp", devices=2, accelerator=accelerator, micro_batch_size="auto")


@on(2, long="cuda")
@in_ranks(2)
def test_a_hugging_face_models_own_loss(accelerator):
    for name in breadth(("ddp", "pipeline_parallel"), ("ddp", "fsdp", *NAMES)):
        check_equal(Tuned(weighs=False), name, accelerator=accelerator, accumulate=2)


@pytest.mark.long(but_for=["pd"])
@pytest.mark.parametrize("name", ["pd", pytest.param("pr", marks=pytest.mark.long), "td"])
@in_ranks(4)
def test_a_split_model_over_data_ranks(name):
    check_equal(Tuned("gpt", weighs=False), name, devices=4, accumulate=2)


@pytest.mark.long(but_for=["submodule"])
@pytest.mark.parametrize("what", ["the step", "a submodule"])
def test_compiled(what):
    model = Tagger("class weights" if what == "the step" else "flat")
    expected = plain_loop(model)
    if what == "a submodule":
        model.compile(backend="aot_eager", fullgraph=True)
    options = {"backend": "aot_eager", "fullgraph": True} if what == "the step" else None
    run = trainer(accumulate_grad_batches=2, compile=options)
    run.fit(model, divided(run.strategy, 2))
    assert_same_weights(model, expected)


def with_a_term(logits, labels):
    loss = cross_entropy(logits, labels, CLASS_WEIGHTS.to(logits.device), label_smoothing=0.1).float()
    loss += 0.1 * logits.square().mean()
    return loss


def across_a_graph_break(logits, labels):
    loss = nn.CrossEntropyLoss()(logits, labels)
    torch._dynamo.graph_break()
    return logits.mean() + loss


HIDDEN = {
    "plain": (F.cross_entropy, 2),
    "with a term": (with_a_term, 4),
    "across a graph break": (across_a_graph_break, 2),
    "checkpointed": (lambda *args: checkpoint(with_a_term, *args, use_reentrant=False), 4),
    "ignoring a class": (lambda logits, labels: F.nll_loss(logits, labels.abs() % 7, ignore_index=0), 2),
    "scaled": (lambda *args: 2 * cross_entropy(*args), None),
    "scaled in place": (lambda *args: cross_entropy(*args).mul_(2), None),
    "twice": (lambda logits, labels: cross_entropy(logits, labels) + cross_entropy(-logits, labels), None),
    "summed": (lambda *args: cross_entropy(*args, reduction="sum"), None),
    "probabilities": (lambda logits, labels: cross_entropy(logits, logits.detach().softmax(1)), None),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_compiling_or_a_reentrant_checkpoint_hides_no_count(kind):
    function, expected = HIDDEN[kind]
    arguments = torch.randn(3, WORDS, requires_grad=True), torch.tensor([0, -100, 2])
    count_compiled_tokens()
    with counting_checkpointed_tokens():
        checkpointed = checkpoint(function, *arguments, use_reentrant=True)
    compiled = torch.compile(lambda *args: function(*args), backend="aot_eager")(*arguments)
    torch.compiler.reset()
    eager = function(*arguments)
    for loss in (eager, checkpointed, compiled):
        assert tokens_of_mean(loss) == expected
        assert is_mean_over_tokens(loss) == is_mean_over_tokens(eager)
        torch.testing.assert_close(loss, eager)


class Checkpointed(Tagger):
    def forward(self, batch):
        def loss_of(hidden):
            return cross_entropy(self.head(hidden).mT, batch[1]) + 0.1 * self.head.weight.square().sum()

        return checkpoint(loss_of, self.embedding(batch[0]), use_reentrant=True)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inside_a_reentrant_checkpoint(accelerator):
    check(Checkpointed(), accumulate_grad_batches=2, accelerator=accelerator, devices=1)


@pytest.mark.long
@ranks(2)
def test_compiled_with_a_term_over_ranks():
    for name in ("ddp", "fsdp"):
        check(Tagger(penalty=0.1), strategy=name, devices=2, compile=True)


class Logging(Tagger):
    def training_step(self, batch, batch_idx):
        loss = self(batch)
        self.log("loss", loss.detach(), on_epoch=True, sync_dist=True)
        self.log("labels", (batch[1] >= 0).sum(), on_step=False, on_epoch=True)
        return loss


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))])
@ranks(2)
def test_a_rank_without_tokens_does_not_spoil_the_logged_loss(accelerator):
    batch = rows_with(0, 3, 0, 5)
    expected = pytest.approx(Logging()(batch).item())
    logged = check(Logging(), [batch], strategy="ddp", devices=2, accelerator=accelerator).callback_metrics
    assert logged["loss_epoch"].item() == expected and logged["loss_step"].item() == expected
    assert logged["labels"].item() == 4
    batch = rows_with(0, 0, 3, 5)
    flags = {"accelerator": accelerator, "devices": 1, "accumulate_grad_batches": 2, "micro_batch_size": 1}
    logged = check(Logging(), [batch], **flags).callback_metrics
    assert logged["loss_epoch"].item() == pytest.approx(Logging()(batch).item())


def test_equal_counts_keep_the_bits_of_a_plain_loop():
    batches = [rows_with(3, 5, 7, seed=seed) for seed in range(6)]
    expected = Tagger()
    optimizer = expected.configure_optimizers()
    for index, batch in enumerate(batches):
        (expected(batch) / 3).backward()
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    trainer(accumulate_grad_batches=3).fit(model := Tagger(), batches)
    assert_same_weights(model, expected.state_dict(), 0)


def test_a_nearly_empty_first_batch_does_not_make_float16_overflow():
    words = torch.randint(WORDS, (4, 256), generator=torch.Generator().manual_seed(0))
    few = torch.full_like(words, -100).index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(1))
    scaler = torch.amp.GradScaler("cpu", init_scale=2**11)
    run = trainer(accumulate_grad_batches=2, plugins=[L.plugins.MixedPrecision("16-mixed", "cpu", scaler)])
    run.fit(model := Slow(), [(words, few), (words, words)] * 2)
    assert scaler.get_scale() == 2**11
    assert_same_weights(model, plain_loop(Slow(), [(torch.cat([words, words]), torch.cat([few, words]))] * 2), 1e-3)


def test_a_line_search_sees_the_whole_batchs_loss():
    def with_lbfgs():
        model = Tagger().double()
        model.configure_optimizers = lambda: torch.optim.LBFGS(
            model.parameters(), max_iter=3, line_search_fn="strong_wolfe"
        )
        return model

    trainer(precision="64-true").fit(expected := with_lbfgs(), UPDATES[1:])
    trainer(precision="64-true", micro_batch_size=3).fit(model := with_lbfgs(), UPDATES[1:])
    assert_same_weights(model, expected.state_dict())


def test_what_the_step_has_scaled_or_summed_is_left_alone():
    logits, labels = torch.randn(3, 4, requires_grad=True), torch.tensor([0, -100, 2])
    mean = F.cross_entropy(logits, labels)
    assert tokens_of_mean(mean) == tokens_of_mean(mean - logits.mean() + 0.1 * mean) == 2
    for loss in (mean * 2, mean + mean.clone(), mean.exp(), F.cross_entropy(logits, labels, reduction="sum")):
        assert tokens_of_mean(loss) is None


@pytest.mark.parametrize("division", [{"micro_batch_size": 1}, {"strategy": "dp", "devices": 4}])
def test_the_logged_and_the_returned_loss_are_the_whole_batchs(division):
    returned = []
    noting = LambdaCallback(on_train_batch_end=lambda *args: returned.append(args[2]["loss"]))
    expected = Tagger()(UPDATES[1]).item()
    run = check(Tagger(), UPDATES[1:2], callbacks=[noting], **division)
    assert run.callback_metrics["loss"].item() == pytest.approx(expected) == returned[0].item()


class Changing(Tagger):
    """Its first update has another loss, and in its second one rank has none."""

    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            return self.head(self.embedding(batch[0])).square().mean()
        return None if batch_idx == 1 and self.global_rank == 1 else self(batch)


@ranks(2)
def test_a_cross_entropy_that_begins_later():
    expected = Changing()
    optimizer = expected.configure_optimizers()
    for loss_of in (
        lambda: expected.training_step(UPDATES[0], 0),
        lambda: expected([rows[::2] for rows in UPDATES[1]]),
        lambda: expected(UPDATES[2]),
    ):
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()
    run = trainer(strategy="ddp", devices=2)
    run.fit(model := Changing(), divided(run.strategy))
    assert_same_weights(model, expected.state_dict())


@pytest.mark.long(but_for=["cuda"])
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))])
@ranks(2)
def test_resuming_inside_a_window(accelerator):
    def save(run, module, outputs, batch, index):
        if index == 2:
            run.save_checkpoint("inside.ckpt")

    flags = {"devices": 2, "accelerator": accelerator, "accumulate_grad_batches": 4}
    check(unbroken := Tagger(), strategy="ddp", callbacks=[LambdaCallback(on_train_batch_end=save)], **flags)
    for name, tolerance in (("ddp", 0), ("fsdp", 1e-5)):
        run = trainer(strategy=name, **flags)
        run.fit(resumed := Tagger(), divided(run.strategy, 4), ckpt_path="inside.ckpt")
        assert_same_weights(resumed, unbroken.state_dict(), tolerance, name)


@pytest.mark.gpu(count=2)
@ranks(2)
def test_the_host_does_not_wait_and_a_graph_replays_it():
    counts = torch.randint(9, (22, 8), generator=torch.Generator().manual_seed(0))
    updates = [rows_with(*each) for each in counts.tolist()]
    for flags in ({}, {"accumulate_grad_batches": 2}, {"accumulate_grad_batches": 2, "cuda_graph": True}):
        late_waits = []
        with noting_waits() as waits:

            def note(run, *_, waits=waits, late_waits=late_waits):
                places = waits()
                late_waits += places if run.global_step > 20 else []

            flags |= {"strategy": "ddp", "devices": 2, "accelerator": "cuda"}
            check(Slow(), updates, callbacks=[LambdaCallback(on_train_batch_end=note)], **flags)
        assert late_waits == [], flags


@pytest.mark.long(but_for=["cuda"])
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))])
@ranks(2)
def test_fabrics_forward_backward(accelerator):
    def tokens(batch):
        return (batch[1] != -100).sum()

    for name, size, weigh in [("ddp", None, None), ("ddp", 1, None), ("fsdp", 3, None), ("ddp", 1, tokens)]:
        fabric = L.Fabric(strategy=name, devices=2, accelerator=accelerator)
        fabric.launch()
        expected, module = Slow(), Slow()
        model = fabric.setup_module(module)
        optimizer = fabric.setup_optimizers(module.configure_optimizers())
        for index, batch in enumerate(divided(fabric.strategy)):  # one update of all three
            with fabric.no_backward_sync(model, enabled=index < 2):
                loss = fabric.forward_backward(model, model, fabric.to_device(batch), size, weigh)
            assert loss.item() == pytest.approx(expected(batch).item(), rel=1e-5)
        optimizer.step()
        sum(map(expected, UPDATES)).backward()
        expected.configure_optimizers().step()
        found = {key: value.cpu() for key, value in whole(module.state_dict()).items()}
        torch.testing.assert_close(found, dict(expected.state_dict()), msg=f"{name} {size} {weigh}")
