"""A teacher with a plan of its own is cut over the stages of a pipeline, and training equals a plain torch loop."""

import copy
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from split_kit import (
    VOCABULARY,
    check_equal,
    fit,
    in_ranks,
    language_model,
    make_batches,
    on,
    plain_loop,
    share,
    strategy_for,
    trainer_for,
)
from strategy_kit import assert_same_weights
from torch import nn

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.errors import MisconfigurationException
from fulmen.strategies import ModelParallelStrategy, is_on_this_rank


class Block(nn.Module):
    def __init__(self, width, new_width):
        super().__init__()
        self.up = nn.Linear(width, 32)
        self.down = nn.Linear(32, new_width)

    def forward(self, x):
        return self.down(self.up(x).tanh()) + x.mean(-1, keepdim=True)


class Stack(nn.Module):
    tensor_parallel_plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise", "head": "colwise_gather_output"}  # noqa: RUF012

    def __init__(self, widths):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, widths[0])
        self.blocks = nn.ModuleList(map(Block, widths, widths[1:]))
        self.head = nn.Linear(widths[-1], VOCABULARY)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x).mul_(0.9)  # in place, on what one stage sends and the next receives
        return self.head(x)


class Distilling(L.LightningModule):
    """`family` is "plain", "widening" for blocks that change the shape, or that of a Hugging Face model."""

    def __init__(self, family="plain", first="teacher", mode="no_grad", seed=0, **options):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        if family == "plain":
            self.student, self.teacher = Stack([8] * 5), Stack([12] * 9)
        elif family == "widening":
            self.student, self.teacher = Stack([4, 6, 6, 8, 10]), Stack([8, 8, 10, 10, 12])
        else:
            self.student = language_model(family, **options)
            self.teacher = language_model(family, num_hidden_layers=6, hidden_size=24)
        self.teacher.requires_grad_(mode == "trained").eval()

    def logits(self, name, batch):
        if self.hparams.family in ("plain", "widening"):
            return getattr(self, name)(batch["input_ids"])
        return getattr(self, name)(batch["input_ids"], batch["attention_mask"]).logits

    def teacher_logits(self, batch):
        contexts = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}
        with contexts.get(self.hparams.mode, lambda: torch.set_grad_enabled(torch.is_grad_enabled()))():
            return self.logits("teacher", batch)

    def forward(self, batch):
        if self.hparams.first == "teacher":
            wanted = self.teacher_logits(batch).softmax(-1)
            found = self.logits("student", batch).log_softmax(-1)
        else:
            found = self.logits("student", batch).log_softmax(-1)
            self.note(found)
            wanted = self.teacher_logits(batch).softmax(-1)
        counts = batch["labels"][:, 1:] != -100
        return -((wanted * found).sum(-1)[:, :-1] * counts).sum() / counts.sum()

    loss = forward

    def note(self, found):
        """Between the two calls, where the earlier stages have only a placeholder."""
        if self.training and self._trainer is not None:
            self.log("confidence", found.amax(-1).mean())

    def training_step(self, batch, batch_idx):
        return {"loss": self(batch), "loss_weight": tokens(batch)}

    def validation_step(self, batch, batch_idx):
        self.log("val", self(batch), batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.01, eps=1e-4)


def tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def planned(name="p", plans=("teacher",), **options):
    return strategy_for(name, submodule_plans=plans, **options)


def share_held(module):
    """Of a module's weights, on this rank."""
    held = [getattr(each, "_local_tensor", each).numel() for each in module.parameters()]
    return sum(held) / sum(each.numel() for each in module.parameters())


