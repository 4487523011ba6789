"""Several ranks over gloo: metrics count each sample once, nothing hangs, and the parent gets the outcome."""

import os

import pytest
import torch
from kit import (
    OneWeight,
    PerRank,
    Regression,
    Validated,
    WholeBatches,
    assert_same_weights,
    numbers,
    on_ranks,
    rows,
    seeded,
    trainer,
)
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics import MeanMetric

import fulmen as L
from fulmen.callbacks import EarlyStopping, ModelCheckpoint
from fulmen.errors import MisconfigurationException, RankError
from fulmen.strategies import DDPStrategy
from fulmen.strategies.launchers.launcher import Launcher


class Averaging(OneWeight):
    def __init__(self):
        super().__init__()
        self.mean, self.kept, self.gathered = MeanMetric(), [], []

    def validation_step(self, batch, batch_idx):
        self.mean.update(batch)
        self.log("metric", self.mean)
        self.log("plain", batch.mean())
        self.log("synced", batch.mean(), on_step=True, on_epoch=True, sync_dist=True)
        self.log("count", len(batch), reduce_fx="sum")
        self.trainer.strategy.reduce(batch.sum())
        self.kept.append(batch)
        self.gathered.append(self.all_gather(batch))

    def on_validation_epoch_end(self):
        self.everything = sorted(self.all_gather(torch.cat([torch.empty(0), *self.kept])).flatten().tolist())


@pytest.mark.parametrize(("ranks", "values"), [(2, [10, 0, 0, 0, 0]), (3, [1, 2, 3, 4, 5, 6, 14]), (3, [1, 2])])
def test_evaluation_counts_each_sample_once_and_collectives_inside_it_meet(ranks, values):
    (results,) = on_ranks(ranks).validate(model := Averaging(), numbers(*values, batch_size=2), verbose=False)

    mean = sum(values) / len(values)
    assert results == pytest.approx({"metric": mean, "plain": mean, "synced_epoch": mean, "count": len(values)})
    assert model.everything == sorted(values)
    assert sorted(value for part in model.gathered for value in part.flatten().tolist()) == sorted(values)


def test_metrics_are_matched_by_name_whatever_their_order_and_whoever_logs_them():
    class Disorderly(OneWeight):
        def training_step(self, batch, batch_idx):
            values = [("a", 1.0), ("b", 100.0)][:: -1 if self.global_rank else 1]
            self.log_dict(dict(values), on_step=True, on_epoch=True, sync_dist=True)
            self.log("local", float(self.global_rank), on_step=False, on_epoch=True, rank_zero_only=True)
            self.log("rank", float(self.global_rank), on_step=False, on_epoch=True)
            if self.global_rank == 1:
                self.log("lonely", 7.0, on_step=True, on_epoch=True, sync_dist=True)
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            if self.global_rank == 1:
                self.log("late", 9.0)

    (run := on_ranks()).fit(Disorderly(), numbers(1, 2, 3, 4))

    expected = {"a_step": 1, "b_step": 100, "a": 1, "b": 100, "local": 0, "rank": 0.5, "lonely": 7, "late": 9}
    assert {name: run.callback_metrics[name] for name in expected} == expected


def test_one_rank_can_stop_all():
    class Tired(OneWeight):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.should_stop |= self.global_rank == 1 and batch_idx == 2

        def on_train_end(self):
            self.steps = self.all_gather(self.global_step).tolist()

    on_ranks(max_epochs=9).fit(model := Tired(), numbers(*range(40)))
    assert model.steps == [4, 4]


def test_the_training_sampler_is_a_seeded_and_padded_distributed_sampler():
    class Seeing(OneWeight):
        def on_train_start(self):
            self.seen = []

        def on_train_batch_start(self, batch, batch_idx):
            self.seen += batch.tolist()

    L.seed_everything(5)
    on_ranks(3, max_epochs=2).fit(model := Seeing(), DataLoader(torch.arange(10.0), 2, shuffle=True))

    expected, sampler = [], DistributedSampler(range(10), 3, 0, seed=5)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        expected += list(sampler)
    assert model.seen == expected


def test_evaluation_uses_rank_zeros_buffers():
    class Normalising(Validated):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(1, affine=False)

        def training_step(self, batch, batch_idx):
            self.norm(batch[:, None])
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.means = self.all_gather(self.norm.running_mean).flatten().tolist()

    on_ranks().fit(model := Normalising(), PerRank([[1, 3]], [[50, 70]]), numbers(1, 2))
    assert model.means == pytest.approx([0.2, 0.2])


@pytest.mark.parametrize("ranks", [2, 3])
def test_predictions_come_in_the_data_sets_order(ranks):
    class Naming(Regression):
        def predict_step(self, batch):
            return {"value": self(batch), "names": [f"{row[0]:.3f}" for row in batch]}

    together, alone = (run.predict(seeded(Naming), DataLoader(rows(11), 4)) for run in (on_ranks(ranks), trainer()))

    assert [batch["names"] for batch in together] == [batch["names"] for batch in alone]
    torch.testing.assert_close([batch["value"] for batch in together], [batch["value"] for batch in alone])


