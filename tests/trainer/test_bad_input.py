"""Mistakes fail early, and say what to change."""

import csv

import pytest
import torch
from kit import OneWeight, Regression, Validated, batches, numbers, trainer

import fulmen as L
from fulmen.callbacks import EarlyStopping, ModelCheckpoint
from fulmen.errors import MisconfigurationException
from fulmen.loggers import CSVLogger
from fulmen.plugins import HalfPrecision, TorchCheckpointIO


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_epoch": 1}, "no flag 'max_epoch'. Did you mean 'max_epochs'"),
        ({"gpus": 1}, "accelerator='gpu'"),
        ({"strategy": "dpp_spawn"}, "Did you mean 'ddp_spawn'"),
        ({"strategy": L.strategies.DDPStrategy}, "an object of a Strategy"),
        ({"accelerator": "cpuu"}, "Did you mean 'cpu'"),
        ({"precision": "bf16-mix"}, "Did you mean 'bf16-mixed'"),
        ({"precision": 32, "plugins": HalfPrecision()}, "contradicts the plugin"),
        ({"plugins": [TorchCheckpointIO(), TorchCheckpointIO()]}, "one CheckpointIO"),
        ({"plugins": ["amp"]}, "plugins holds 'amp'"),
        ({"devices": 0}, "devices=0"),
        ({"devices": "0,0"}, "distinct indices"),
        ({"strategy": "single_device", "devices": 2}, "runs on one device"),
        ({"strategy": "ddp", "devices": 2, "sync_batchnorm": True}, "needs CUDA"),
        ({"max_epochs": -2}, "max_epochs=-2"),
        ({"max_steps": 1.5}, "max_steps=1.5"),
        ({"max_steps": float("nan")}, "max_steps=nan"),
        ({"max_time": "soon"}, "max_time='soon'"),
        ({"accumulate_grad_batches": 0}, "accumulate_grad_batches=0"),
        ({"accumulate_grad_batches": {0: 2}}, "whole number"),
        ({"limit_train_batches": 1.5}, "limit_train_batches=1.5"),
        ({"limit_val_batches": "10"}, "limit_val_batches='10'"),
        ({"val_check_interval": 0.5, "check_val_every_n_epoch": None}, "counts batches"),
        ({"gradient_clip_val": -1}, "gradient_clip_val=-1"),
        ({"gradient_clip_algorithm": "nrom"}, "Did you mean 'norm'"),
        ({"deterministic": "yes"}, "deterministic='yes'"),
        ({"detect_anomaly": "false"}, "True or False"),
        ({"profiler": "simpel"}, "Did you mean 'simple'"),
        ({"logger": "csv"}, "no fulmen Logger"),
        ({"callbacks": [ModelCheckpoint]}, r"Pass ModelCheckpoint\(...\)"),
        ({"callbacks": [ModelCheckpoint()], "enable_checkpointing": False}, "Remove one"),
        ({"barebones": True, "profiler": "simple"}, "barebones"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_wrong_flag_fails_when_the_trainer_is_built(flags, message):
    with pytest.raises(MisconfigurationException, match=message):
        L.Trainer(**{"accelerator": "cpu", **flags})


@pytest.mark.skipif(
    torch.cuda.is_available() or torch.backends.mps.is_available(), reason="needs a machine without a GPU"
)
@pytest.mark.parametrize("accelerator", ["gpu", "cuda", "mps"])
def test_an_absent_device_is_named(accelerator):
    with pytest.raises(MisconfigurationException, match=f"accelerator='{accelerator}'.*no such device"):
        L.Trainer(accelerator=accelerator)


def variant(**members):
    return type("Variant", (OneWeight,), members)()


def logging(*args, **kwargs):
    return lambda self, batch, batch_idx: self.log(*args, **kwargs)


@pytest.mark.parametrize(
    ("members", "flags", "message"),
    [
        ({"training_step": None, "train_step": OneWeight.training_step}, {}, "training_step.*'train_step'"),
        ({"configure_optimizers": None}, {}, "configure_optimizers"),
        ({"configure_optimizers": lambda self: "adam"}, {}, "where optimizers belong"),
        ({"training_step": lambda self, dataloader_iter: None}, {}, "dataloader_iter"),
        ({"training_epoch_end": lambda self, outputs: None}, {}, "on_train_epoch_end"),
        ({"training_step": lambda self, batch, batch_idx: batch.mean()}, {}, "has no gradient"),
        ({"training_step": lambda self, batch, batch_idx: 1.0}, {}, "returned a float"),
        ({"training_step": lambda self, batch, batch_idx: {"los": self.w}}, {}, r"keys \['los'\]"),
        ({"training_step": lambda self, batch, batch_idx: self.w.expand(2)}, {}, r"shape \(2,\)"),
        ({"training_step": lambda self, batch, batch_idx: {"loss": self.w, "loss_weight": -1}}, {}, "at least 0"),
        ({"training_step": logging("x", torch.ones(3))}, {}, r"needs a scalar.*shape \(3,\)"),
        ({"training_step": logging("x", "text")}, {}, "needs a scalar.*str"),
        ({"training_step": logging("x", {"a": 1})}, {}, "log_dict"),
        ({"training_step": logging("x", 1, reduce_fx="median")}, {}, "reduce_fx"),
        ({"on_fit_start": lambda self: self.log("x", 1)}, {}, "in on_fit_start"),
        ({"automatic_optimization": False}, {"gradient_clip_val": 1}, "self.clip_gradients"),
        ({"automatic_optimization": False}, {"accumulate_grad_batches": 2}, "manual optimization"),
        ({}, {"limit_train_batches": 0.1}, "less than one batch"),
        ({}, {"callbacks": [EarlyStopping("val_loss")]}, "EarlyStopping monitors 'val_loss'"),
        ({}, {"callbacks": [ModelCheckpoint(monitor="val_loss")]}, "ModelCheckpoint monitors 'val_loss'"),
    ],
)
def test_a_wrong_module_fails_before_a_second_epoch(members, flags, message):
    run = trainer(max_epochs=5, **flags)
    with pytest.raises(MisconfigurationException, match=message):
        run.fit(variant(**members), batches(1, 2))
    assert run.current_epoch == 0


def test_a_misspelt_monitor_gets_the_nearest_name_or_with_strict_false_a_warning():
    with pytest.raises(MisconfigurationException, match="Did you mean 'val'"):
        trainer(callbacks=[EarlyStopping("vall")]).fit(Regression())
    with pytest.warns(RuntimeWarning, match="Did you mean 'val'"):
        (run := trainer(callbacks=[EarlyStopping("vall", strict=False)])).fit(Regression())
    assert run.state.finished


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "got no data"),
        ([], "gives no batches"),
        (numbers(), "gives no batches"),
        (iter([]), "gives no batches"),
        (5, "iterable"),
    ],
)
def test_missing_or_empty_training_data(data, message):
    with pytest.raises(MisconfigurationException, match=message):
        trainer().fit(OneWeight(), data)


