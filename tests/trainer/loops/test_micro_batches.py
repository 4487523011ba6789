"""A batch that runs in pieces gives the update and the logged values that torch alone gets from the whole."""

import collections
import dataclasses

import kit
import pretend_cuda
import pytest
import torch
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from strategy_kit import Net, ParallelNet, assert_same_weights, make_trainer, ranks, whole
from torch import nn

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.errors import CudaGraphError, MisconfigurationException
from fulmen.strategies import DDPStrategy, ModelParallelStrategy

ACCELERATORS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))]


def batches_of(*sizes):
    """Rows for `Net`, with a last column that stands for each sample's number of tokens."""
    generator = torch.Generator().manual_seed(sum(sizes))
    rows = torch.randn(sum(sizes), 7, generator=generator)
    rows[:, 6] = torch.randint(4, (len(rows),), generator=generator)
    return list(rows.split(sizes))


class Pieced:
    """Counts tokens if `weighted`. Memory runs out, in forward or backward, for more samples than `room` gives."""

    weighted, fails_in_backward = False, False

    def room(self, batch_idx):
        return 99

    def weighted_loss(self, rows):
        errors = (self.head(self.hidden(rows))[:, 0] - rows[:, 5]) ** 2
        weights = rows[:, 6] if self.weighted else torch.ones_like(errors)
        return (errors * weights).sum() / weights.sum().clamp(min=1), weights.sum()

    def on_train_start(self):
        self.sizes, self.logged = [], []

    def training_step(self, rows, batch_idx):
        self.sizes.append(len(rows))
        loss, weight = self.weighted_loss(rows)
        self.log("loss", loss)
        self.log("mean", rows[:, 0].mean(), on_step=True, on_epoch=True)
        self.log("most", rows[:, 0].max(), reduce_fx="max")
        self.log("count", float(len(rows)), reduce_fx="sum")
        self.log("of tokens", (rows[:, 1] * rows[:, 6]).sum() / rows[:, 6].sum(), batch_size=rows[:, 6].sum())
        if len(rows) > self.room(batch_idx):
            self.first.weight.register_post_accumulate_grad_hook(
                run_out_once()
            ) if self.fails_in_backward else run_out()
        return {"loss": loss, "column": rows[:, 0]} | ({"loss_weight": weight} if self.weighted else {})

    def on_train_batch_end(self, outputs, rows, batch_idx):
        if rows is not None:
            assert torch.equal(outputs["column"], rows[:, 0])
            self.logged.append({name: value.item() for name, value in self.trainer.callback_metrics.items()})


def run_out():
    raise torch.OutOfMemoryError("CUDA out of memory.")


def run_out_once():
    calls = []
    return lambda _: None if calls else calls.append(1) or run_out()


class Plain(Pieced, Net):
    pass


class Parallel(Pieced, ParallelNet):
    pass


def module(kind=Plain, **attributes):
    vars(made := kind()).update(attributes)
    return made


def by_torch_alone(weighted, of_ranks, accumulate):
    """The weights at the end, and for each rank what each of its batches logs."""
    model, logged = module(weighted=weighted), [[] for _ in of_ranks]
    optimizer = model.configure_optimizers()
    for start in range(0, len(of_ranks[0]), accumulate):
        optimizer.zero_grad()
        losses = []
        for batches, own in zip(of_ranks, logged, strict=True):
            for rows in (rows for rows in batches[start : start + accumulate] if rows is not None):
                loss, weight = model.weighted_loss(rows)
                losses.append((loss, weight if weighted else 1))
                own.append({"loss": loss.item(), "mean_step": rows[:, 0].mean().item(), "count": len(rows)})
                own[-1] |= {"most": rows[:, 0].max().item()}
                own[-1] |= {"of tokens": ((rows[:, 1] * rows[:, 6]).sum() / rows[:, 6].sum()).item()}
        if total := sum(weight for _, weight in losses):
            (sum(loss * weight for loss, weight in losses) / total).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 2.0)
            optimizer.step()
    return model.state_dict(), logged


