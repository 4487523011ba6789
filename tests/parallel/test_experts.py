"""Expert parallelism gives what data parallelism does, and a rank holds only its own experts."""

import copy

import of_torch
import pytest
import torch
from breadth import breadth
from split_kit import in_ranks, language_model, on, share, strategy_for, trainer_for
from strategy_kit import assert_same_weights
from torch import nn

import fulmen as L
from fulmen.callbacks import LambdaCallback, ModelCheckpoint
from fulmen.errors import MisconfigurationException
from fulmen.strategies import is_on_this_rank

KINDS = ("packed", "listed")


def make_batches(count=2):
    generator = torch.Generator().manual_seed(0)
    tokens = [torch.randint(1, 37, (4, 9), generator=generator) for _ in range(count)]
    return [{"input_ids": each, "labels": each} for each in tokens]


class Mixed(L.LightningModule):
    """Its loss has the router's in it. With `crowded`, all tokens go to the first two experts."""

    def __init__(self, kind, lora=False, crowded=False, dropout=0.0, seed=0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        if kind == "packed":
            options = {"output_router_logits": True, "router_aux_loss_coef": 0.3, "use_cache": False}
            self.lm = language_model(
                "mixtral", num_local_experts=5, num_hidden_layers=2, attention_dropout=dropout, **options
            )
        else:
            self.lm = of_torch.LanguageModel(of_torch.Attention, of_torch.Mixture)
            for block in self.lm.blocks:
                for expert in block.feed_forward.experts:
                    expert[1] = nn.Sequential(nn.GELU(), nn.Dropout(dropout))
        for name, layer in self.lm.named_modules():
            if crowded and name.endswith((".gate", ".router")):
                layer.register_forward_hook(crowding)
        if lora:
            import peft

            targets = {"target_modules": "all-linear"}
            if kind == "packed":
                targets = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "experts.down_proj"]}
            self.lm = peft.get_peft_model(self.lm, peft.LoraConfig(r=2, init_lora_weights=False, **targets))

    def training_step(self, batch, batch_idx=0):
        if self.hparams.kind == "packed":
            return self.lm(**batch).loss
        return of_torch.with_balance_loss(self.lm, batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch), batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.01, eps=1e-3)


def crowding(router, _, output):
    if isinstance(output, tuple):
        logits, weights, indices = output
        return logits, weights, torch.arange(2, device=indices.device).expand_as(indices)
    return output + 9 * (torch.arange(5, device=output.device) < 2)


