import copy
from pathlib import Path

import pytest
import torch
from toolbox_kit import (
    Model,
    Steps,
    assert_resumes_exactly,
    assert_same_weights,
    both_frameworks,
    rows,
    trainer,
    two_ranks,
)
from torch.utils.data import DataLoader

import fulmen
from fulmen.callbacks import BatchSizeFinder, LearningRateFinder, ModelCheckpoint
from fulmen.errors import MisconfigurationException
from fulmen.loggers import CSVLogger
from fulmen.tuner import Tuner

SEARCH = {"min_lr": 1e-4, "max_lr": 0.5}


class Deterministic(Steps):
    def train_dataloader(self):
        self.backbone[2].p = 0
        return DataLoader(rows(16), 4)


@pytest.mark.parametrize("mode", ["exponential", "linear"])
def test_the_curve_and_the_suggestion_are_lightnings(mode):
    found = []
    for framework, kind in both_frameworks(Deterministic):
        model = kind()
        curve = framework.tuner.Tuner(trainer(framework, max_epochs=99)).lr_find(
            model, num_training=30, mode=mode, **SEARCH
        )
        found.append([*curve.results["lr"], *curve.results["loss"], curve.suggestion(), model.hparams.lr])
    assert found[1] == pytest.approx(found[0], rel=1e-4)


@pytest.mark.parametrize("flags", [dict, two_ranks])
def test_training_after_a_search_is_as_without_one(flags):
    def run(searches):
        model, loader = Model(batch_norm=True), DataLoader(rows(16), 4, shuffle=True, generator=torch.Generator())
        fitter = trainer(logger=CSVLogger("logs"), callbacks=[ModelCheckpoint()], **flags())
        if searches:
            curve = Tuner(fitter).lr_find(model, loader, num_training=20, update_attr=False, **SEARCH)
            assert len(curve.results["loss"]) == 20
            assert fitter.global_step == 0 and not fitter.callback_metrics and not list(Path().iterdir())
        fitter.fit(model, loader)
        return model

    assert_same_weights(run(True), run(False))


def test_a_diverging_search_ends_early_and_is_drawn():
    with pytest.warns(UserWarning, match="too few"):
        curve = Tuner(trainer()).lr_find(model := Model(), min_lr=1.0, max_lr=1e4, num_training=50)
    assert len(curve.results["lr"]) < 12 and curve.suggestion() is None and model.hparams.lr == 0.05

    curve = Tuner(trainer()).lr_find(model, num_training=20, **SEARCH)
    line, mark = curve.plot(suggest=True).axes[0].lines
    assert list(line.get_ydata()) == curve.results["loss"] and list(mark.get_xdata()) == [model.hparams.lr]


def test_the_callback_trains_with_the_rate_that_it_finds():
    trainer(callbacks=[finder := LearningRateFinder(num_training_steps=20, **SEARCH)]).fit(model := Model())
    trainer().fit(expected := Model(lr=finder.optimal_lr.suggestion()))
    assert_same_weights(model, expected)


def test_a_search_between_epochs_leaves_the_run_as_it_was():
    class EachEpoch(LearningRateFinder):
        def on_train_epoch_start(self, trainer, module):
            self.lr_find(trainer, module)

    trainer(callbacks=[EachEpoch(num_training_steps=6, update_attr=False)]).fit(model := Model(batch_norm=True))
    trainer().fit(expected := Model(batch_norm=True))
    assert_same_weights(model, expected)


class Hungry(Model):
    """Has memory for 20 samples."""

    def forward(self, batch):
        self.largest = max(len(batch), getattr(self, "largest", 0)) if len(batch) <= 20 else 0
        if len(batch) > 20:
            torch.empty(1 << 60, dtype=torch.uint8)
        return super().forward(batch)


@pytest.mark.parametrize(
    ("samples", "settings", "size"),
    [
        (99, {}, 16),
        (99, {"mode": "binsearch"}, 19),
        (99, {"mode": "binsearch", "margin": 0}, 20),
        (99, {"init_val": 64}, 16),
        (99, {"max_val": 10}, 10),
        (99, {"max_trials": 2}, 4),
        (12, {}, 12),
        (99, {"method": "validate"}, 8),
        (99, {"method": "predict"}, 8),
    ],
)
def test_the_largest_batch_size_is_found(samples, settings, size):
    model = Hungry(samples=samples)
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    assert Tuner(trainer()).scale_batch_size(model, **settings) == model.hparams.batch_size == size
    assert_same_weights(model, before)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_callback_runs_with_the_size_that_it_finds():
    trainer(callbacks=[BatchSizeFinder()]).fit(model := Hungry(samples=64))
    trainer().fit(expected := Hungry(samples=64, batch_size=16))
    assert_same_weights(model, expected)
    assert list(map(len, trainer(callbacks=[BatchSizeFinder(max_val=6)]).predict(Model()))) == [6, 2]


def test_a_resumed_run_keeps_what_was_found():
    def finders():
        return [BatchSizeFinder(), LearningRateFinder(num_training_steps=15, **SEARCH)]

    assert_resumes_exactly(finders, ["step5", "step2"], lambda: Hungry(samples=64))


def test_a_data_modules_batch_size():
    class Data(fulmen.LightningDataModule):
        size = 1

        def train_dataloader(self):
            return DataLoader(rows(99), self.size)

    Tuner(trainer()).scale_batch_size(Hungry(), datamodule=(data := Data()), batch_arg_name="size")
    assert data.size == 16


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (lambda: Tuner(trainer()).lr_find(Model(), attr_name="rate"), "no attribute or hyperparameter rate"),
        (lambda: Tuner(trainer()).lr_find(Model(), iter([rows(2)])), "is an iterator"),
        (lambda: Tuner(trainer()).lr_find(Model(), min_lr=2), "min_lr < max_lr"),
        (lambda: Tuner(trainer()).lr_find(Model(), dataloaders=[rows(2)]), "train_dataloaders"),
        (lambda: Tuner(trainer()).scale_batch_size(Model(), DataLoader(rows(4))), "cannot change"),
        (lambda: Tuner(trainer()).scale_batch_size(Model(), batch_arg_name="size"), "batch_arg_name"),
        (lambda: Tuner(trainer(**two_ranks())).scale_batch_size(Model()), "devices=1"),
    ],
)
def test_searches_that_cannot_work(search, message):
    with pytest.raises(MisconfigurationException, match=message):
        search()


def test_a_search_leaves_what_the_module_counts_as_it_was():
    class Counting(Model):
        def training_step(self, *args):
            self.steps += 1
            self.history.append(self.steps)
            return super().training_step(*args)

    model = Counting()
    model.steps, model.history = 0, []
    assert len(Tuner(trainer()).lr_find(model, num_training=20).results["lr"]) > 1
    assert (model.steps, model.history) == (0, [])
