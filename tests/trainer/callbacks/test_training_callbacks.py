"""Each callback against Lightning's, across a resume, and on two ranks."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from toolbox_kit import (
    Model,
    Steps,
    assert_resumes_exactly,
    assert_same_weights,
    both_frameworks,
    csv_rows,
    rows,
    trainer,
    two_ranks,
)
from torch.utils.data import DataLoader

import fulmen
from fulmen import callbacks
from fulmen.errors import MisconfigurationException, RankError
from fulmen.loggers import CSVLogger
from fulmen.strategies import FSDPStrategy
from fulmen.utilities import Throughput, measure_flops

MAKERS = {
    "accumulation": lambda c: c.GradientAccumulationScheduler({0: 2, 1: 4, 3: 1}),
    "average": lambda c: c.WeightAveraging(),
    "ema": lambda c: c.EMAWeightAveraging(decay=0.8, update_every_n_steps=2, update_starting_at_epoch=2),
    "swa": lambda c: c.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2),
    "backbone": lambda c: c.BackboneFinetuning(1, lambda epoch: 4),
    "rates": lambda c: c.LearningRateMonitor(log_momentum=True),
    "spikes": lambda c: c.SpikeDetection(rtol=50),
}


@pytest.mark.parametrize("name", MAKERS)
def test_the_weights_are_those_that_lightning_gives(name):
    models = []
    for framework, kind in both_frameworks():
        models.append(kind())
        logger = framework.loggers.CSVLogger("logs")
        trainer(framework, callbacks=[MAKERS[name](framework.callbacks)], max_epochs=4, logger=logger).fit(models[-1])
    assert_same_weights(*models, exactly=False)


@pytest.mark.long(but_for=["accumulation", "ema", "backbone"])
@pytest.mark.parametrize("name", MAKERS)
def test_resuming_is_exact(name):
    class Hooked(Model):
        def on_train_epoch_start(self):
            """A hook of the user's makes a resumed run load the weights a second time."""

    points = ["step15", "epoch2", "step9", "epoch0", "step2"]
    assert_resumes_exactly(lambda: [MAKERS[name](callbacks)], points, partial(Hooked, batch_norm=True), max_epochs=4)


class RanksAgree(fulmen.Callback):
    def on_train_end(self, trainer, module):
        for one, other in (trainer.strategy.all_gather(parameter) for parameter in module.parameters()):
            assert torch.equal(one, other)


@pytest.mark.long(but_for=["accumulation"])
@pytest.mark.parametrize("names", [["accumulation", "ema", "rates", "spikes"], ["swa"], ["backbone"]], ids="+".join)
def test_two_ranks_agree_and_resume_exactly(names):
    def make():
        return [*(MAKERS[name](callbacks) for name in names), RanksAgree()]

    assert_resumes_exactly(make, ["step5"], partial(Model, batch_norm=True), two_ranks, max_epochs=4)


@pytest.mark.long(but_for=["2"])
@pytest.mark.parametrize("thaws_at", [1, 2])
def test_the_parent_of_ranks_that_fine_tuned_can_save_for_them(thaws_at):
    def run(epochs, ckpt_path=None):
        fitter = trainer(callbacks=[callbacks.BackboneFinetuning(thaws_at)], max_epochs=epochs, **two_ranks())
        fitter.fit(model := Model(), ckpt_path=ckpt_path)
        fitter.save_checkpoint(f"{epochs}.ckpt")
        return model

    run(2)
    assert_same_weights(run(3, "2.ckpt"), run(3))


def sharded():
    return {"devices": 2, "strategy": FSDPStrategy(start_method="fork")}


def test_thawing_sharded_weights_is_refused_before_training():
    with pytest.raises(MisconfigurationException, match="needs whole weights"):
        trainer(callbacks=[MAKERS["backbone"](callbacks)], **sharded()).fit(Model())


def test_the_others_work_with_sharded_weights():
    def with_example():
        model = Model()
        model.example_input_array = rows(2)
        return model

    def make():
        return [callbacks.ModelSummary(-1), *(MAKERS[name](callbacks) for name in ("accumulation", "rates", "spikes"))]

    assert_resumes_exactly(make, ["step3"], with_example, sharded, max_epochs=3)


