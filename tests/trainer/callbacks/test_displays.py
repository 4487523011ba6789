import copy
import io
import logging
import pickle
from datetime import timedelta

import pytest
import torch
from toolbox_kit import Model, SaveEachStepAndEpoch, assert_same_weights, both_frameworks, rows, trainer, two_ranks

from fulmen.callbacks import ModelSummary, RichModelSummary, RichProgressBar, Timer, TQDMProgressBar
from fulmen.errors import MisconfigurationException
from fulmen.trainer.callbacks import paced_progress_bar, timer
from fulmen.utilities import summarize


def with_bar(bar, **flags):
    return trainer(callbacks=[bar, *flags.pop("callbacks", ())], enable_progress_bar=True, **flags)


def test_tqdm_shows_each_loop_and_pickles(capsys, monkeypatch):
    monkeypatch.setenv("FULMEN_PROGRESS", "bar")
    fitter, model = with_bar(bar := TQDMProgressBar()), Model()
    fitter.fit(model)
    fitter.test(model, verbose=False)
    fitter.predict(model)
    shown = capsys.readouterr().out
    for text in (
        "Sanity Checking",
        "Epoch 1: 100%",
        "4/4",
        "loss=",
        "val=",
        "Testing DataLoader 0: 100%",
        "Predicting",
    ):
        assert text in shown
    assert pickle.loads(pickle.dumps(bar)).refresh_rate == 1


@pytest.mark.parametrize("kind", [TQDMProgressBar, RichProgressBar])
def test_a_refresh_rate_of_zero_shows_only_what_is_printed(kind, capsys):
    class Talks(Model):
        def on_train_end(self):
            self.print("over")

    with_bar(kind(refresh_rate=0)).fit(Talks())
    assert capsys.readouterr().out == "over\n"


def test_metrics_are_read_only_when_a_redraw_is_due(monkeypatch):
    class Counting(TQDMProgressBar):
        reads = 0

        def get_metrics(self, *args):
            self.reads += 1
            return super().get_metrics(*args)

    monkeypatch.setattr(paced_progress_bar, "monotonic", lambda: 1.0)
    with_bar(bar := Counting(), max_epochs=1, limit_val_batches=0).fit(Model(samples=200))
    assert bar.reads == 3  # the first batch, the epoch's end and the run's


def test_a_resumed_bar_starts_where_the_run_was():
    trainer(callbacks=[SaveEachStepAndEpoch()]).fit(Model())

    class Noting(TQDMProgressBar):
        def on_train_epoch_start(self, *args):
            super().on_train_epoch_start(*args)
            starts.append((self.train_progress_bar.n, self.train_progress_bar.total))

    starts = []
    with_bar(Noting(leave=True)).fit(Model(), ckpt_path="points/step3.ckpt")
    assert starts == [(3, 4), (0, 4)]


@pytest.mark.parametrize(("progress", "once"), [("bar", "Training:"), ("lines", "Epoch 0: 100%")])
def test_one_rank_draws(progress, once, capfd, monkeypatch):
    monkeypatch.setenv("FULMEN_PROGRESS", progress)
    with_bar(TQDMProgressBar(), max_epochs=1, **two_ranks()).fit(Model())
    assert capfd.readouterr().out.count(once) == 1


def test_rich_shows_progress_metrics_and_the_summary(capsys):
    screen = io.StringIO()
    bar = RichProgressBar(leave=True, console_kwargs={"file": screen, "width": 150})
    fitter = with_bar(bar, callbacks=[RichModelSummary(max_depth=-1)])
    fitter.fit(model := Model())
    fitter.test(model, verbose=False)
    for text in ("Epoch 0/1", "Epoch 1/1", "4/4", "loss: ", "Testing DataLoader 0", "2/2"):
        assert text in screen.getvalue()
    assert "backbone.0" in capsys.readouterr().out


def test_the_summary_has_lightnings_figures():
    figures = []
    for framework, kind in both_frameworks():
        model = kind(batch_norm=True)
        model.example_input_array = rows(2)
        model.head.requires_grad_(False).eval()
        summary = framework.utilities.model_summary.ModelSummary(model, max_depth=-1)
        names = "layer_names layer_types in_sizes out_sizes param_nums total_parameters trainable_parameters"
        figures.append(
            [getattr(summary, name) for name in f"{names} model_size total_flops total_training_modes".split()]
        )
    assert figures[1] == figures[0]


def test_the_example_forward_leaves_no_trace(caplog):
    class Noisy(Model):
        def forward(self, batch):
            self.calls += 1
            return super().forward(batch + torch.rand(()))

    model = Noisy(batch_norm=True)
    model.register_buffer("calls", torch.zeros(()))
    model.example_input_array = rows(2)
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    assert "[2, 5]" in str(summarize(model))
    assert_same_weights(model, before)
    assert model.training and torch.equal(torch.get_rng_state(), random_state)
    with caplog.at_level(logging.INFO):
        trainer(callbacks=[ModelSummary(2)], max_epochs=1).fit(model)
    assert "BatchNorm1d" in caplog.text


class Ticking(Model):
    """Each step takes a second of a made-up clock."""

    now = 0

    def on_train_batch_start(self, *args):
        Ticking.now += 1


@pytest.mark.parametrize(("interval", "steps"), [("step", 6), ("epoch", 8)])
def test_the_timer_stops_training_and_counts_on_after_a_resume(interval, steps, monkeypatch):
    monkeypatch.setattr(timer, "monotonic", lambda: Ticking.now)
    for path, saver in ((None, [SaveEachStepAndEpoch()]), ("points/step2.ckpt", []), (f"points/step{steps}.ckpt", [])):
        fitter = trainer(callbacks=[clock := Timer("00:00:00:06", interval), *saver], max_epochs=9)
        fitter.fit(Ticking(), ckpt_path=path)
        assert fitter.global_step == clock.time_elapsed() == steps


def test_lengths_of_time():
    for given in ("01:02:03:04", {"days": 1, "seconds": 7384}, timedelta(1, 7384)):
        assert timer.as_timedelta("max_time", given) == timedelta(1, 7384)
    for given in ("10:00", 60, {"hour": 1}, timedelta(-1)):
        with pytest.raises(MisconfigurationException, match=r"max_time=.*DD:HH:MM:SS"):
            timer.as_timedelta("max_time", given)
