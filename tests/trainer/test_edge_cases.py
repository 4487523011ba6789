"""Unusual but legal uses: edits at run time, saves at odd moments, and samplers of the user's own."""

import random

import pytest
import torch
from kit import OneWeight, Regression, Validated, assert_same_weights, batches, numbers, on_ranks, rows, seeded, trainer
from parity_kit import memory_logger
from resume_kit import assert_identical, train
from torch.optim import SGD
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, SequentialSampler, SubsetRandomSampler
from torchmetrics.classification import BinaryAUROC
from torchmetrics.retrieval import RetrievalMAP

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.errors import MisconfigurationException, RankError
from fulmen.trainer.optimizers import LRSchedulerConfig


def once(hook, action, call=1):
    """A callback that runs `action(trainer, module)` in that call of one hook."""
    calls = []

    def method(self, run, module, *args):
        calls.append(hook)
        if len(calls) == call:
            action(run, module)

    return type("Once", (L.Callback,), {hook: method})()


class Ones(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(batches(*[1] * self.count))


class NotesValidations(Validated):
    def __init__(self):
        super().__init__()
        self.validated_at = []

    def on_validation_end(self):
        self.validated_at.append(self.global_step)


# Edits at run time


def faster(module):
    return SGD(module.parameters(), lr=10.0)


def configure_again(run, module):
    module.configure_optimizers = lambda: faster(module)
    run.strategy.setup_optimizers(run)


@pytest.mark.parametrize("hook", ["on_validation_end", "on_train_epoch_end"])
@pytest.mark.parametrize(
    "replace",
    [
        lambda run, module: setattr(run, "optimizers", [faster(module)]),
        lambda run, module: setattr(run.strategy, "optimizers", [faster(module)]),
        lambda run, module: run.optimizers.__setitem__(0, faster(module)),
        configure_again,
    ],
)
def test_a_replaced_optimizer_takes_over(hook, replace):
    run = trainer(max_epochs=2, num_sanity_val_steps=0, callbacks=[once(hook, replace)])
    run.fit(model := Validated(), batches(1), batches(1))

    assert model.applied == 11


def test_schedulers_set_on_the_strategy_are_stepped():
    def schedule(run, module):
        run.strategy.lr_scheduler_configs = [LRSchedulerConfig(StepLR(run.optimizers[0], 1, 0.5), interval="step")]

    trainer(callbacks=[once("on_train_start", schedule)]).fit(model := OneWeight(), batches(1, 1, 1))

    assert model.applied == 1.75


def test_a_callback_added_inside_an_epoch_hears_all_that_follows():
    heard = []
    late = [once(hook, lambda run, _: heard.append(run.global_step)) for hook in ("on_train_batch_end", "on_train_end")]
    adding = once("on_train_batch_end", lambda run, _: run.callbacks.extend(late))
    trainer(callbacks=[adding]).fit(OneWeight(), batches(1, 1, 1))

    assert heard == [2, 3]


@pytest.mark.parametrize(("name", "value", "steps"), [("val_check_batch", 2, [2, 4]), ("limit_val_batches", 0, [])])
def test_validation_follows_a_change_inside_an_epoch(name, value, steps):
    change = once("on_train_batch_end", lambda run, _: setattr(run, name, value))
    trainer(callbacks=[change], num_sanity_val_steps=0).fit(
        model := NotesValidations(), batches(1, 1, 1, 1), batches(1)
    )

    assert model.validated_at == steps


def test_other_things_in_callback_metrics_do_not_break_saving():
    edit = once("on_train_epoch_end", lambda run, _: run.callback_metrics.update(note="good", table={}, score=0.5))
    saver = ModelCheckpoint(monitor="score")
    trainer(callbacks=[edit, saver]).fit(OneWeight(), batches(1))

    assert saver.best_model_score == 0.5
    assert torch.load(saver.best_model_path)["global_step"] == 1


def test_only_the_module_can_skip_the_rest_of_an_epoch():
    answering = type("Answering", (L.Callback,), {"on_train_batch_start": lambda *args: -1})()
    trainer(callbacks=[answering]).fit(model := OneWeight(), batches(1, 1))

    assert model.applied == 2


# Several calls of one Trainer


def test_a_call_from_inside_training_is_refused_and_one_after_it_is_not():
    predictions = []

    def predict(run, module):
        predictions.extend(run.predict(module, batches(2)))

    with pytest.raises(MisconfigurationException, match="predict was called from on_train_epoch_end"):
        trainer(callbacks=[once("on_train_epoch_end", predict)]).fit(OneWeight(), batches(1))
    trainer(callbacks=[once("on_train_end", predict)]).fit(OneWeight(), batches(1))

    assert predictions == [-2]


def test_a_checkpoint_path_that_was_set_is_loaded_until_it_is_unset():
    (first := trainer()).fit(Validated(), batches(3), batches(1))
    first.save_checkpoint("three.ckpt")
    run = trainer()

    run.ckpt_path = "three.ckpt"
    assert [run.test(Validated(), batches(1), verbose=False) for _ in range(2)] == [[{"w": -3}]] * 2
    run.ckpt_path = None
    assert run.test(Validated(), batches(1), verbose=False) == [{"w": 0}]


def test_the_data_module_stays_reachable_when_a_later_call_gets_loaders():
    class Data(L.LightningDataModule):
        scale = 5

        def train_dataloader(self):
            return batches(1)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch * 100

    class Scaling(OneWeight):
        def predict_step(self, batch):
            return batch * self.trainer.datamodule.scale

    (run := trainer()).fit(model := Scaling(), Data())

    assert run.predict(model, batches(2)) == [10]


def test_validate_counts_its_logged_steps_apart_from_fit():
    class PerStep(OneWeight):
        def validation_step(self, batch, batch_idx):
            self.log("val", 1.0, on_step=True, on_epoch=False)

    (run := trainer(logger=memory_logger(L))).fit(model := PerStep(), batches(1), batches(1, 1))
    run.validate(model, batches(1, 1), verbose=False)

    assert [step for step, row in run.logger.rows if "val" in row] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ({"val_check_interval": 4}, [4, 10]),
        ({"val_check_interval": 4, "check_val_every_n_epoch": None}, [4, 8, 12]),
        ({"val_check_interval": 9}, [6, 12]),
    ],
)
def test_a_stream_is_validated_at_its_interval(flags, steps):
    trainer(max_epochs=2, num_sanity_val_steps=0, **flags).fit(model := NotesValidations(), Ones(6), batches(1))

    assert model.validated_at == steps


