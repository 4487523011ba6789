"""What a strategy may not assume of a module or an optimizer. `test_modules_property.py` combines such things."""

import copy

import pytest
import torch
import torch.distributed as dist
from awkward_modules import Counting, Draw, build, global_batches
from strategy_kit import ROWS, Block, Net, assert_same_weights, batches_for, fit, make_trainer, plain_loop, ranks
from test_modules_property import outcome
from torch import nn
from torch.distributed.fsdp import MixedPrecision

import fulmen as L
from fulmen.distributed import rendezvous
from fulmen.errors import MisconfigurationException, RankError
from fulmen.strategies import DDPStrategy, FSDPStrategy


@pytest.mark.long
@ranks(2)
def test_each_awkward_thing_alone_is_equal():
    for name, draw in [
        *(("fsdp", Draw(teacher="layer", update=how)) for how in ("lerp_", "data.mul_", "data =", "foreach")),
        ("fsdp", Draw(teacher="blocks")),
        *(("fsdp", Draw(constraint=how)) for how in ("clamp_", "data *=", "data =")),
        *(("fsdp", Draw(side_loss=where)) for where in ("attribute", "list", "only", "penalty")),
        ("fsdp", Draw(meta="rank 1")),
        ("fsdp", Draw(optimizer="fused sgd")),
        *((name, Draw(sparse="one arm", clip="norm")) for name in ("ddp", "ddp_sharded", "fsdp")),
        ("ddp", Draw(branch="experts", buffers=((torch.int16, True),))),
        ("ddp_sharded", Draw(optimizer="schedule-free")),
    ]:
        assert outcome(name, draw, "cpu") == "equal", (name, draw)