class Groups(Steps):
    def configure_optimizers(self):
        groups = [{"params": self.backbone.parameters()}, {"params": self.head.parameters(), "lr": 0.1, "name": "head"}]
        optimizer = torch.optim.Adam(groups, 0.01, weight_decay=0.5)
        by_step = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step", "name": "fast"}
        return [optimizer], [by_step, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Unscheduled(Steps):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("interval", [None, "step", "epoch"])
@pytest.mark.parametrize("steps", [Groups, Unscheduled])
def test_learning_rates_are_logged_as_lightning_logs_them(steps, interval):
    logs = []
    for framework, kind in both_frameworks(steps):
        monitor, logger = (
            framework.callbacks.LearningRateMonitor(interval, True, True),
            framework.loggers.CSVLogger("."),
        )
        trainer(framework, callbacks=[monitor], logger=logger, log_every_n_steps=2).fit(kind())
        logged = [row for row in csv_rows(logger.log_dir) if "epoch" not in row]
        logs.append(([{name: float(value) for name, value in row.items()} for row in logged], monitor.lrs))
    assert logs[1] == logs[0] and logs[1][0]


def test_the_average_is_validated_and_saved():
    saver = callbacks.ModelCheckpoint(".")
    fitter = trainer(callbacks=[callbacks.EMAWeightAveraging(decay=0.9), saver])
    fitter.fit(model := Model())
    loaded = Model.load_from_checkpoint(saver.best_model_path)
    assert_same_weights(loaded, model)
    assert trainer().validate(loaded, verbose=False)[0]["val"] == fitter.callback_metrics["val"].item()

    fitter.save_checkpoint("end.ckpt")
    for path in (None, "end.ckpt"):
        trainer(callbacks=[callbacks.EMAWeightAveraging(decay=0.9)], max_epochs=3).fit(
            longer := Model(), ckpt_path=path
        )
        assert_same_weights(longer, model := longer if path is None else model)


def test_swa_measures_batch_norms_for_the_averaged_weights():
    trainer(callbacks=[callbacks.StochasticWeightAveraging(0.01, 1)], max_epochs=3).fit(model := Model(batch_norm=True))
    torch.testing.assert_close(model.backbone[1].running_mean, model.backbone[0](rows(16)[:, :3]).mean(0))
    assert model.backbone[1].momentum == 0.1


def test_a_frozen_backbone_does_not_move():
    trainer(callbacks=[callbacks.BackboneFinetuning(5, train_bn=False)]).fit(model := Model(batch_norm=True))
    assert_same_weights(model.backbone, Model(batch_norm=True).backbone)
    assert not torch.equal(model.head.weight, Model().head.weight)


def test_layers_do_not_thaw_at_another_rate_than_was_asked_for():
    class Everything(Model):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Grouped(Groups, fulmen.LightningModule):
        pass

    fitter = trainer(callbacks=[callbacks.BackboneFinetuning(1)])
    with pytest.raises(MisconfigurationException, match=r"thaw at a learning rate of 0\.01, .* at 0\.1"):
        fitter.fit(model := Everything())
    assert fitter.global_step == 0
    with pytest.raises(MisconfigurationException, match="thaw at a learning rate"):
        callbacks.BaseFinetuning.unfreeze_and_add_param_group(model.backbone, model.configure_optimizers())

    for model, ratio in [(Everything(), 1), (Grouped(), 0.1)]:
        with pytest.warns(UserWarning, match="keep their learning rate"):
            trainer(callbacks=[callbacks.BackboneFinetuning(1, backbone_initial_ratio_lr=ratio)]).fit(model)
        assert not torch.equal(model.backbone[0].weight, Model().backbone[0].weight)


class Spiking(Model):
    def training_step(self, batch, batch_idx):
        is_spike = batch_idx == 3 and self.global_rank == self.trainer.world_size - 1
        return self.loss(batch) * 0 + (self.height if is_spike else 1.0)


@pytest.mark.parametrize(
    ("height", "settings", "is_spike"),
    [(2.9, {}, False), (3.1, {}, True), (4.0, {"atol": 5}, False), (9.0, {"warmup": 4}, False), (torch.nan, {}, True)],
)
def test_what_counts_as_a_spike(height, settings, is_spike):
    model, fitter = Spiking(), trainer(callbacks=[callbacks.SpikeDetection(**settings)], max_epochs=1)
    model.height = height
    if is_spike:
        with pytest.raises(callbacks.TrainingSpikeException, match="batch 3"):
            fitter.fit(model)
        assert json.loads(Path("skip_batches.json").read_text()) == [2, 3]
    else:
        fitter.fit(model)
        assert fitter.global_step == 4


def test_a_spike_on_one_rank_stops_all_and_leaves_a_whole_checkpoint():
    model = Spiking(samples=32)
    model.height = 9.0
    with pytest.raises(RankError, match="TrainingSpikeException"):
        trainer(callbacks=[callbacks.SpikeDetection(), callbacks.OnExceptionCheckpoint(".")], **two_ranks()).fit(model)
    assert torch.load("on_exception.ckpt")["optimizer_states"]


class Failing(Model):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 3 and self.global_rank == self.trainer.world_size - 1:
            raise OSError("no more disk")


def test_a_run_goes_on_from_the_checkpoint_of_an_exception():
    with pytest.raises(OSError, match="no more disk"):
        trainer(callbacks=[callbacks.OnExceptionCheckpoint("saved")]).fit(Failing())
    trainer().fit(resumed := Model(), ckpt_path="saved/on_exception.ckpt")
    trainer().fit(unbroken := Model())
    assert_same_weights(resumed, unbroken)


def test_a_rank_that_fails_alone_saves_the_weights():
    with pytest.raises(RankError, match="no more disk"):
        trainer(callbacks=[callbacks.OnExceptionCheckpoint(".")], **two_ranks()).fit(Failing())
    trainer(max_steps=3, **two_ranks()).fit(expected := Model())
    assert_same_weights(Model.load_from_checkpoint("on_exception.ckpt"), expected)


class Writer(callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        torch.save((batch_indices, prediction), f"batch{trainer.global_rank}-{batch_idx}.pt")

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        torch.save((sum(batch_indices[0], []), torch.cat(predictions)), f"epoch{trainer.global_rank}.pt")  # noqa: RUF017


@pytest.mark.parametrize("flags", [dict, two_ranks])
def test_each_prediction_is_written_once_with_its_index(flags):
    model = Model().eval()
    trainer(callbacks=[Writer("batch_and_epoch")], **flags()).predict(
        model, DataLoader(rows(5), 2), return_predictions=False
    )
    for pattern in ("batch*.pt", "epoch*.pt"):
        pairs = sorted((i, row) for path in Path().glob(pattern) for i, row in zip(*torch.load(path), strict=True))
        assert [index for index, _ in pairs] == [0, 1, 2, 3, 4]
        torch.testing.assert_close(torch.stack([row for _, row in pairs]), model(rows(5)))


def test_throughput_leaves_out_the_time_of_validation(monkeypatch):
    class Timed(Model):
        flops_per_batch, now = 300, 0.0

        def on_train_batch_start(self, *args):
            self.now += 0.5

        def on_validation_batch_start(self, *args):
            self.now += 10

    model, logger = Timed(), CSVLogger(".")
    monkeypatch.setattr("fulmen.trainer.callbacks.throughput_monitor.perf_counter", lambda: model.now)
    monitor = callbacks.ThroughputMonitor(len, torch.numel, available_flops=1200)
    trainer(callbacks=[monitor, callbacks.DeviceStatsMonitor()], logger=logger, log_every_n_steps=2).fit(model)
    logs = csv_rows(logger.log_dir)
    last = [{name: float(value) for name, value in row.items()} for row in logs if "train/time" in row][-1]
    totals = {"time": 4, "batches": 8, "samples": 32, "lengths": 128}
    rates = {"batches_per_sec": 2, "samples_per_sec": 8, "items_per_sec": 32, "flops_per_sec": 600, "mfu": 0.5}
    assert last == {
        "step": 7,
        **{f"train/{k}": v for k, v in totals.items()},
        **{f"train/device/{k}": v for k, v in rates.items()},
    }
    assert {row["validate/device/batches_per_sec"] for row in logs if "validate/time" in row} == {"0.1"}
    for hook in ("on_train_batch_start", "on_train_batch_end"):
        assert [row["step"] for row in logs if f"DeviceStatsMonitor.{hook}/cpu_vm_percent" in row] == list("1357")


def test_rates_of_several_devices_and_flop_counts():
    throughput = Throughput(world_size=4, window_size=2)
    for time, samples in ((0, 0), (1, 100), (3, 110)):
        throughput.update(time=time, batches=time, samples=samples)
    assert throughput.compute()["samples_per_sec"] == 20
    layer = torch.nn.Linear(4, 8)
    assert measure_flops(layer, lambda: layer(rows(2))) == 128
    assert measure_flops(layer, lambda: layer(rows(2)), torch.sum) == 256 and layer.weight.grad is None


def test_functions_as_hooks():
    seen = []
    hooks = {
        "setup": lambda *args, stage: seen.append(stage),
        "on_train_epoch_end": lambda t, _: seen.append(t.global_step),
    }
    trainer(callbacks=[callbacks.LambdaCallback(**hooks)]).fit(Model())
    assert seen == ["fit", 4, 8]


@pytest.mark.parametrize(
    ("make", "flags", "message"),
    [
        (lambda: callbacks.LambdaCallback(on_train_ended=print), {}, "Did you mean 'on_train_end'"),
        (lambda: callbacks.LearningRateMonitor("steps"), {}, "Did you mean 'step'"),
        (callbacks.LearningRateMonitor, {}, "logger=False"),
        (callbacks.DeviceStatsMonitor, {}, "logger=False"),
        (lambda: callbacks.GradientAccumulationScheduler({0: 0}), {}, "from 1 up"),
        (lambda: callbacks.GradientAccumulationScheduler({0: 2}), {"accumulate_grad_batches": 3}, "only one"),
        (lambda: callbacks.StochasticWeightAveraging(0.1), {"max_epochs": -1}, "max_epochs"),
        (lambda: callbacks.EMAWeightAveraging(decay=99), {}, "between 0 and 1"),
        (lambda: callbacks.ModelSummary(depth=2), {}, "no use for depth"),
    ],
)
def test_settings_that_cannot_work(make, flags, message):
    with pytest.raises(MisconfigurationException, match=message):
        trainer(callbacks=[make()], **flags).fit(Model())