def check(model, strategy, of_ranks, size, accumulate=1, devices=None, **flags):
    flags |= {"micro_batch_size": size, "accumulate_grad_batches": accumulate, "gradient_clip_val": 2.0}
    trainer = make_trainer(strategy, devices or len(of_ranks), **flags)
    rank = trainer.global_rank if len(of_ranks) > 1 else 0
    trainer.fit(model, of_ranks[rank])
    weights, logged = by_torch_alone(model.weighted, of_ranks, accumulate)
    label = f"{strategy} {size} {accumulate} {model.weighted}"
    assert_same_weights(model, weights, label=label)
    for found, expected in zip(model.logged, logged[rank], strict=True):
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4, nan_ok=True), label
    everything = torch.cat([rows for batches in of_ranks for rows in batches if rows is not None])
    assert trainer.callback_metrics["mean_epoch"].item() == pytest.approx(everything[:, 0].mean().item(), abs=1e-5)
    return trainer


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    size=st.integers(1, 10),
    accumulate=st.integers(1, 3),
    weighted=st.booleans(),
    finds=st.sampled_from([None, "forward", "backward"]),
)
def test_property_pieces_give_the_whole_batchs_update_and_logs(sizes, size, accumulate, weighted, finds):
    model = module(weighted=weighted, fails_in_backward=finds == "backward", room=lambda _: size)
    check(model, "auto", [batches_of(*sizes)], "auto" if finds else size, accumulate)
    assert max(model.sizes) <= size and sum(model.sizes) == sum(sizes)


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_in_one_process(accelerator):
    for size, weighted in ((3, False), (3, True), ("auto", True)):
        check(module(weighted=weighted), "auto", [batches_of(8, 7, 2)], size, 2, accelerator=accelerator)
    check(module(), "dp", [batches_of(8, 7, 2)], 5, 2, 2, accelerator=accelerator)


UNEVEN = [batches_of(8, 2, 5, 3, 4), [*batches_of(3, 7), None, *batches_of(6, 1)]]


@pytest.mark.long(but_for=["cpu"])
@pytest.mark.filterwarnings("ignore:A training batch is None")
@pytest.mark.parametrize("accelerator", ACCELERATORS)
@ranks(2)
def test_on_ranks_whose_batches_differ_in_size(accelerator):
    for weighted, accumulate in ((False, 1), (True, 2)):
        for strategy in ("ddp", "ddp_find_unused_parameters_true", "ddp_sharded"):
            check(module(weighted=weighted), strategy, UNEVEN, 3, accumulate, accelerator=accelerator)
        check(module(weighted=weighted), "fsdp", [each[:2] for each in UNEVEN], 3, accumulate, accelerator=accelerator)
        model, strategy = module(Parallel, weighted=weighted), ModelParallelStrategy(1, 2)
        check(model, strategy, [batches_of(4, 2)], 3, accumulate, 2, accelerator=accelerator)


@pytest.mark.long(but_for=["cuda"])
@pytest.mark.filterwarnings("ignore:A training batch is None")
@pytest.mark.parametrize("accelerator", ACCELERATORS)
@ranks(2)
def test_memory_runs_out_on_one_rank(accelerator):
    def room(batch_idx):  # the second time inside a window
        return (3 if batch_idx < 3 else 2) if torch.distributed.get_rank() == 1 else 99

    for weighted, accumulate, in_backward in ((False, 1, True), (True, 2, False), (True, 2, True)):
        for strategy in ("ddp", DDPStrategy(find_unused_parameters=True, gradient_as_bucket_view=True), "ddp_sharded"):
            model = module(weighted=weighted, fails_in_backward=in_backward, room=room)
            model.register_buffer("broadcast_in_forward", torch.zeros(1), persistent=False)
            trainer = check(model, strategy, UNEVEN, "auto", accumulate, accelerator=accelerator)
            assert trainer.fit_loop.progress.micro_batch_size == 2

    with pytest.raises(torch.OutOfMemoryError, match="even for one sample"):
        check(module(room=lambda _: 9 * torch.distributed.get_rank()), "ddp", UNEVEN, "auto", accelerator=accelerator)


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@ranks(2)
def test_auto_is_refused_where_ranks_wait_for_each_other_inside_a_pass(accelerator):
    cases = [("fsdp", {}, "in every layer"), (DDPStrategy(static_graph=True), {}, "static_graph")]
    cases += [("ddp", {"sync_batchnorm": True}, "SyncBatchNorm")] * (accelerator == "cuda")
    for strategy, flags, reason in cases:
        (model := module()).norm = nn.BatchNorm1d(3)
        with pytest.raises(MisconfigurationException, match=reason):
            make_trainer(strategy, 2, micro_batch_size="auto", accelerator=accelerator, **flags).fit(model, UNEVEN[0])
        assert not hasattr(model, "sizes")
    model = module()
    model.hidden = model.all_gather
    with pytest.raises(MisconfigurationException, match="calls all_gather"):
        make_trainer("ddp", 2, micro_batch_size="auto", accelerator=accelerator).fit(model, UNEVEN[0])