class Watching(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        self.share = share_held(module.teacher)
        self.runs_whole = trainer.strategy.ranks.pipeline.runs_batches_whole


def check(model, strategy, devices, most, accelerator="cpu", **flags):
    trainer = check_equal(model, strategy, devices, accelerator, callbacks=[watching := Watching()], **flags)
    assert 0 < watching.share < most and not watching.runs_whole
    return trainer


@on(2)
@in_ranks(2)
def test_a_teacher_before_or_after_its_student(accelerator):
    check(Distilling("plain", "teacher"), planned(), 2, 0.57, accelerator, batches=make_batches(2))
    check(Distilling("llama", "student"), planned(), 2, 0.52, accelerator, batches=make_batches(2))


@pytest.mark.long
@on(2)
@in_ranks(2)
@pytest.mark.parametrize("first", ["teacher", "student"])
def test_each_kind_of_teacher(accelerator, first):
    for family, mode in (
        ("plain", "frozen"),
        ("plain", "inference_mode"),
        ("plain", "trained"),
        ("widening", "no_grad"),
        ("llama", "frozen"),
        ("qwen3", "no_grad"),
        ("mixtral", "no_grad"),
    ):
        check(Distilling(family, first, mode), planned(), 2, 0.7, accelerator, accumulate=2)
    check(Distilling("llama", first, use_cache=False), planned(), 2, 0.52, accelerator, activation_checkpointing=True)
    model = Distilling("llama", first)
    model.student.gradient_checkpointing_enable()
    check(model, planned(), 2, 0.52, accelerator)


@pytest.mark.long
@on(4)
@in_ranks(4)
@pytest.mark.timeout(900)
@pytest.mark.parametrize("first", ["teacher", "student"])
def test_with_four_stages_and_with_each_other_dimension(accelerator, first):
    check(Distilling("plain", first), planned("pp"), 4, 0.35, accelerator)
    check(Distilling("plain", first), planned("tp"), 4, 0.35, accelerator)
    for name, most in (("pd", 0.27), ("tp", 0.33), ("pc", 0.27), ("pr", 0.52)):
        check(Distilling("llama", first), planned(name), 4, most, accelerator)


@in_ranks(2)
def test_own_cuts_validation_and_checkpoints():
    batches = make_batches(2)
    expected = plain_loop(Distilling(first="student"), batches)[0]
    plans = {"teacher": {"blocks": "teacher.blocks", "pipeline_cuts": "teacher.blocks.6"}}
    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    flags = {"callbacks": [saving, watching := Watching()], "enable_checkpointing": True}
    trainer = trainer_for(planned(plans=plans), **flags)
    trainer.fit(unbroken := Distilling(first="student"), batches, batches[:1])
    assert watching.share == pytest.approx([0.78, 0.34][trainer.global_rank], abs=0.02)
    assert trainer.callback_metrics["val"].item() == pytest.approx(expected(batches[0]).item(), abs=1e-5)
    assert trainer.callback_metrics["confidence"].item() < 0
    assert_same_weights(Distilling.load_from_checkpoint("step=2.ckpt"), expected.state_dict())

    for strategy, tolerance in ((planned(plans=plans), 0), ("fsdp", 1e-5)):
        fit(resumed := Distilling(first="student", seed=1), strategy, batches=batches, ckpt_path="step=1.ckpt")
        assert_same_weights(resumed, unbroken.state_dict(), tolerance)


@pytest.mark.long
@on(2)
@in_ranks(2)
def test_a_checkpoint_goes_to_and_from_other_strategies(accelerator):
    batches = make_batches(1)
    expected = plain_loop(Distilling("llama"), batches * 5)[0]
    strategies = ["ddp", planned(save_distributed_checkpoint=False), "p", planned(), "t"]
    for epoch, strategy in enumerate(strategies):
        flags = {"callbacks": [ModelCheckpoint(".", f"{epoch + 1}")], "enable_checkpointing": True}
        path = f"{epoch}.ckpt" if epoch else None
        model = Distilling("llama", seed=epoch)
        fit(model, strategy, 2, accelerator, batches, path, max_epochs=epoch + 1, **flags)
    assert_same_weights(model, expected.state_dict())


@pytest.mark.long
@on(2)
@in_ranks(2)
def test_a_pair_that_is_built_empty(accelerator):
    from transformers import AutoModelForCausalLM

    source = Distilling("llama", seed=3)
    trainer = trainer_for(planned(), accelerator=accelerator)
    with trainer.init_module(empty_init=True):
        model = Distilling("llama")
    for name in ("student", "teacher"):
        getattr(source, name).save_pretrained(folder := f"{name}-{trainer.global_rank}")
        L.load_weights(getattr(model, name), folder)
    trainer.fit(model, make_batches())
    assert share_held(model.teacher) < 0.52
    expected = plain_loop(source)[0]
    for name in ("student", "teacher"):
        L.save_weights(getattr(model, name), name)
        assert_same_weights(AutoModelForCausalLM.from_pretrained(name), getattr(expected, name).state_dict())
    with pytest.raises(MisconfigurationException, match="still sharded from an earlier run, in another way"):
        fit(model, "p", accelerator=accelerator)


@on(2, long="cuda")
@in_ranks(2)
def test_under_fabric(accelerator):
    batches = make_batches(2)
    expected, losses = plain_loop(Distilling(first="student"), batches)
    fabric = L.Fabric(accelerator=accelerator, strategy=planned(), devices=2)
    fabric.launch()
    pair = Distilling(first="student")
    model, optimizer = fabric.setup(pair, pair.configure_optimizers())
    batches = fabric.to_device(share(fabric.strategy, batches))
    for batch, loss in zip(batches, losses, strict=True):
        assert fabric.forward_backward(model, model, batch, weigh=tokens).item() == pytest.approx(loss, abs=1e-5)
        optimizer.step()
        optimizer.zero_grad()
    assert share_held(pair.teacher) < 0.57
    with torch.no_grad():
        assert model(batches[0]).item() == pytest.approx(expected(make_batches(1)[0]).item(), abs=1e-5)

    def past_the_model(batch):
        return pair.teacher_logits(batch).mean() + model(batch)

    with pytest.raises(MisconfigurationException, match=r"teacher\.blocks\.0 is cut into stages, but is called"):
        fabric.forward_backward(model, past_the_model, batches[0], 4)


class Noisy(Distilling):
    """Dropout follows the student's blocks, and the step then draws the teacher's input."""

    def __init__(self):
        super().__init__()
        self.student.head.register_forward_pre_hook(lambda _, args: F.dropout(args[0]))
        self.student.blocks[0].register_forward_pre_hook(lambda _, args: F.dropout(args[0]))
        self.drawn = lambda ids: None

    def forward(self, batch):
        found = self.student(batch["input_ids"])
        ids = torch.randint_like(batch["input_ids"], VOCABULARY)
        self.drawn(ids.tolist())
        return F.mse_loss(found, self.teacher(ids))


@pytest.mark.long
@on(2)
@in_ranks(2)
def test_all_stages_draw_the_same_between_the_two_calls(accelerator):
    model, drawn = Noisy(), []
    model.drawn = drawn.append
    trainer = fit(model, planned(), 2, accelerator, micro_batch_size=2)
    first, second = trainer.strategy.ranks.all_gather_object(drawn[-12:])
    assert first == second and len({str(each) for each in first}) == 12


class Following(Distilling):
    """The teacher is a moving average of the student."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.teacher.head.weight.mul_(2)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.lerp_(fast, 0.5)


@pytest.mark.long
@in_ranks(2)
def test_a_teacher_that_follows_its_student_in_a_hook():
    fit(expected := Following(), "single_device", 1)
    fit(model := Following(), planned())
    assert_same_weights(model, expected.state_dict())


def test_an_estimate_counts_a_share_of_the_teacher():
    def weights(strategy):
        return L.estimate(Distilling, make_batches(1), strategy=strategy, devices=2)[0].weights

    allocated = [math.ceil(each.nbytes / 512) * 512 for each in Distilling().teacher.blocks.parameters()]
    assert weights(strategy_for("p")) - weights(planned()) == sum(allocated) / 2


class Misusing(Distilling):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.scale = nn.Linear(1, 1)
        if how == "shared":
            self.teacher.blocks[0] = nn.Sequential(self.student.blocks[0])

    def forward(self, batch):
        ids = batch["input_ids"]
        if self.how == "twice":
            self.teacher(ids)
        if self.how == "never":
            return self.student(ids).mean()
        if self.how == "read early":
            scale = 1 if self.teacher(ids).isfinite().all() else 0
            return self.student(ids).mean() * scale
        if self.how == "chained":  # the first stage would need the last one's output
            ids = self.teacher(ids).argmax(-1)
            return self.student(ids).mean()
        return super().forward(batch)


@in_ranks(2)
def test_what_does_not_fit_the_model_is_named():
    for how, plans, message in (
        (None, ["teachers"], r"'teachers', which is no submodule of Misusing\. Did you mean 'teacher'"),
        (None, ["scale"], "scale has no repeated blocks"),
        (None, ["teacher", "student"], "no repeated blocks outside of teacher, student"),
        (None, {"teacher": {"blocks": "teacher.block"}}, r"Did you mean 'teacher\.blocks'"),
        (None, {"teacher": {"blocks": "teacher.head"}}, r"2 stages need as many blocks.*teacher\.head"),
        (None, {"teacher": {"pipeline_cuts": ["blocks.2"]}}, r"1 of 'teacher\.blocks\.1' to 'teacher\.blocks\.7'"),
        ("shared", ["teacher"], r"student\.blocks\.0 is also a part of teacher\.blocks\.0"),
    ):
        with pytest.raises(MisconfigurationException, match=message):
            fit(Misusing(how), planned(plans=plans), batches=make_batches(1))


@in_ranks(2)
def test_a_teacher_that_runs_twice_or_never_makes_the_stages_take_turns():
    for how in ("twice", "never"):
        fit(expected := Misusing(how), "single_device", 1, batches=make_batches(2))
        trainer = fit(model := Misusing(how), planned(), batches=make_batches(2))
        assert "teacher.blocks.0" in trainer.strategy.ranks.pipeline.obstacle
        assert_same_weights(model, expected.state_dict(), label=how)


@pytest.mark.long
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("chained", r"student\.blocks\.0 needs the output of teacher\.blocks\.7.*out of submodule_plans"),
        ("read early", r"output of teacher\.blocks\.7 are needed here.*Call both models before"),
    ],
)
def test_an_output_that_the_first_stage_lacks_ends_the_run(how, message):
    with pytest.raises(MisconfigurationException, match=message):
        fit(Misusing(how), planned(start_method="forkserver"))


@pytest.mark.long
@in_ranks(2)
def test_without_a_plan_the_teacher_stays_whole_and_a_note_says_so():
    notes = []
    logging.getLogger("fulmen").addFilter(lambda record: notes.append(record.getMessage()))
    logging.getLogger("fulmen").setLevel(logging.INFO)
    trainer = fit(model := Misusing("twice"), "p", callbacks=[watching := Watching()])
    assert watching.share == 1 and all(map(is_on_this_rank, model.parameters()))
    assert any("holds all of teacher.blocks" in note for note in notes) == trainer.is_global_zero


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"submodule_plans": ["teacher"], "pipeline_parallel_size": 1}, "submodule_plans has no effect"),
        ({"submodule_plans": [nn.Identity()]}, "Give the names of submodules"),
        ({"submodule_plans": True}, "Give the names of submodules"),
        ({"submodule_plans": {"teacher": "fsdp"}}, "Give a dict, which may have 'blocks'"),
        ({"submodule_plans": {"teacher": {"pipeline_cut": []}}}, "Did you mean 'pipeline_cuts'"),
        ({"submodule_plans": {"teacher": {"pipeline_cuts": 3}}}, "Give a list of the full names"),
        ({"submodule_plans": {"teacher": {"blocks": "blocks"}}}, "begins with 'teacher'"),
        ({"submodule_plans": ["teacher", "teacher.blocks"]}, "Keep one"),
        ({"submodule_plans": ["teacher"], "blocks": "teacher.blocks"}, "overlaps with 'teacher'"),
    ],
)
def test_the_argument_is_checked_before_any_rank_starts(options, message):
    with pytest.raises(MisconfigurationException, match=message):
        trainer_for(ModelParallelStrategy(**{"pipeline_parallel_size": 2, **options}))