class Exact(Net):
    """Its float32 batch and buffer reach layers that autocast leaves alone."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(1001.0))
        self.norm, self.instance_norm = nn.LayerNorm(5), nn.InstanceNorm1d(1, affine=True, track_running_stats=True)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))

    def training_step(self, rows, batch_idx):
        self.seen = (rows[0, 5].item(), self.count.item())
        return self.hidden(self.spectral(self.instance_norm(self.norm(rows[:, None, :5]))[:, 0])).mean()


@ranks(2)
def test_mixed_precision_rounds_neither_buffers_nor_targets():
    rows = torch.cat([ROWS[:12, :5], torch.full((12, 1), 1001.0)], 1)
    for strategy in ("fsdp", FSDPStrategy(mixed_precision=MixedPrecision(torch.bfloat16, torch.float32))):
        model = Exact()
        trainer = fit(model, strategy, 2, rows, precision="bf16-mixed")
        trainer.save_checkpoint("exact.ckpt")
        assert (*model.seen, torch.load("exact.ckpt")["state_dict"]["count"]) == (1001, 1001, 1001)
        assert trainer.precision_plugin.convert_input(rows).dtype == torch.bfloat16


@ranks(2)
def test_changes_in_place_that_cannot_be_kept_are_told():
    class Scaling(Net):
        def on_train_batch_start(self, *_):
            self.head.weight.data *= 1.0
            if self.assigns:
                self.head.bias.data = self.head.bias.data * 2

    model = Scaling()
    model.assigns = False
    fit(model, "fsdp", 2)
    assert_same_weights(model, plain_loop(Net()))
    model.assigns = True
    with pytest.raises(MisconfigurationException, match=r"head.bias.data was assigned to.*copy_"):
        fit(model, "fsdp", 2)


@ranks(2)
def test_recomputed_blocks_track_each_batch_once():
    class Normalised(Net):
        def __init__(self):
            super().__init__()
            for block in self.blocks:
                block.norm, block.up = nn.BatchNorm1d(7), nn.utils.parametrizations.spectral_norm(block.up)

    plain, recomputed = Normalised(), Normalised()
    fit(plain, "fsdp", 2, ROWS[:36])
    fit(recomputed, FSDPStrategy(activation_checkpointing_policy={Block}), 2, ROWS[:36])
    assert recomputed.blocks[0].norm.num_batches_tracked == 3
    assert_same_weights(recomputed, plain.state_dict(), 0)


@ranks(2)
def test_what_a_meta_build_lacks_is_told_on_all_ranks():
    with torch.device("meta"):
        unfilled, with_table = Net(), Net()
        unfilled.gain = nn.Parameter(torch.ones(7))
        with_table.register_buffer("positions", torch.arange(4), persistent=False)
    with pytest.raises(MisconfigurationException, match=r"gain is on the meta device.*reset_parameters"):
        fit(unfilled, "fsdp", 2)
    with pytest.raises(MisconfigurationException, match="positions is on the meta device"):
        fit(with_table, "fsdp", 2, ROWS[:12])
    with pytest.raises(MisconfigurationException, match="sync_module_states=False"):
        fit(build(Draw(), dist.get_rank() == 1), FSDPStrategy(sync_module_states=False), 2)


class Pretrained(nn.Sequential):
    def save_pretrained(self, path):
        torch.save({key: value.numpy() for key, value in self.state_dict().items()}, path)


class Exporting(Net):
    exporters = (0, 1)

    def __init__(self):
        super().__init__()
        self.blocks = Pretrained(*self.blocks)

    def on_train_end(self):
        if self.global_rank in self.exporters:
            self.blocks.save_pretrained(f"{self.global_rank}.pt")


@ranks(2)
def test_save_pretrained_sees_whole_weights():
    fit(model := Exporting(), "fsdp", 2)
    saved = torch.load(f"{dist.get_rank()}.pt", weights_only=False)
    assert_same_weights(model.blocks, {key: torch.from_numpy(value) for key, value in saved.items()}, 0)
    assert "save_pretrained" not in vars(model.blocks)


@ranks(2)
def _export_alone():
    rendezvous.PATIENCE_SECONDS, Exporting.exporters = 0.2, (0,)
    fit(Exporting(), "fsdp", 2, ROWS[:12])


def test_save_pretrained_on_one_rank_is_refused():
    with pytest.raises(RankError, match=r"Not all ranks called Pretrained.save_pretrained.*on_fit_end"):
        _export_alone()


class Routed(Net):
    """From step `since` on, the ranks in `skipping` call only the first expert."""

    def __init__(self, since, skipping):
        super().__init__()
        self.since, self.skipping, self.calls = since, skipping, 0

    def hidden(self, rows):
        self.calls += 1
        skips = self.calls > self.since and self.global_rank in self.skipping
        x = self.blocks[0](self.first(rows[:, :5]))
        return x if skips else self.blocks[1](x)


@ranks(2)
def test_ranks_may_change_their_units_together_but_not_apart():
    with pytest.raises(
        MisconfigurationException, match=r"rank 0 gathers blocks.1, while rank 1 is at the end.*set\(\)"
    ):
        fit(Routed(2, (1,)), "fsdp", 2)
    model = Routed(11, (0, 1))  # long after the order has settled
    expected = plain_loop(model, epochs=3)
    fit(model, "fsdp", 2, max_epochs=3)
    assert_same_weights(model, expected)


@ranks(2)
def _part_late():
    rendezvous.PATIENCE_SECONDS = 0.2
    fit(Routed(11, (1,)), "fsdp", 2, max_epochs=3)


def test_ranks_that_part_after_the_order_has_settled_are_refused():
    with pytest.raises(RankError, match=r"rank 1 is at the end, while another gathers blocks\.1"):
        _part_late()


class Summed(L.LightningModule):
    def __init__(self, has_dense=True):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
        self.dense = nn.Parameter(torch.zeros(1, 1), has_dense)

    def training_step(self, batch, batch_idx):
        return ((self.dense + self.table(batch)) * torch.ones(1, 1)).sum()

    def configure_optimizers(self):
        if self.dense.requires_grad:
            return torch.optim.SGD(self.parameters(), 1.0)
        return torch.optim.SparseAdam([self.table.weight], 1.0)


@ranks(2)
def test_sparse_gradients_stay_sparse_and_leave_dense_ones_alone():
    for name in ("ddp", "ddp_find_unused_parameters_true", "ddp_sharded", "fsdp"):
        for has_dense, wanted in ((True, [-1.0, -0.5, -0.5]), (False, [0.0, -1.0, -1.0])):
            trainer = make_trainer(name, 2)
            trainer.fit(model := Summed(has_dense), [torch.tensor([trainer.global_rank])])
            assert [model.dense.item(), *model.table.weight.flatten().tolist()] == pytest.approx(wanted), name


@ranks(2)
def test_a_sparse_gradient_from_elsewhere_is_refused():
    for name in ("ddp", "fsdp"):
        model = Summed()
        model.table.sparse = False
        model.table.forward = lambda at, model=model: nn.functional.embedding(at, model.table.weight, sparse=True)
        trainer = make_trainer(name, 2)
        with pytest.raises(MisconfigurationException, match=r"sparse gradient.*nn\.Embedding"):
            trainer.fit(model, [torch.tensor([trainer.global_rank])])


@pytest.mark.parametrize(("algorithm", "wanted"), [("norm", 0.5**1.5), ("value", 0.5)])
def test_sparse_gradients_are_clipped(algorithm, wanted):
    trainer = make_trainer("auto", 1, gradient_clip_val=0.5, gradient_clip_algorithm=algorithm)
    trainer.fit(model := Summed(), [torch.tensor([0])])
    assert (model.dense.item(), model.table.weight[0].item()) == pytest.approx((-wanted, -wanted), rel=1e-5)


class ScheduleFree(Net):
    def configure_optimizers(self):
        from schedulefree import AdamWScheduleFree

        return AdamWScheduleFree(self.parameters(), 0.01, eps=1e-3)

    def on_train_epoch_start(self):
        self.optimizers().train()

    def on_train_epoch_end(self):
        self.optimizers().eval()


@pytest.mark.long
@ranks(2)
def test_an_optimizer_with_methods_of_its_own_saves_and_resumes_as_in_one_process():
    expected = ScheduleFree()
    optimizer = expected.configure_optimizers()
    for _ in range(2):
        optimizer.train()
        for rows in ROWS.split(12):
            optimizer.zero_grad()
            expected.loss(rows).backward()
            optimizer.step()
        optimizer.eval()
    for name in ("ddp_sharded", "fsdp"):
        fit(ScheduleFree(), name, 2).save_checkpoint("first.ckpt")
        trainer = make_trainer(name, 2, max_epochs=2)
        trainer.fit(model := ScheduleFree(), batches_for(trainer), ckpt_path="first.ckpt")
        assert_same_weights(model, expected.state_dict(), label=name)
        trainer.save_checkpoint("second.ckpt")
        (saved,) = torch.load("second.ckpt")["optimizer_states"]
        torch.testing.assert_close(saved["state"], optimizer.state_dict()["state"], rtol=1e-3, atol=1e-5)
        if name == "fsdp":
            with pytest.raises(MisconfigurationException, match="on_train_end"):
                trainer.optimizers[0].train()
        else:
            trainer.optimizers[0].train()
            moved = copy.deepcopy((expected, optimizer))
            moved[1].train()
            assert_same_weights(model, moved[0].state_dict())


class Wrapping(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state


class Perturbing(Counting):
    @torch.no_grad()
    def step(self, closure):
        self.param_groups[0]["params"][0].add_(0.1)
        return super().step(closure)


@ranks(2)
def test_optimizers_that_cannot_be_divided_are_refused():
    for name, make, message in [
        ("ddp_sharded", lambda parameters: Wrapping(Counting(parameters)), r"Optimizer.__init__.*'ddp'"),
        ("fsdp", lambda parameters: Wrapping(Counting(parameters)), r"Optimizer.__init__.*'ddp'"),
        ("ddp_sharded", Perturbing, "moving all parameters.*'ddp'"),
    ]:
        model = Net()
        model.configure_optimizers = lambda make=make, model=model: make(model.parameters())
        with pytest.raises(MisconfigurationException, match=message):
            fit(model, name, 2)


class Contrastive(Net):
    """Rank 0's loss is over the features of both ranks. Rank 1 has none, or one over its own."""

    def __init__(self, has_own_loss):
        super().__init__()
        self.has_own_loss = has_own_loss

    def loss(self, rows):
        total = self.head(self.hidden(rows)).square().mean()
        return (total + self.head(self.hidden(rows[1::2])).mean()) / 2 if self.has_own_loss else total

    def training_step(self, rows, batch_idx):
        own = self.hidden(rows)
        features, _ = (
            self.all_gather(own, sync_grads=True).flatten(0, 1) for _ in range(2)
        )  # no loss needs the second
        if self.global_rank == 0:
            return self.head(features).square().mean()
        return self.head(own).mean() if self.has_own_loss else None


@ranks(2)
def test_gradients_of_a_gather_reach_a_rank_whose_loss_does_not_need_it():
    for has_own_loss in (False, True):
        for name in ("ddp", "ddp_find_unused_parameters_true", DDPStrategy(bucket_cap_mb=1e-4), "fsdp"):
            model = Contrastive(has_own_loss)
            expected = plain_loop(model, accumulate=2, rows=ROWS[:48])
            fit(model, name, 2, ROWS[:48], accumulate_grad_batches=2)
            assert_same_weights(model, expected, label=name)


@pytest.mark.long
@ranks(2)
def test_compiled_blocks_keep_side_losses_and_changes_in_place():
    draw = Draw(side_loss="attribute", teacher="layer", update="data.mul_")
    models = build(draw), build(draw)
    for block in models[1].blocks:
        block.compile(backend="aot_eager")
    for model in models:
        trainer = make_trainer("fsdp", 2)
        trainer.fit(model, [rows[trainer.global_rank :: 2] for rows in global_batches()])
    assert_same_weights(models[1], models[0].state_dict())