class Wide(L.LightningModule):
    """Has dropout, batch statistics and a metric, and 256 kB of activations in each layer for each sample."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2), nn.Dropout(), nn.Tanh(), nn.Conv1d(2, 1, 1))
        self.mean, self.seen = torchmetrics.MeanMetric(), 0

    def training_step(self, rows, batch_idx):
        self.seen += len(rows)
        self.mean(rows)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return self.net(rows[:, None].repeat(1, 1, 2**14)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def train_wide(size, strategy="auto", devices=1, path=None, **flags):
    trainer = make_trainer(strategy, devices, accelerator="cuda", micro_batch_size=size, **flags)
    trainer.fit(model := Wide(), list(kit.rows(48)[:, :2].add(trainer.global_rank).split(16)), ckpt_path=path)
    return trainer, model


def limit_memory(size):
    """Leave this rank's GPU that many more bytes, or with `None` all it has."""
    if pretend_cuda.is_on():
        pretend_cuda.set_capacity(torch.cuda.memory_allocated() + size if size else 2**36)
    else:
        torch.cuda.empty_cache()
        share = size and (torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(share or 1.0)


def check_full_card(strategy, devices):
    torch.cuda.reset_peak_memory_stats()
    trainer, _ = train_wide(None, strategy, devices)
    if trainer.global_rank == devices - 1:
        limit_memory((torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) // 3)
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=2)
    trainer, found = train_wide("auto", strategy, devices, callbacks=[saver], enable_checkpointing=True)
    limit_memory(None)
    assert trainer.fit_loop.progress.micro_batch_size == 4
    fixed_trainer, fixed = train_wide(4, strategy, devices)
    assert_same_weights(found, fixed.state_dict(), tolerance=1e-6)
    assert found.seen == 48 and trainer.callback_metrics == fixed_trainer.callback_metrics
    _, resumed = train_wide("auto", strategy, devices, "step=2.ckpt")  # which would now have room for more
    assert_same_weights(resumed, whole(found.state_dict()), tolerance=0)


@pytest.mark.gpu
@ranks(1)
def test_a_full_card_leaves_no_trace_of_the_attempts():
    check_full_card("auto", 1)


@pytest.mark.gpu(count=2)
@ranks(2)
def test_one_full_card_of_two():
    check_full_card("ddp", 2)


def test_a_piece_without_a_loss_counts_for_nothing():
    class Skipping(kit.OneWeight):
        def training_step(self, batch, batch_idx):
            return None if batch[0] < 0 else self(batch).mean()

    kit.trainer(micro_batch_size=2).fit(model := Skipping(), kit.batches([-1, -1, 2, 4, 9], [-1, -1, -1]))
    assert model.applied == pytest.approx(5)


def test_batch_hooks_run_once_and_a_metric_scores_the_whole_batch():
    calls, scores = collections.Counter(), []
    once = ["on_before_batch_transfer", "on_after_batch_transfer", "on_train_batch_start", "on_before_zero_grad"]
    once += ["on_before_optimizer_step"]

    class Scored(kit.OneWeight):
        def training_step(self, batch, batch_idx):
            self.f1(batch[:, 0], batch[:, 1])
            self.log("f1", self.f1, on_step=True, on_epoch=True)
            return self(batch).mean()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            scores.append((self.trainer.callback_metrics["f1_step"], outputs["loss"]))

    for name in (*once, "on_after_backward"):
        setattr(Scored, name, lambda _, *args, name=name: calls.update([name]) or ("transfer" in name and args[0]))
    model, data = Scored(), (kit.rows(22)[:, :2] > 0).long().split(11)
    model.f1 = torchmetrics.F1Score("binary")
    (trainer := kit.trainer(micro_batch_size=4)).fit(model, list(data))
    assert calls == dict.fromkeys(once, 2) | {"on_after_backward": 6}
    expected = [torchmetrics.functional.f1_score(*rows.T, "binary") for rows in (*data, torch.cat(data))]
    torch.testing.assert_close([scores[0][0], scores[1][0], trainer.callback_metrics["f1_epoch"]], expected)
    torch.testing.assert_close(scores[1][1], -data[0].float().mean() * data[1].float().mean())


@pytest.mark.parametrize("flags", [{"precision": "16-mixed"}, {"compile": {"backend": "eager"}}, {"lbfgs": True}])
def test_with_a_scaler_compiled_and_with_a_closure(flags):
    class Model(kit.Regression):
        def configure_optimizers(self):
            return (
                torch.optim.LBFGS(self.parameters(), max_iter=3) if lbfgs else torch.optim.SGD(self.parameters(), 0.1)
            )

    results, lbfgs = [], flags.pop("lbfgs", False)
    for size in (None, 3, "auto"):
        if "precision" in flags:
            flags["precision"] = L.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64))
        (trainer := kit.trainer(micro_batch_size=size, limit_val_batches=0, **flags)).fit(model := kit.seeded(Model))
        results.append((model.state_dict(), trainer.callback_metrics))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=2e-3 if "precision" in flags else 1e-4)


