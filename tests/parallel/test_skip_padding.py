"""`skip_padding` computes only real tokens where that changes nothing, and all positions where it would."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from breadth import breadth
from language_kit import BOTH, Products, check_flags, in_small, padded_batches
from split_kit import VOCABULARY, Tuned, fit, on, trainer_for
from strategy_kit import assert_same_weights

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.errors import MisconfigurationException

SKIPPING = "compute only real tokens"
READ = "the step depends on its results at padded positions"
SKIP = {"skip_padding": True}
INNER_WIDTH = 24


class WithLoss(Tuned):
    def training_step(self, batch, batch_idx):
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        return self.step(self, self.lm(**inputs, output_hidden_states=True), batch)


def with_loss(step):
    """The step is a function of the module, the model's output and the batch."""
    module = WithLoss()
    module.step = step
    module.kept = []
    return module


def next_word(module, output, batch):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def masked_mean(module, output, batch):
    mask = batch["attention_mask"].unsqueeze(-1)
    states = output.hidden_states[-1] + output.hidden_states[1]
    return ((states / states.norm(dim=-1, keepdim=True) * mask).sum(1) / mask.sum(1)).sin().mean()


def preference(module, output, batch):
    labels = batch["labels"][:, 1:]
    chosen = output.logits[:, :-1].log_softmax(-1).gather(2, labels.clamp(min=0).unsqueeze(2)).squeeze(2)
    return -F.logsigmoid(torch.sub(*(chosen * (labels >= 0)).sum(1).chunk(2))).mean()


def with_accuracy(module, output, batch):
    module.log("accuracy", (output.logits[:, :-1].argmax(-1) == batch["labels"][:, 1:]).float().mean())
    return next_word(module, output, batch)


def with_unmasked_metric(module, output, batch):
    module.log("confidence", output.logits.detach().softmax(-1).amax(-1).mean())
    return next_word(module, output, batch)


def keeping(module, output, batch):
    module.kept.append(output.hidden_states[-1].detach())
    return next_word(module, output, batch)


def unmasked_labels(module, output, batch):
    return next_word(module, output, {"labels": batch["input_ids"]})


def unmasked_mean(module, output, batch):
    return next_word(module, output, batch) + 1e-3 * output.hidden_states[1].square().mean()


@on(1)
@pytest.mark.parametrize("shortest_row", [1, 100])
def test_the_blocks_get_only_real_tokens_with_padding_on_either_side(accelerator, shortest_row):
    cases = [("llama", "right", 0, {}), ("mistral", "left", 2, {}), ("gemma2", "both", 2, {"lora": True})]
    for family, side, prompt, options in breadth(cases[shortest_row == 1 :][:2], cases):
        batches = padded_batches(3, side, prompt)
        plain = Tuned(family, **options)
        model = copy.deepcopy(plain)
        fit(plain, "auto", 1, accelerator, batches)
        products = Products()
        model.on_train_batch_start = lambda *_, products=products: products.shapes.clear()
        with in_small(shortest_row), products:
            fit(model, "auto", 1, accelerator, batches, **SKIP)
        assert_same_weights(model, plain.state_dict())
        assert products.most_rows(INNER_WIDTH) == batches[-1]["attention_mask"].sum()


def test_padded_positions_that_have_a_label_are_computed():
    assert SKIPPING in check_flags(Tuned("llama"), batches=padded_batches(side="left"))
    # Eager attention gives such a position the mean of its whole row.
    eager = Tuned("llama", attn_implementation="eager")
    assert "its labels depend on the padded positions" in check_flags(eager, batches=padded_batches(side="left"))
    unmasked = [batch | {"labels": batch["input_ids"]} for batch in padded_batches()]
    assert "its labels depend on the padded positions" in check_flags(Tuned("llama"), batches=unmasked)


@on(1, long="cuda")
@pytest.mark.parametrize("flags", [BOTH, SKIP], ids=["fused", "not fused"])
def test_padding_is_skipped_only_if_the_step_does_not_read_it(accelerator, flags):
    for step in (masked_mean, preference, with_accuracy):
        said = check_flags(with_loss(step), accelerator=accelerator, flags=flags)
        assert SKIPPING in said and "all positions" not in said, step
    for step in (with_unmasked_metric, unmasked_labels, unmasked_mean):
        said = check_flags(with_loss(step), accelerator=accelerator, flags=flags)
        assert said.count(READ) == 1 and SKIPPING not in said, step