def test_wrong_arguments_of_a_call():
    with pytest.raises(TypeError, match=r"needs a fulmen\.LightningModule, but got a Linear"):
        trainer().fit(torch.nn.Linear(1, 1), batches(1))
    with pytest.raises(MisconfigurationException, match="both loaders and a data module"):
        trainer().fit(OneWeight(), batches(1), datamodule=L.LightningDataModule())
    with pytest.raises(MisconfigurationException, match="test_step"):
        trainer().test(OneWeight(), batches(1))
    with pytest.raises(MisconfigurationException, match="validation would never run"):
        trainer(val_check_interval=3).fit(Validated(), batches(1, 2), batches(1))
    with pytest.raises(FileNotFoundError, match=r"nowhere\.ckpt"):
        trainer().fit(OneWeight(), batches(1), ckpt_path="nowhere.ckpt")


def test_an_empty_validation_loader_is_skipped_with_a_warning():
    with pytest.warns(UserWarning, match="val loader gives no batches"):
        trainer().fit(model := Validated(), batches(1, 2), numbers())
    assert model.applied == 3.0


def test_an_exception_keeps_its_traceback_reaches_the_hooks_and_leaves_logs_written():
    class Failing(Regression):
        def training_step(self, rows, batch_idx):
            return super().training_step(rows, batch_idx) if batch_idx < 3 else 1 / 0

    class Witness(L.Callback):
        def on_exception(self, trainer, pl_module, exception):
            self.exception = exception

    run = trainer(logger=CSVLogger("."), log_every_n_steps=1, callbacks=[witness := Witness()])
    with pytest.raises(ZeroDivisionError) as raised:
        run.fit(Failing())

    assert witness.exception is raised.value
    assert raised.traceback[-1].name == "training_step"
    assert run.interrupted
    with open(f"{run.log_dir}/metrics.csv") as file:
        assert [row["step"] for row in csv.DictReader(file)] == ["0", "1", "2"]
    run.fit(Regression())
    assert (run.global_step, run.state.finished) == (7, True)