# Saving at odd moments


@pytest.mark.parametrize("hook", ["on_validation_end", "on_train_epoch_start", "on_train_batch_end", "on_train_end"])
def test_a_plain_callback_saves_an_exact_checkpoint(hook, tmp_path):
    # The first validation is the sanity check.
    expected = train(tmp_path, callbacks=[once(hook, lambda run, _: run.save_checkpoint("own.ckpt"))])
    resumed = train(tmp_path, "own.ckpt", callbacks=[once(hook, lambda *_: None)])

    del resumed["best"], expected["best"]  # the first run's files are in the way
    assert_identical(resumed, expected)


@pytest.mark.parametrize(
    ("hook", "call", "applied"),
    [
        ("on_train_batch_start", 2, 22),
        ("on_before_backward", 1, 22),
        ("on_after_backward", 1, 22),
        ("on_before_optimizer_step", 1, 22),  # the first batch's gradient cannot be told from the second's
    ],
)
def test_a_batch_that_was_saved_half_done_counts_once(hook, call, applied):
    data, save = batches(1, 3, 10, 30), once(hook, lambda run, _: run.save_checkpoint("inside.ckpt"), call)
    trainer(accumulate_grad_batches=2, callbacks=[save]).fit(OneWeight(), data)
    with pytest.warns(UserWarning, match="saved inside a batch") as caught:
        trainer(accumulate_grad_batches=2).fit(model := OneWeight(), data, ckpt_path="inside.ckpt")

    assert model.applied == applied
    assert any("window starts again" in str(each.message) for each in caught) == (hook == "on_before_optimizer_step")


class Staged(Regression):
    """Changes its data, what is frozen and what drops out from epoch to epoch."""

    def __init__(self):
        super().__init__()
        self.net.insert(1, torch.nn.Dropout())
        self.data, self.generator = Resampled(), torch.Generator().manual_seed(1)

    def train_dataloader(self):
        return DataLoader(self.data, 4, generator=self.generator)

    def on_train_epoch_start(self):
        count = 8 + 4 * self.current_epoch * (self.trainer.world_size == 1)  # a DistributedSampler has a fixed length
        self.data.rows = torch.randn(count, 5) + torch.rand((), generator=self.generator)
        if self.current_epoch == 1:
            self.net[0].requires_grad_(False)
            self.net[1].eval()


class Resampled(Dataset):
    rows = rows(8)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


@pytest.mark.parametrize("flags", [{}, {"devices": 2, "strategy": "ddp_fork"}], ids=str)
def test_what_epoch_hooks_changed_is_resumed(flags, tmp_path):
    by_step = ModelCheckpoint("steps", every_n_train_steps=1, save_top_k=-1)
    by_validation = ModelCheckpoint("validations", save_top_k=-1, save_on_train_epoch_end=False)
    trainer(max_epochs=3, callbacks=[by_step, by_validation], **flags).fit(unbroken := seeded(Staged))

    points = sorted(tmp_path.glob("*/*.ckpt"))
    assert len(points) >= 6
    for point in points[:: 2 if flags else 1]:
        trainer(max_epochs=3, **flags).fit(resumed := Staged(), ckpt_path=point)
        assert_same_weights(resumed, unbroken)