@dataclasses.dataclass
class Packed:
    tokens: torch.Tensor
    ends: torch.Tensor


class OfPacked(kit.OneWeight):
    def training_step(self, batch, batch_idx):
        return {"loss": self(batch.tokens).mean(), "loss_weight": len(batch.tokens)}


class PackedData(L.LightningDataModule):
    def train_dataloader(self):
        return [Packed(torch.arange(7.0), torch.tensor([1, 5, 7]))]

    def count_samples(self, batch):
        return len(batch.ends)

    def slice_batch(self, batch, start, stop):
        first = batch.ends[start - 1] if start else 0
        return Packed(batch.tokens[first : batch.ends[stop - 1]], batch.ends[start:stop] - first)


def test_the_user_says_how_an_unusual_batch_is_split():
    with pytest.raises(MisconfigurationException, match=r"\['tokens'\] has 7 rows.*count_samples"):
        kit.trainer(micro_batch_size=2).fit(OfPacked(), PackedData().train_dataloader())
    kit.trainer(micro_batch_size=2).fit(model := OfPacked(), PackedData())
    assert model.applied == pytest.approx(3)


@pytest.mark.parametrize("size", [0, -1, 2.5, True, "half"])
def test_a_bad_size_is_refused(size):
    with pytest.raises(MisconfigurationException, match="micro_batch_size"):
        kit.trainer(micro_batch_size=size)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"automatic_optimization": False}, "needs automatic optimization"),
        ({"count_samples": lambda self, batch: 1.5}, "count_samples returned 1.5"),
        ({"training_step": lambda self, x: {"loss": self(x).mean(), "pairs": x.outer(x)}}, "cannot be joined"),
    ],
)
def test_what_cannot_run_in_pieces_is_refused(attributes, message):
    with pytest.raises(MisconfigurationException, match=message):
        kit.trainer(micro_batch_size=2).fit(type("Bad", (kit.OneWeight,), attributes)(), kit.batches([1, 2, 3]))


def test_another_error_is_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        kit.trainer(micro_batch_size="auto").fit(kit.Regression(), [torch.ones(4, 3)], [])


@pytest.mark.gpu
def test_a_cuda_graph_is_refused_by_name():
    with pytest.raises(CudaGraphError, match="micro_batch_size"):
        kit.trainer(accelerator="cuda", cuda_graph=True, micro_batch_size=2).fit(kit.OneWeight(), kit.batches(1))