def test_there_is_no_gradient_sync_inside_an_accumulation_window():
    def counting(state, bucket):
        state.syncs += 1
        return allreduce_hook(None, bucket)

    model = OneWeight()
    model.syncs = 0
    strategy = DDPStrategy(start_method="fork", ddp_comm_state=model, ddp_comm_hook=counting)
    on_ranks(strategy=strategy, accumulate_grad_batches=3).fit(model, PerRank([1] * 6, [3] * 6))

    assert (model.syncs, model.applied) == (2, 4.0)


def test_a_step_adds_no_blocking_collective():
    class Counting(Regression):
        def on_train_start(self):
            self.counts, self.calls, self.token_counts = [], 0, 0
            for name in ("all_reduce", "all_gather", "broadcast", "barrier", "gather"):
                setattr(
                    torch.distributed.ProcessGroup,
                    name.replace("all_", "all"),
                    self.counted(name.replace("all_", "all")),
                )

        def counted(self, name):
            original = getattr(torch.distributed.ProcessGroup, name)

            def collective(*args, **kwargs):
                is_asynchronous = name == "allreduce" and getattr(kwargs.get("opts", args[-1]), "asyncOp", False)
                self.token_counts += is_asynchronous
                self.calls += not is_asynchronous
                return original(*args, **kwargs)

            return collective

        def on_train_batch_start(self, batch, batch_idx):
            self.counts.append((self.calls, self.token_counts - batch_idx))

    on_ranks(callbacks=[ModelCheckpoint()]).fit(model := Counting(), DataLoader(rows(40), 2))

    # Each step has one count of tokens, which a rank without a cross-entropy sends without waiting.
    assert model.counts[1][0] > 0 and model.counts[1] == model.counts[-1]


def test_unused_parameters_are_named_with_the_remedy():
    class Partial(OneWeight):
        def __init__(self):
            super().__init__()
            self.spare = torch.nn.Linear(1, 1)

    with pytest.raises(MisconfigurationException, match=r"spare\.weight.*find_unused_parameters"):
        on_ranks().fit(Partial(), numbers(1, 2))
    on_ranks(strategy="ddp_fork_find_unused_parameters_true").fit(model := Partial(), numbers(1, 2))
    assert model.applied == 1.5


@pytest.mark.parametrize("start_method", ["forkserver", "fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_after_a_spawned_run_the_parent_has_what_one_process_would_leave(start_method):
    def run(name, **flags):
        callbacks = [ModelCheckpoint(name, monitor="val"), EarlyStopping("val", min_delta=9)]
        (result := trainer(max_epochs=2, callbacks=callbacks, **flags)).fit(seeded(WholeBatches))
        return result

    one, two = run("one"), run("two", strategy=DDPStrategy(start_method=start_method), devices=2)

    assert_same_weights(two.lightning_module, one.lightning_module, 1e-6)
    torch.testing.assert_close(two.optimizers[0].state_dict()["state"], one.optimizers[0].state_dict()["state"])
    torch.testing.assert_close(two.callback_metrics["val"], one.callback_metrics["val"])
    torch.testing.assert_close(two.checkpoint_callback.best_model_score, one.checkpoint_callback.best_model_score)
    assert (two.global_step, two.current_epoch, two.early_stopping_callback.wait_count) == (8, 2, 1)
    assert two.state.finished and os.path.exists(two.checkpoint_callback.best_model_path)
    if start_method == "fork":
        for each in (one, two):
            each.save_checkpoint("parent.ckpt")
            each.fit_loop.max_epochs = 3
            each.fit(each.lightning_module, ckpt_path="parent.ckpt")
        assert two.global_step == 12
        assert_same_weights(two.lightning_module, one.lightning_module, 1e-6)
        assert two.validate(ckpt_path="best", verbose=False)[0] == pytest.approx(one.validate(ckpt_path="best")[0])


def test_a_failed_rank_is_named_with_its_traceback():
    class Failing(OneWeight):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) / (1 // (1 - self.global_rank * batch_idx))

    with pytest.raises(RankError, match=r"(?s)Rank 1 raised.*in training_step.*ZeroDivisionError"):
        (run := on_ranks()).fit(Failing(), numbers(*range(8)))
    assert run.interrupted


def test_what_cannot_be_pickled_is_refused_before_launch():
    class Local(OneWeight):
        pass

    with pytest.raises(MisconfigurationException, match="top level of a file"):
        on_ranks(strategy="ddp_spawn").fit(Local(), numbers(1, 2))


def test_after_spawning_a_script_is_not_run_again_for_ranks(monkeypatch):
    monkeypatch.setattr(Launcher, "spawned_by", None)
    built_before = on_ranks(strategy="ddp")
    on_ranks().fit(model := OneWeight(), numbers(1, 3))
    on_ranks(strategy="ddp").fit(model, numbers(1, 3))

    assert model.applied == 4.0
    with pytest.raises(MisconfigurationException, match="Use one kind"):
        built_before.fit(model, numbers(1, 3))
