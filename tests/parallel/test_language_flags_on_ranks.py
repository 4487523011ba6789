"""`fused_loss` and `skip_padding` under each strategy, with compiling and CUDA graphs, and in an estimate."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from breadth import breadth
from language_kit import BOTH, Products, check_flags, in_small, padded_batches
from split_kit import VOCABULARY, Tuned, fit, in_ranks, on, share, strategy_for, trainer_for
from strategy_kit import assert_same_weights
from test_fused_loss import Evaluated, with_lora_head
from test_skip_padding import READ, SKIPPING, next_word, preference, unmasked_mean, with_accuracy, with_loss

import fulmen as L
from fulmen.errors import MisconfigurationException
from fulmen.strategies import FSDPStrategy

EXPERTS = {"num_local_experts": 4, "output_router_logits": True}


def is_first_rank():
    return torch.distributed.get_rank() == 0


@pytest.mark.long(but_for=["cpu", "fsdp-cuda", "[t-cuda"])
@on(2)
@pytest.mark.parametrize("name", ["ddp", "fsdp", "t", "p", "c", "e"])
@in_ranks(2)
def test_each_strategy_gives_what_it_gives_without_the_flags(accelerator, name):
    models = [Tuned("mixtral", **EXPERTS) if name == "e" else Tuned("gemma2", weighs=False)]
    if name != "e":
        models += breadth([], [with_lora_head("llama"), with_loss(preference), with_loss(with_accuracy)])
    for model in models:
        said = check_flags(model, name, 2, accelerator, padded_batches(breadth(3, 5)), gradient_clip_val=0.5)
        if is_first_rank():
            assert "in chunks" in said and "computed whole" not in said
            assert ("context parallelism" if name == "c" else SKIPPING) in said


@pytest.mark.long
@on(2)
@pytest.mark.parametrize("name", ["ddp", "ddp_sharded", "fsdp", "t", "p", "c"])
@in_ranks(2)
def test_each_strategy_with_recomputing_micro_batches_and_validation(accelerator, name):
    check_flags(Tuned("llama", use_cache=False, lora=True), name, 2, accelerator, activation_checkpointing=True)
    check_flags(Tuned("qwen3", weighs=False), name, 2, accelerator, micro_batch_size=3, accumulate_grad_batches=2)
    check_flags(Tuned("gpt"), name, 2, accelerator)
    said = check_flags(with_loss(with_accuracy), name, 2, accelerator, flags={"skip_padding": True})
    assert not is_first_rank() or name == "c" or SKIPPING in said
    if name not in ("p", "c"):
        said = check_flags(with_loss(unmasked_mean), name, 2, accelerator)
        assert not is_first_rank() or READ in said
    results = []
    for flags in ({}, BOTH):
        trainer = trainer_for(name, 2, accelerator, **flags)
        with in_small() as notes:
            results += trainer.validate(Evaluated("gemma2"), share(trainer.strategy, padded_batches()), verbose=False)
    assert results[1] == pytest.approx(results[0], rel=1e-5) and "computed whole" not in notes.text


@pytest.mark.long
@pytest.mark.parametrize("name", ["td", "tp", "tc", "pd", "pc", "cr"])
@in_ranks(4)
def test_two_dimensions(name):
    check_flags(with_lora_head("llama"), name, 4, batches=padded_batches(rows=16))
    check_flags(with_loss(preference), name, 4)


@on(2, long="cuda")
@in_ranks(2)
def test_a_rank_computes_only_its_words_or_its_positions(accelerator):
    batches = padded_batches(1)
    labelled = int((batches[0]["labels"][:, 1:] >= 0).sum())
    for name, words, rows in (("t", (19, 18), labelled), ("c", (VOCABULARY,), labelled / 2)):
        with in_small(), Products() as products:
            fit(Tuned("llama"), name, 2, accelerator, batches, fused_loss=True)
        assert sum(count for count, width in products.shapes if width in words) == pytest.approx(rows, abs=0.5)


class OwnFusedLoss(torch.autograd.Function):
    """As libraries of fused kernels write it."""

    @staticmethod
    def forward(context, hidden, weight, labels):
        assert weight.requires_grad
        of_weight = torch.zeros_like(weight)
        logits = hidden @ weight.t()
        counts = (labels >= 0) / (labels >= 0).sum()
        gradient = (logits.softmax(-1) - F.one_hot(labels.clamp(min=0), len(weight))) * counts[:, None]
        of_weight.addmm_(gradient.t(), hidden)
        context.save_for_backward(gradient @ weight, of_weight)
        return F.cross_entropy(logits, labels)

    @staticmethod
    def backward(context, gradient):
        return *(gradient * each for each in context.saved_tensors), None


class WithSetUpContext(torch.autograd.Function):
    """In the newer style, with an input that is no tensor before the weight, which the backward pass uses."""

    @staticmethod
    def forward(hidden, scale, weight):
        return scale * hidden @ weight.t()

    @staticmethod
    def setup_context(context, inputs, output):
        hidden, context.scale, weight = inputs
        context.save_for_backward(hidden, weight)

    @staticmethod
    def backward(context, gradient):
        hidden, weight = context.saved_tensors
        return context.scale * gradient @ weight, None, context.scale * gradient.t() @ hidden


def with_own_product(hidden, weight, labels):
    return F.cross_entropy(WithSetUpContext.apply(hidden, 0.5, weight), labels)


class WithOwnLoss(Tuned):
    def loss(self, batch):
        hidden = self.lm.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state[:, :-1].flatten(0, 1)
        return self.fused(hidden, self.lm.lm_head.weight, batch["labels"][:, 1:].flatten())


def in_chunks(hidden, weight, labels):
    chunks = zip(hidden.chunk(3), labels.chunk(3), strict=True)
    return sum(F.cross_entropy(x @ weight.T, y, reduction="sum") for x, y in chunks) / (labels >= 0).sum()


@on(2, long="cuda")
@pytest.mark.parametrize("name", breadth(["t"], ["t", "c", "fsdp"]))
@in_ranks(2)
def test_a_fused_loss_of_the_user_s_on_the_output_layer_s_weight(accelerator, name):
    for fused in (OwnFusedLoss.apply, with_own_product, in_chunks):
        models = [WithOwnLoss("qwen3", tie_word_embeddings=fused is with_own_product) for _ in range(2)]
        for model, strategy, devices in zip(models, ("ddp", name), (2, 2), strict=True):
            model.fused = fused
            trainer = trainer_for(strategy, devices, accelerator, **BOTH)
            with in_small():
                trainer.fit(model, padded_batches(3))  # all ranks get the same
        assert_same_weights(models[1], models[0].state_dict())


@pytest.mark.long
@in_ranks(2)
def test_logits_that_one_rank_alone_reads_are_an_error_and_no_hang():
    with in_small(), mock.patch("fulmen.distributed.rendezvous.PATIENCE_SECONDS", 0.5):
        fabric = L.Fabric(accelerator="cpu", devices=2, strategy="tensor_parallel", fused_loss=True)
        fabric.launch()
        logits = fabric.setup(Tuned().lm)(**padded_batches(1)[0]).logits
        if fabric.global_rank == 0:
            with pytest.raises(MisconfigurationException, match="not all have come"):
                logits.sum()
        fabric.barrier()


@on(2, long="cuda")
@pytest.mark.parametrize("name", breadth(["fsdp"], ["ddp", "unused", "fsdp", "each layer", "t", "c"]))
@in_ranks(2)
def test_a_loss_outside_the_model_under_fabric(accelerator, name):
    def train(**flags):
        strategies = {"each layer": FSDPStrategy(auto_wrap_policy=1), "unused": "ddp_find_unused_parameters_true"}
        fabric = L.Fabric(
            accelerator=accelerator, devices=2, strategy=strategies.get(name, strategy_for(name)), **flags
        )
        fabric.launch()
        model = fabric.setup(Tuned("llama").lm)
        optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.1))
        for batch in fabric.to_device(share(fabric.strategy, padded_batches())):
            with torch.no_grad():
                before = model(batch["input_ids"], batch["attention_mask"])
            output = model(batch["input_ids"], batch["attention_mask"])
            fabric.backward(next_word(None, output, batch) + preference(None, output, batch))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), next_word(None, before, batch)

    with in_small() as notes:
        torch.testing.assert_close(train(**BOTH), train(), rtol=1e-4, atol=1e-5)
    with in_small() as alone:
        torch.testing.assert_close(train(skip_padding=True), train(), rtol=1e-4, atol=1e-5)
    assert (SKIPPING in alone.text) == (SKIPPING in notes.text), alone.text
    assert "computed whole" not in notes.text
    assert not is_first_rank() or name in ("c", "each layer") or SKIPPING in notes.text


def test_dp_runs_as_before_and_says_so():
    assert "'ddp' does not" in check_flags(Tuned("llama"), "dp", 2)


@pytest.mark.long
@on(1)
@pytest.mark.parametrize("recomputes", [False, True])
def test_compiled(accelerator, recomputes):
    torch.compiler.reset()
    options = {"compile": {"backend": "aot_eager"}, "activation_checkpointing": recomputes}
    said = check_flags(Tuned("gemma2", use_cache=False), accelerator=accelerator, **options)
    assert SKIPPING in said and "in chunks" in said and "computed whole" not in said


@pytest.mark.long
@in_ranks(2)
def test_compiled_blocks_under_fsdp():
    said = check_flags(Tuned("llama", weighs=False), "fsdp", 2, compile={"backend": "aot_eager"})
    assert not is_first_rank() or (SKIPPING in said and "computed whole" not in said)


@pytest.mark.gpu
@pytest.mark.parametrize("family", breadth(["gpt"], ["gpt", "llama"]))
def test_a_cuda_graph_is_replayed_for_other_labels(family):
    batches = [padded_batches(1, seed=seed)[0] for seed in range(8)]
    model = Tuned(family, weighs=False, adam=True)
    expected = copy.deepcopy(model)
    fit(expected, "auto", 1, "cuda", batches)
    with (
        in_small() as notes,
        mock.patch.object(
            torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
        ) as replay,
    ):
        fit(model, "auto", 1, "cuda", batches, cuda_graph=True, **BOTH)
    assert_same_weights(model, expected.state_dict())
    assert replay.call_count >= 3 and "in chunks" in notes.text and "computed whole" not in notes.text


def wide_vocabulary():
    return Tuned("llama", vocab_size=2**15, hidden_size=128, intermediate_size=512, use_cache=False)


@pytest.mark.long
def test_an_estimate_has_neither_logits_nor_padding():
    ids = torch.ones(8, 1024, dtype=torch.long)
    mask = (torch.arange(1024) < 256).expand(8, 1024).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    logits = ids.numel() * 2**15 * 4
    plain, fused, both = (
        L.estimate(wide_vocabulary, [batch], **flags)[0] for flags in ({}, {"fused_loss": True}, BOTH)
    )
    assert plain.peak > 3 * logits and fused.peak < logits
    assert both.activations < 0.6 * fused.activations
