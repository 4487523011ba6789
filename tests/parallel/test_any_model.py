"""Models that were written with no thought of being split: plans are inferred, and all lists of blocks are cut."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from breadth import breadth
from split_kit import Tuned, check_equal, fit, in_ranks, make_batches, on, strategy_for, trainer_for
from strategy_kit import assert_same_weights
from torch import nn

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.parallel.tensor.features import GUESSES, Pair, even_features, lay_out
from fulmen.strategies import is_on_this_rank

ODD_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 18}


class Notes(logging.Handler):
    def __init__(self):
        super().__init__()
        self.text = ""
        logging.getLogger("fulmen").setLevel(logging.INFO)
        logging.getLogger("fulmen").handlers = [self]

    def emit(self, record):
        self.text += record.getMessage() + "\n"


def heads_seen(model):
    """Gets how many heads each call of attention runs on this rank."""
    seen = []
    projection = next(each for name, each in model.named_modules() if name.endswith("o_proj"))
    projection.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].size(-1) // 4))
    return seen


@on(2, long="cuda")
@in_ranks(2)
def test_heads_that_do_not_divide_and_fused_layers_are_really_split(accelerator):
    for family, options, heads in (
        ("llama", ODD_HEADS | {"lora": True}, (6, 3)),
        ("phi3", {"num_key_value_heads": 1}, (2, 2)),
    ):
        notes = Notes()
        model = Tuned(family, **options)
        seen = heads_seen(model)
        trainer = check_equal(model, "tensor_parallel", 2, accelerator)
        assert seen[-1] == heads[trainer.global_rank]
        assert "gathered" not in notes.text
    check_equal(Tuned("llama", **ODD_HEADS), "context_parallel", 2, accelerator)
    assert "whole sequence" not in notes.text


@pytest.mark.long
@in_ranks(4)
def test_more_ranks_than_heads_of_keys():
    model = Tuned("llama", **ODD_HEADS)
    seen = heads_seen(model)
    trainer = check_equal(model, "tensor_parallel", 4)
    assert seen[-1] == (2, 1, 3, 3)[trainer.global_rank]
    check_equal(Tuned("phi3", **ODD_HEADS), "td", 4)
    check_equal(Tuned("llama", **ODD_HEADS), "tc", 4)


def test_each_layout_gives_every_query_to_one_rank_with_its_keys():
    for heads, keys, ranks in [(h, k, r) for h in (2, 6, 9, 12) for k in (1, 2, 3, h) for r in (2, 3, 4, 8)]:
        if heads % keys:
            continue
        owner = nn.Module()
        owner.head_dim = 2
        query, key, out = nn.Linear(4, 2 * heads), nn.Linear(4, 2 * keys), nn.Linear(2 * heads, 4)
        layout = lay_out([Pair([query, key, key], [out], [owner])], GUESSES[0], 0, ranks)
        if layout is None:  # a rank would have no head
            assert -(-ranks // keys) > heads // keys
            continue
        of_queries = layout.features.get(query, even_features(2 * heads, ranks))
        of_keys = layout.features.get(key, even_features(2 * keys, ranks))
        assert [feature for (own,) in of_queries for feature in own] == list(range(2 * heads))
        for (own_queries,), (own_keys,) in zip(of_queries, of_keys, strict=True):
            needed = {feature // 2 // (heads // keys) for feature in own_queries}
            assert needed == {feature // 2 for feature in own_keys}


@in_ranks(2)
def test_a_run_says_its_share_and_what_stays_whole():
    notes = Notes()
    plan = {"lm.model.embed_tokens": "replicate", "lm.model.layers.*.mlp": "replicate"}
    trainer = check_equal(Tuned(), strategy_for("t", tensor_parallel_plan=plan))
    if trainer.is_global_zero:
        assert (
            "A rank holds 80% of the weights. Whole on every rank: lm.model.layers.*.mlp.gate_proj (16%)" in notes.text
        )


@in_ranks(2)
def test_a_step_may_read_split_weights():
    class Reading(Tuned):
        def loss(self, batch):
            hidden = self.lm.model(batch["input_ids"]).last_hidden_state
            penalty = sum(each.square().sum() for each in self.parameters())
            return F.linear(hidden, self.lm.lm_head.weight).logsumexp(-1).mean() + 0.01 * penalty

    check_equal(Reading(), "tensor_parallel")


@in_ranks(2)
def test_attention_maps_are_those_of_all_heads():
    class Attending(Tuned):
        def loss(self, batch):
            output = self.lm(**batch, output_attentions=True)
            return output.loss + output.attentions[1].std(1).mean()

    for name in ("tensor_parallel", "pipeline_parallel"):
        check_equal(Attending(attn_implementation="eager"), name)


@on(2, long="cuda")
@in_ranks(2)
def test_a_routers_loss_and_hidden_states(accelerator):
    class Using(Tuned):
        def loss(self, batch):
            output = self.lm(**batch, output_hidden_states=True, use_cache=False)
            return output.loss + output.hidden_states[1][:, -1].square().mean()

        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(batch))

    for name in ("pipeline_parallel", "context_parallel"):
        model = Using("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
        check_equal(model, name, 2, accelerator, activation_checkpointing=True)
        expected = model.loss(make_batches(1)[0]).item()
        (found,) = trainer_for(name, 2, accelerator).validate(model, make_batches(1), verbose=False)
        assert found["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.long
@on(4)
@in_ranks(4)
def test_a_routers_loss_in_two_dimensions(accelerator):
    for name in ("pc", "tp", "tc"):
        check_equal(Tuned("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), name, 4, accelerator)


@pytest.mark.long
@in_ranks(2)
def test_generation():
    class Generating(Tuned):
        def predict_step(self, batch):
            return self.lm.generate(batch["input_ids"][:2, :4], max_new_tokens=4, do_sample=False).tolist()

    hybrid = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False, "num_experts": 2}
    for family, options in (("llama", ODD_HEADS), ("phi3", {}), ("jamba", hybrid), ("mixtral", {})):
        expected = Generating(family, **options).eval().predict_step(make_batches(1)[0])
        for name in ("tensor_parallel", "pipeline_parallel", "context_parallel"):
            assert trainer_for(name).predict(Generating(family, **options), make_batches(1)) == [expected], family


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(8, 8) for _ in range(4))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, memory=None):
        memory = x if memory is None else memory
        heads = [
            each.unflatten(2, (-1, 4)).transpose(1, 2) for each in (self.query(x), self.key(memory), self.value(memory))
        ]
        return x + self.dropout(self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))


class Translator(L.LightningModule):
    """Its encoder is skipped for a batch without a source. With `is_reversed`, it is defined after the decoder."""

    def __init__(self, is_reversed=False, dropout=0.0, layerdrop=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.names = ("b", "a") if is_reversed else ("encoder", "decoder")
        for name in sorted(self.names, reverse=not is_reversed):
            setattr(self, name, nn.ModuleList(Block(dropout) for _ in range(3)))
        self.norm = nn.LayerNorm(8)
        self.layerdrop = layerdrop

    def training_step(self, batch, batch_idx=0):
        encoder, decoder = (getattr(self, name) for name in self.names)
        memory, x = batch.get("source"), batch["target"]
        if memory is not None:
            for block in encoder:
                memory = block(memory)
            memory = self.norm(memory)
            assert memory.isfinite().all()  # the code between the lists may read values
        for block in decoder:
            if not self.layerdrop or torch.rand(()) > self.layerdrop:
                x = block(x, memory)
        return (x - batch["target"].flip(1)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9, weight_decay=0.1)


def translations(source_lengths):
    generator = torch.Generator().manual_seed(0)
    batches = [{"target": torch.randn(8, 12, 8, generator=generator)} for _ in source_lengths]
    for batch, length in zip(batches, source_lengths, strict=True):
        if length:
            batch["source"] = torch.randn(8, length, 8, generator=generator)
    return batches


def check_translator(model, name, batches, devices=2, accelerator="cpu"):
    expected = copy.deepcopy(model)
    optimizer = expected.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        expected.training_step(batch).backward()
        optimizer.step()
    held = []
    model.on_train_start = lambda: held.append(sum(map(is_on_this_rank, model.parameters())))
    trainer = trainer_for(name, devices, accelerator)
    trainer.fit(model, batches)
    assert_same_weights(model, expected.state_dict(), label=str(name))
    return trainer.strategy.ranks.pipeline, held[0]


@on(2)
@in_ranks(2)
def test_a_pipeline_cuts_all_lists(accelerator):
    batches = translations([7, 9, 0, 7])
    for cuts in breadth(["encoder.2", "decoder.1"], ["encoder.2", None, "decoder.1"]):
        state, held = check_translator(Translator(), strategy_for("p", pipeline_cuts=cuts), batches, 2, accelerator)
        assert (state.obstacle, state.runs_batches_whole) == (None, False)
        assert held <= 4 * 8 + 2


@in_ranks(2)
def test_lists_that_run_in_another_order_take_turns_until_they_are_named():
    batches = translations([7, 9])
    state, _ = check_translator(Translator(is_reversed=True), "p", batches)
    assert "out of turn" in state.obstacle or "needs the output of" in state.obstacle
    state, _ = check_translator(Translator(is_reversed=True), strategy_for("p", blocks=["b", "a"]), batches)
    assert state.obstacle is None


@pytest.mark.long
@on(4)
@in_ranks(4)
def test_an_encoders_output_crosses_several_stages(accelerator):
    for name in ("pp", "pc", "tp"):
        state, _ = check_translator(Translator(), name, translations([7, 9, 0, 7]), 4, accelerator)
        assert state.obstacle is None


@on(2, long="cuda")
@in_ranks(2)
def test_cross_attention_with_lengths_that_are_equal_by_chance(accelerator):
    notes = Notes()
    for lengths in ([12, 6, 7, 0], [6, 12, 5]):  # the target has 12 positions, and each rank 6
        check_translator(Translator(), "context_parallel", translations(lengths), 2, accelerator)
    assert "whole sequence" not in notes.text


@in_ranks(2)
def test_layer_drop_and_dropout_in_a_pipeline_resume_with_the_same_bits():
    def run(**options):
        model = Translator(dropout=0.2, layerdrop=0.4)
        saving = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
        trainer = trainer_for("p", max_epochs=2, enable_checkpointing=True, callbacks=[saving], micro_batch_size=4)
        trainer.fit(model, translations([7, 9]), **options)
        return model.state_dict()

    unbroken = run()
    torch.testing.assert_close(run(ckpt_path="saved/epoch=0.ckpt"), unbroken, rtol=0, atol=0)


@pytest.mark.long
@in_ranks(4)
def test_stages_that_take_turns_beside_fsdp_with_a_rank_that_has_no_loss():
    class Skipping(Tuned):
        def training_step(self, batch, batch_idx):
            output = super().training_step(batch, batch_idx)
            return None if (batch_idx, self.trainer.strategy.distributed_sampler_kwargs["rank"]) == (1, 1) else output

    models = [Skipping("mixtral", output_router_logits=True) for _ in range(2)]
    for model, name in zip(models, ("pd", "td"), strict=True):
        fit(model, name, 4, batches=make_batches(2))
    assert_same_weights(models[0], models[1].state_dict())