def test_results_that_the_step_keeps_have_all_positions():
    plain, model = with_loss(keeping), with_loss(keeping)
    fit(plain, "auto", 1, batches=padded_batches())
    with in_small() as notes:
        fit(model, "auto", 1, batches=padded_batches(), **BOTH)
    assert "holds earlier results" in notes.text
    torch.testing.assert_close(model.kept, plain.kept, rtol=1e-4, atol=1e-4)


@on(1)
@pytest.mark.parametrize("late", [unmasked_labels, unmasked_mean])
def test_a_loss_that_begins_to_read_padding_stops_before_the_update(accelerator, late):
    model = with_loss(lambda module, *rest: (next_word if module.global_step < 3 else late)(module, *rest))
    trainer = trainer_for("auto", 1, accelerator, **BOTH)
    with in_small(), pytest.raises((MisconfigurationException, RuntimeError), match="now depends on padded positions"):
        trainer.fit(model, padded_batches())
    assert trainer.global_step == 3


def test_a_router_s_loss_and_layers_that_mix_positions():
    experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    assert SKIPPING in check_flags(Tuned("mixtral", **experts))
    mixed = Tuned("lfm2", layer_types=["full_attention", "conv", "full_attention"], block_ff_dim=24)
    said = check_flags(mixed, batches=padded_batches(side="left", prompt=2))
    assert "from lm.model.layers.2 on, as lm.model.layers.1 mixes positions" in said


class Shifting(torch.nn.Module):
    """It mixes positions with no layer that is known for that."""

    def forward(self, hidden):
        return 0.1 * hidden.roll(1, 1)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, hidden):
        if self.training:
            self.total += hidden.detach().mean()
        return hidden


def test_a_block_with_a_part_or_a_hook_of_the_user_s_computes_all_positions():
    for part, reason in ((Shifting(), "mixes positions outside of its attention"), (Counting(), "keeps a statistic")):
        model = Tuned("llama")
        model.lm.model.layers[2].mlp = part
        assert reason in check_flags(model)
    model = Tuned("llama")
    model.lm.model.layers[2].mlp.register_forward_hook(lambda *_: None)
    assert "has a hook" in check_flags(model)


@on(1, long="cuda")
def test_recomputing_of_each_kind_and_micro_batches(accelerator):
    said = check_flags(Tuned("llama", use_cache=False), accelerator=accelerator, activation_checkpointing=True)
    assert SKIPPING in said
    for reentrant in (False, True):
        model = Tuned("llama", use_cache=False)
        model.lm.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert SKIPPING in check_flags(model, accelerator=accelerator)
    assert SKIPPING in check_flags(Tuned("llama", weighs=False), accelerator=accelerator, micro_batch_size=3)


def test_a_cache_from_a_packed_pass_can_be_continued():
    plain = Tuned("llama").lm
    model = L.Fabric(accelerator="cpu", **BOTH).setup(copy.deepcopy(plain))
    with in_small() as notes, torch.no_grad():
        for batch in padded_batches(side="left", prompt=2):
            mask = F.pad(batch["attention_mask"], (0, 1), value=1)
            results = []
            for each in (plain, model):
                cache = each(**batch).past_key_values
                results.append(each(batch["input_ids"][:, -1:], mask, past_key_values=cache).logits)
            torch.testing.assert_close(*results)
    assert SKIPPING in notes.text


@on(1, long="cuda")
def test_a_resumed_run_has_the_same_bits(accelerator):
    def run(**options):
        L.seed_everything(0)
        model = Tuned("llama", adam=True, attention_dropout=0.1)
        saving = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
        with in_small():
            fit(model, "auto", 1, accelerator, padded_batches(), callbacks=[saving], **options, **flags)
        return model.state_dict()

    flags = BOTH | {"enable_checkpointing": True}
    expected = run()
    for step in (1, 3):
        torch.testing.assert_close(run(ckpt_path=f"saved/step={step}.ckpt"), expected, rtol=0, atol=0)