def plain_loop(model, parts, batches=None, accumulate=1, skipped=()):
    """The mean of the losses of each batch's parts. One that is `skipped` counts as zero."""
    model, batches = copy.deepcopy(model), batches or make_batches()
    optimizer = model.configure_optimizers()
    for start in range(0, len(batches), accumulate):
        optimizer.zero_grad()
        for index in range(start, start + accumulate):
            for part in range(parts):
                if (index, part) not in skipped:
                    loss = model.training_step({key: rows[part::parts] for key, rows in batches[index].items()})
                    (loss / (parts * accumulate - sum(at == index for at, _ in skipped))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model


def fit(model, name, devices=2, accelerator="cpu", batches=None, ckpt_path=None, **flags):
    trainer = trainer_for(name, devices, accelerator, gradient_clip_val=0.5, **flags)
    batches = share(trainer.strategy, batches or make_batches())
    trainer.fit(model, batches, ckpt_path=ckpt_path)
    return trainer


def check(model, name="expert_parallel", devices=2, accelerator="cpu", accumulate=1, **flags):
    parts = trainer_for(name, devices, accelerator).strategy.distributed_sampler_kwargs["num_replicas"]
    expected = plain_loop(model, parts, accumulate=accumulate)
    fit(model, name, devices, accelerator, accumulate_grad_batches=accumulate, **flags)
    assert_same_weights(model, expected.state_dict(), 2e-5, label=f"{name} {dict(model.hparams)} {flags}")


@on(2)
@in_ranks(2)
def test_it_equals_data_parallelism(accelerator):
    for kind in KINDS:
        check(Mixed(kind, crowded=True), accelerator=accelerator, activation_checkpointing=True)
        check(Mixed(kind, lora=True), accelerator=accelerator, accumulate=2)


@in_ranks(2)
def test_packed_experts_are_split_under_tensor_parallelism():
    check(Mixed("packed", lora=True, crowded=True), "tensor_parallel", activation_checkpointing=True)


@in_ranks(4)
@pytest.mark.timeout(900)
def test_with_another_dimension():
    for turn, name in enumerate(breadth(("ed", "et"), ("ed", "et", "ep", "ec"))):
        for kind in breadth([KINDS[turn % 2]], KINDS):
            check(Mixed(kind), name, 4)


@pytest.mark.long
@on(4)
@in_ranks(4)
@pytest.mark.timeout(900)
def test_with_another_dimension_lora_and_recomputing(accelerator):
    for name in ("ee", "ed", "et", "ep", "ec", "td"):
        for kind in KINDS:
            check(Mixed(kind, lora=True), name, 4, accelerator, accumulate=2, activation_checkpointing=True)


@in_ranks(2)
def test_a_rank_holds_only_its_own_experts_also_while_they_run():
    for kind in KINDS:
        model, held = Mixed(kind), []

        def note(*_, model=model, held=held):
            experts = [each for name, each in model.named_parameters() if ".experts." in name]
            own = sum(getattr(each, "_local_tensor", each).numel() for each in filter(is_on_this_rank, experts))
            held.append(own / sum(each.numel() for each in experts))

        for name, layer in model.named_modules():
            if name.endswith((".gate", ".router")):
                layer.register_forward_hook(note)
        trainer = fit(model, "expert_parallel")
        assert set(held) == {(0.6, 0.4)[trainer.global_rank]}


@in_ranks(2)
def test_a_rank_that_drops_a_nan_batch_still_serves_the_other_and_spoils_nothing():
    class Dropping(Mixed):
        def training_step(self, batch, batch_idx=0):
            if (batch_idx, self.global_rank) != (1, 1):
                return super().training_step(batch)
            table = next(each for each in self.modules() if isinstance(each, nn.Embedding))
            with table.register_forward_hook(lambda *call: call[2] * torch.nan):
                assert super().training_step(batch).isnan()
            return None

    for kind in KINDS:
        expected = plain_loop(Mixed(kind, crowded=True), 2, skipped=[(1, 1)])
        fit(model := Dropping(kind, crowded=kind == "packed"), "expert_parallel")
        if kind == "packed":
            assert_same_weights(model, expected.state_dict(), 2e-5)
        assert all(each.isfinite().all() for each in model.parameters())


@in_ranks(2)
def test_validation_and_uneven_data():
    for kind in KINDS:
        batches = make_batches(3)
        with torch.no_grad():
            expected = sum(Mixed(kind).eval().training_step(batch) for batch in batches) / 3
        trainer = trainer_for("expert_parallel", use_distributed_sampler=False)
        trainer.validate(Mixed(kind), batches[trainer.global_rank :: 2], verbose=False)
        torch.testing.assert_close(trainer.callback_metrics["loss"], expected)


@on(2, long="cuda")
@in_ranks(2)
def test_checkpoints_open_plainly_and_resume_with_the_same_bits(accelerator):
    for kind, is_sharded in breadth(
        [("packed", True), ("listed", False), ("listed", True)], [(a, b) for a in KINDS for b in (False, True)]
    ):
        path = f"{kind}{is_sharded}"
        saving = ModelCheckpoint(path, "{epoch}", save_top_k=-1)
        flags = {"accelerator": accelerator, "max_epochs": 2, "enable_checkpointing": True, "callbacks": [saving]}
        strategy = strategy_for("e", save_distributed_checkpoint=is_sharded)
        fit(unbroken := Mixed(kind, dropout=0.1), strategy, **flags)
        assert_same_weights(Mixed.load_from_checkpoint(f"{path}/epoch=1.ckpt", "cpu"), unbroken.state_dict(), 0)
        resumed = Mixed(kind, dropout=0.1, seed=1)
        fit(resumed, "expert_parallel", 2, accelerator, ckpt_path=f"{path}/epoch=0.ckpt", max_epochs=2)
        assert_same_weights(resumed, unbroken.state_dict(), 0, label=path)


@pytest.mark.long
@in_ranks(2)
def test_a_checkpoint_resumes_under_another_strategy():
    for kind in KINDS:
        expected = plain_loop(Mixed(kind), 2, make_batches() * 2)
        for first, second in (("expert_parallel", "fsdp"), ("fsdp", "expert_parallel")):
            saving = ModelCheckpoint(first + kind, "saved")
            fit(Mixed(kind), first, enable_checkpointing=True, callbacks=[saving])
            fit(model := Mixed(kind, seed=1), second, ckpt_path=f"{first}{kind}/saved.ckpt", max_epochs=2)
            assert_same_weights(model, expected.state_dict(), 2e-5, label=f"{kind}, {first}")


@in_ranks(2)
def test_under_fabric_and_with_a_list_that_the_user_names():
    module = Mixed("listed")
    for block in module.lm.blocks:
        mixture = block.feed_forward
        mixture.mlps = mixture._modules.pop("experts")
        vars(mixture)["experts"] = mixture.mlps
    expected = plain_loop(module, 2)
    fabric = L.Fabric(strategy=strategy_for("e", experts="lm.blocks.*.*.mlps"), devices=2, accelerator="cpu")
    fabric.launch()
    model, optimizer = fabric.setup(module, module.configure_optimizers())
    for batch in share(fabric.strategy, make_batches()):
        optimizer.zero_grad()
        fabric.backward(model.training_step(batch))
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
    own = {name: each for name, each in module.named_parameters() if ".mlps." in name and is_on_this_rank(each)}
    assert 0 < len(own) < 40
    torch.testing.assert_close(own, {name: expected.get_parameter(name) for name in own}, atol=2e-5, rtol=0)


@pytest.mark.long
@in_ranks(2)
def test_mixed_precision():
    for kind in KINDS:
        losses = {"expert_parallel": [], "fsdp": []}
        for name, seen in losses.items():
            noting = LambdaCallback(on_train_batch_end=lambda *call, seen=seen: seen.append(float(call[2]["loss"])))
            fit(Mixed(kind, crowded=True), name, precision="bf16-mixed", callbacks=[noting])
        assert losses["expert_parallel"] == pytest.approx(losses["fsdp"], rel=0.02)


@in_ranks(2)
def test_a_rank_that_skips_the_experts_is_an_error_and_no_hang():
    model = Mixed("listed")
    block = model.lm.blocks[0]
    if trainer_for("expert_parallel").global_rank == 1:
        block.forward = lambda x: x + block.mixer(x)
    with pytest.raises(MisconfigurationException, match=r"sends tokens to lm\.blocks\.0\.feed_forward\.experts"):
        fit(model, "expert_parallel")