def test_a_layer_that_the_new_script_freezes_stays_frozen():
    (first := trainer()).fit(saved := seeded())
    first.save_checkpoint("first.ckpt")
    (model := Regression()).net[0].requires_grad_(False)
    trainer(max_epochs=2).fit(model, ckpt_path="first.ckpt")

    assert_same_weights(model.net[0], saved.net[0])
    assert not torch.equal(model.net[2].weight, saved.net[2].weight)


def test_a_checkpoint_callback_serves_a_second_trainer():
    saver = ModelCheckpoint("shared")
    for value in (1, 2):
        trainer(callbacks=[saver]).fit(OneWeight(), batches(value))

    assert OneWeight.load_from_checkpoint(saver.best_model_path).applied == 2


@pytest.mark.filterwarnings("error:Rank 0 has waited")
def test_saving_on_one_rank_is_pointed_out(monkeypatch):
    monkeypatch.setattr("fulmen.trainer.trainer._SAVE_WAIT_SECONDS", 0)
    save = once("on_train_epoch_end", lambda run, _: run.is_global_zero and run.save_checkpoint("alone.ckpt"))

    with pytest.raises(RankError, match="Every rank has to call it"):
        on_ranks(callbacks=[save]).fit(OneWeight(), numbers(1, 1))


# The module on its own


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_module_without_a_trainer_can_be_traced():
    model, example = Regression(), rows(2)

    for traced in (model.to_torchscript(method="trace", example_inputs=example), torch.jit.trace(model, example)):
        assert torch.equal(traced(example), model(example))
    with pytest.raises(RuntimeError, match="no Trainer yet"):
        _ = model.trainer


@pytest.mark.parametrize("kind", [OneWeight, L.LightningDataModule])
def test_loading_into_an_instance_is_refused(kind):
    with pytest.raises(TypeError, match=f"loaded = {kind.__name__}.load_from_checkpoint"):
        kind().load_from_checkpoint("any.ckpt")


def test_hyperparameters_from_a_copy_of_an_argument_or_from_none():
    class Configured(OneWeight):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config and dict(config))

    (run := trainer()).fit(Configured({"width": 3}), batches(1))
    run.save_checkpoint("configured.ckpt")

    assert Configured.load_from_checkpoint("configured.ckpt").hparams == {"width": 3}
    assert Configured(None).hparams == {}


# Ranks


def test_changed_hyperparameters_come_back_from_spawned_ranks():
    change = once("on_train_start", lambda _, module: module.hparams.update(lr=5))
    on_ranks(callbacks=[change]).fit(model := Regression())

    assert model.hparams.lr == 5


class Ranking(OneWeight):
    """Its metrics keep lists: one joins the items before it syncs, and one sends them one by one."""

    def __init__(self):
        super().__init__()
        self.joined, self.itemised = BinaryAUROC(), RetrievalMAP()

    def validation_step(self, batch, batch_idx):
        scores, labels = (batch + torch.tensor([0.1, 0.5, 0.3])) % 1, torch.tensor([0, 1, 1])
        self.joined.update(scores, labels)
        self.itemised.update(scores, labels, (batch * 10).long().expand(3))
        self.log_dict({"joined": self.joined, "itemised": self.itemised})


@pytest.mark.parametrize("samples", [[0.6], [0.6, 0.1, 0.8]], ids=str)
def test_list_metrics_sync_over_uneven_shares(samples):
    results = [run.validate(Ranking(), numbers(*samples), verbose=False) for run in (on_ranks(), trainer())]

    assert results[0] == results[1]


class Prebuilt(BatchSampler):
    def __init__(self, sampler):
        super().__init__(sampler, 2, False)
        self.batches = list(super().__iter__())

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


class Buckets:
    def __iter__(self):
        order = random.sample(range(12), 12)
        return (order[start : start + 2] for start in range(0, 12, 2))

    def __len__(self):
        return 6


class SeededByRank(OneWeight):
    """Sums its samples over all ranks. They are powers of two, so the sum shows which were used, and how often."""

    def setup(self, stage):
        L.seed_everything(self.global_rank, verbose=False)

    def training_step(self, batch, batch_idx):
        self.log("trained", batch.sum(), on_step=False, on_epoch=True, reduce_fx="sum")
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("validated", batch.sum(), reduce_fx="sum")


@pytest.mark.parametrize(
    "sampling",
    [
        {"shuffle": True},
        {"sampler": SubsetRandomSampler(range(12))},
        {"batch_sampler": Buckets()},
        {"batch_sampler": Prebuilt(SequentialSampler(range(12)))},
        {"batch_sampler": type("Lazy", (BatchSampler,), {})(SequentialSampler(range(12)), 2, False)},
    ],
    ids=["shuffled", "random subset", "random batches", "batches built ahead", "subclass"],
)
def test_ranks_use_each_sample_once(sampling):
    loader = DataLoader(2.0 ** torch.arange(12), **sampling)
    (run := on_ranks()).fit(SeededByRank(), loader, loader)

    assert run.callback_metrics == {"trained": 4095, "validated": 4095}