def test_a_loop_under_fabric_resumes_with_the_same_bits():
    def run(start, stop):
        fabric = L.Fabric(accelerator="cpu", **BOTH)
        lm = Tuned("llama").lm
        model, optimizer = fabric.setup(lm, torch.optim.SGD(lm.parameters(), 0.1))
        state = {"model": model, "optimizer": optimizer}
        if start:
            fabric.load("state.ckpt", state)
        for batch in padded_batches(5)[start:stop]:
            output = model(batch["input_ids"], batch["attention_mask"])
            fabric.backward(next_word(None, output, batch))
            optimizer.step()
            optimizer.zero_grad()
        fabric.save("state.ckpt", state)
        return model.state_dict()

    with in_small() as notes:
        expected = run(0, 5)
        run(0, 3)
        torch.testing.assert_close(run(3, 5), expected, rtol=0, atol=0)
    assert SKIPPING in notes.text and "whole" not in notes.text


@pytest.mark.gpu
def test_a_step_waits_for_the_device_once_at_most():
    pretend_cuda = pytest.importorskip("pretend_cuda")

    class Twice(Tuned):
        def training_step(self, batch, batch_idx):
            return self.lm(**batch["first"]).loss + self.lm(**batch["second"]).loss

        def on_train_batch_start(self, *_):
            self.start = pretend_cuda.waits() + pretend_cuda.blocking_uploads()

        def on_train_batch_end(self, *_):
            self.waits = pretend_cuda.waits() + pretend_cuda.blocking_uploads() - self.start

    pairs = zip(padded_batches(3), padded_batches(3, seed=1), strict=True)
    batches = [{"first": first, "second": second} for first, second in pairs]
    waits = []
    for flags in ({}, BOTH, {"fused_loss": True}):
        model = Twice("llama")
        with in_small() as notes:
            trainer_for("auto", 1, "cuda", **flags).fit(model, batches)
        assert "all positions" not in notes.text
        waits.append(model.waits)
    assert waits[1:] == [waits[0] + 1] * 2  # transformers reads each mask itself


def attention_by_rows(query, key, value, starts, _, longest, __, *, scale, window_size):
    """What torch documents of its variable-length kernel, which needs a real card."""
    lengths = starts.diff().tolist()
    assert starts.dtype == torch.int32 and longest == max(lengths) and query.element_size() == 2
    rows = zip(*(each.transpose(0, 1).split(lengths, 1) for each in (query, key, value)), strict=True)
    results = [F.scaled_dot_product_attention(*row, is_causal=window_size == (-1, 0), scale=scale) for row in rows]
    return torch.cat(results, 1).transpose(0, 1)


@pytest.mark.gpu
def test_variable_length_attention_is_used_only_if_it_gives_the_padded_result():
    def losses(kernel, family="llama", **flags):
        with in_small() as notes, mock.patch("torch.nn.attention.varlen.varlen_attn", side_effect=kernel) as called:
            trainer = fit(Tuned(family), "auto", 1, "cuda", padded_batches(), precision="bf16-mixed", **flags)
        return float(trainer.callback_metrics["train_loss"]), called.call_count, notes.text

    expected, _, _ = losses(None)
    loss, calls, _ = losses(attention_by_rows, **SKIP)
    assert loss == pytest.approx(expected, rel=0.01) and calls == 3 * 3  # each layer's check, and two steps
    for kernel, fault in ((lambda query, *_, **__: query, "gives another result"), (RuntimeError("no"), "fails (no)")):
        loss, calls, said = losses(kernel, **SKIP)
        assert loss == pytest.approx(expected, rel=0.01) and calls == 3 and said.count(fault) == 1
    assert losses(attention_by_rows, "mistral", **SKIP)[1] == 0  # its window is shorter than a row


def test_validation_skips_padding_and_prediction_does_not():
    class Evaluated(Tuned):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(batch))

        def predict_step(self, batch, batch_idx):
            return self.lm(**batch).logits

    results = []
    for flags in ({}, BOTH):
        trainer = trainer_for("auto", 1, **flags)
        with in_small() as notes:
            (metrics,) = trainer.validate(Evaluated(), padded_batches(), verbose=False)
            results.append([torch.tensor(metrics["loss"]), *trainer.predict(Evaluated(), padded_batches())])
    torch.testing.assert_close(*results)
    assert SKIPPING in notes.text and results[1][1].size(-1) == VOCABULARY
