"""Less common parts of Lightning's API, each compared with Lightning where that has an answer."""

import importlib
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from toolbox_kit import QUIET, Model, Steps, assert_same_weights, both_frameworks, rows, trainer, two_ranks
from torch import nn
from torch.utils.data import BatchSampler, SequentialSampler

import fulmen
from fulmen import callbacks
from fulmen.accelerators import AcceleratorRegistry, CPUAccelerator
from fulmen.compat import distributed, extras
from fulmen.errors import CheckpointError, MisconfigurationException
from fulmen.loggers import CSVLogger, TensorBoardLogger
from fulmen.utilities.parsing import lightning_getattr, lightning_setattr

THEIRS = "lightning.pytorch"


def in_both(path):
    return [importlib.import_module(f"{root}.{path}") for root in (THEIRS, "fulmen")]


# The module and the data module


def test_a_torch_without_torchscript_is_named(monkeypatch):
    monkeypatch.delattr(torch.jit, "script", raising=False)
    with pytest.raises(MisconfigurationException, match=r"no TorchScript.*torch\.export"):
        Model().to_torchscript()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripting_before_and_after_fit():
    model = Model()
    model.inner, model.example_input_array, model.strict_loading = Model(), rows(1), False
    for _ in range(2):
        torch.testing.assert_close(model.to_torchscript()(rows(4)), model.eval()(rows(4)))
        if model._trainer is None:
            with pytest.raises(RuntimeError, match="no Trainer"):
                _ = model.trainer
        trainer().fit(model.train())


def test_strict_loading_of_none_is_strict():
    class Larger(Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.strict_loading, self.more = None, nn.Linear(1, 1)

    (fitter := trainer()).fit(Model())
    fitter.save_checkpoint("small.ckpt")
    with pytest.raises(CheckpointError, match=r"more\.weight"):
        Larger.load_from_checkpoint("small.ckpt")
    with pytest.raises(CheckpointError, match=r"more\.weight"):
        trainer().validate(Larger(), ckpt_path="small.ckpt")
    with pytest.warns(UserWarning, match="no values"):
        Larger.load_from_checkpoint("small.ckpt", strict=False)


def test_a_data_module_takes_the_sizes_as_keywords_and_lists_its_loaders():
    seen = []
    for framework, _ in both_frameworks():

        class Data(framework.LightningDataModule):
            def __init__(self, **kwargs):
                super().__init__()
                self.given = kwargs

        data = Data.from_datasets(torch.utils.data.TensorDataset(rows(6)), batch_size=2)
        seen.append((data.given, str(data), str(framework.LightningDataModule.from_datasets())))
    assert seen[0] == seen[1]


def test_a_data_module_that_hands_its_keywords_on_gets_no_sizes():
    class Data(fulmen.LightningDataModule):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)

    assert Data.from_datasets(torch.utils.data.TensorDataset(rows(6)), batch_size=2).train_dataloader().batch_size == 2


# The Trainer


def test_stages_and_loops_tell_what_lightnings_do():
    class Asking(Steps):
        def setup(self, stage):
            notes.append((stage, self.trainer.state.stage.value, self.trainer.training, self.trainer.testing))

        def on_train_start(self):
            notes.append(("restarting", self.trainer.fit_loop.restarting))

        def on_train_batch_start(self, *args):
            notes.append(self.trainer.fit_loop.total_batch_idx)

        on_train_batch_end = on_train_epoch_end = on_train_batch_start

        def on_test_start(self):
            notes.append((self.trainer.test_loop.max_batches, self.trainer.test_loop.num_dataloaders))

        def predict_dataloader(self):
            return torch.utils.data.DataLoader(rows(8), batch_size=4)

        def on_predict_start(self):
            notes.append((self.trainer.predict_loop.max_batches, self.trainer.predict_loop.return_predictions))

    seen = []
    for framework, model in both_frameworks(Asking):
        notes = []
        fitter = trainer(framework, max_epochs=1, enable_checkpointing=True)
        notes.append([loop.inference_mode for loop in (fitter.validate_loop, fitter.test_loop, fitter.predict_loop)])
        fitter.fit(model())
        saved = fitter.checkpoint_callback.best_model_path
        (fitter := trainer(framework)).fit(model(), ckpt_path=saved)
        for call in (fitter.validate, fitter.test, fitter.predict):
            call(model())
        seen.append(notes)
    assert seen[0] == seen[1]


def test_a_run_that_resumes_inside_an_epoch_is_restarting():
    (fitter := trainer(max_steps=2, callbacks=[callbacks.ModelCheckpoint(every_n_train_steps=2)])).fit(Model())
    seen = []
    asking = callbacks.LambdaCallback(on_train_start=lambda trainer, _: seen.append(trainer.fit_loop.restarting))
    trainer(callbacks=[asking]).fit(Model(), ckpt_path=fitter.checkpoint_callback.best_model_path)
    assert seen == [True]


def test_what_is_set_on_a_loop_counts_or_is_refused():
    fitter = trainer()
    for loop in (fitter.validate_loop, fitter.test_loop, fitter.predict_loop, fitter.fit_loop.epoch_loop.val_loop):
        with pytest.raises(NotImplementedError, match="verbose cannot be set"):
            loop.verbose = False
    fitter.test_loop.inference_mode = False
    assert not fitter.inference_mode


def test_flags_from_the_environment(monkeypatch):
    for name, value in {"MAX_STEPS": "7", "LOGGER": "False", "PRECISION": "bf16-mixed"}.items():
        monkeypatch.setenv(f"PL_TRAINER_{name}", value)
    monkeypatch.setenv("TQDM_MINITERS", "5")
    for framework, _ in both_frameworks():
        plain, told = framework.Trainer(**QUIET), framework.Trainer(max_steps=3, model_registry=None, **QUIET)
        assert (plain.max_steps, plain.loggers, plain.precision, told.max_steps) == (7, [], "bf16-mixed", 3)
        assert [framework.callbacks.TQDMProgressBar(rate).refresh_rate for rate in (1, 9)] == [5, 9]
    assert not callbacks.TQDMProgressBar(0).is_enabled
    with pytest.raises(MisconfigurationException, match="no model registry"):
        fulmen.Trainer(model_registry="name")


def test_no_loggers():
    fitter = trainer(logger=CSVLogger("."))
    fitter.loggers = None
    fitter.fit(Model())
    assert fitter.loggers == [] and not os.path.exists("lightning_logs")


def test_callbacks_of_installed_packages(monkeypatch, tmp_path):
    (info := tmp_path / "addon-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: addon\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[lightning.pytorch.callbacks_factory]\ngood = addon:good\nbad = addon:bad")
    (tmp_path / "addon.py").write_text("from fulmen.callbacks import Timer\ngood = lambda: [Timer()]\nbad = object")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(UserWarning, match="'bad' are left out"):
        assert [type(each) for each in trainer().callbacks] == [callbacks.Timer]


def test_tensorboard_has_a_file_of_no_hyperparameters():
    from fulmen.demos.boring_classes import BoringModel

    trainer(logger=(logger := TensorBoardLogger(".")), max_steps=1, limit_val_batches=0).fit(BoringModel())
    assert Path(logger.log_dir, "hparams.yaml").read_text().strip() == "{}"


# Callbacks


@pytest.mark.parametrize("start", [2, 0.5])
def test_weight_averaging_by_max_steps_is_that_by_as_many_epochs(start):
    models = []
    for limit in ({"max_epochs": 4}, {"max_epochs": None, "max_steps": 16}):
        models.append(Model())
        trainer(callbacks=[swa := callbacks.StochasticWeightAveraging(0.01, start)], **limit).fit(models[-1])
        assert swa.n_averaged == 3
    assert_same_weights(*models)


def test_throughput_without_a_logger():
    (fitter := trainer(callbacks=[callbacks.ThroughputMonitor(len)], log_every_n_steps=1)).fit(Model())
    assert fitter.callback_metrics["train/samples"] == 32


def test_a_rich_bar_can_be_read_by_a_subclass():
    class Reading(callbacks.RichProgressBar):
        def on_validation_batch_end(self, *args, **kwargs):
            super().on_validation_batch_end(*args, **kwargs)
            totals.append(self.progress.tasks[self.val_progress_bar_id].total)

        def on_test_end(self, *args):
            super().on_test_end(*args)
            totals.append(self.progress.tasks[self.test_progress_bar_id].completed)

    totals = []
    (fitter := trainer(callbacks=[Reading()], enable_progress_bar=True)).fit(Model())
    fitter.test(Model())
    assert totals == [2] * 7


def test_a_summary_with_five_arguments_or_six():
    class Five(callbacks.ModelSummary):
        @staticmethod
        def summarize(data, total, trainable, size, modes, **kwargs):
            seen.append((total, kwargs))

    class Six(callbacks.ModelSummary):
        def summarize(self, data, total, trainable, size, modes, flops):
            seen.append((total, flops))

    seen = []
    trainer(callbacks=[Five(), Six()]).fit(Model())
    assert seen == [(26, {"total_flops": 0}), (26, 0)]


def test_a_group_added_in_the_run_renames_the_first():
    class Growing(Steps):
        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters(), 0.1)

        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.trainer.optimizers[0].add_param_group({"params": self.backbone.parameters(), "lr": 0.5})

    seen = []
    for framework, model in both_frameworks(Growing):
        monitor = framework.callbacks.LearningRateMonitor("epoch")
        trainer(framework, callbacks=[monitor], logger=framework.loggers.CSVLogger(".")).fit(model())
        seen.append(monitor.lrs)
    assert seen[0] == seen[1] == {"lr-SGD/pg1": [0.1, 0.1], "lr-SGD/pg2": [0.5]}


# Helpers and imports


def test_accelerators():
    assert AcceleratorRegistry.available_accelerators() >= {"cpu", "cuda", "mps"}
    theirs = importlib.import_module(f"{THEIRS}.accelerators").CPUAccelerator()
    assert CPUAccelerator().get_device_stats("cpu").keys() == theirs.get_device_stats("cpu").keys()


def test_settings_in_a_plain_dict():
    model = Model()
    model._hparams = {"depth": 1}
    lightning_setattr(model, "depth", 2)
    assert (lightning_getattr(model, "depth"), model.hparams) == (2, {"depth": 2})


def test_hyperparameters_from_yaml():
    Path("hparams.yaml").write_text("lr: 0.1\nnested: {depth: 2}")
    for saving in (importlib.import_module(f"{THEIRS}.core.saving"), extras):
        assert saving.load_hparams_from_yaml("hparams.yaml", use_omegaconf=False) == {"lr": 0.1, "nested": {"depth": 2}}
    kinds = {
        type(each.load_hparams_from_yaml("hparams.yaml")) for each in (saving, sys.modules[f"{THEIRS}.core.saving"])
    }
    assert len(kinds) == 1


@pytest.mark.parametrize("name", ["BoringModel", "ManualOptimBoringModel", "DemoModel"])
def test_the_demo_models_train_to_lightnings_weights(name):
    models = []
    for (framework, _), demos in zip(both_frameworks(), in_both("demos.boring_classes"), strict=True):
        torch.manual_seed(0)
        models.append(getattr(demos, name)())
        data = demos.BoringDataModule() if name != "BoringModel" else None
        trainer(framework, limit_train_batches=5, limit_val_batches=2).fit(models[-1], datamodule=data)
    assert_same_weights(*models)


@pytest.mark.parametrize(
    "name", ["RandomDataset", "RandomDictDataset", "RandomIterableDataset", "RandomIterableDatasetWithLen"]
)
def test_the_demo_data_is_lightnings(name):
    drawn = []
    for demos in in_both("demos.boring_classes"):
        torch.manual_seed(0)
        drawn.append(list(getattr(demos, name)(3, 4)))
    torch.testing.assert_close(*drawn)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("rank", range(3))
def test_the_samplers_give_lightnings_shares(rank, shuffle):
    batches = BatchSampler(SequentialSampler(range(13)), 2, False)
    for name in ("UnrepeatedDistributedSampler", "UnrepeatedDistributedSamplerWrapper", "DistributedSamplerWrapper"):
        path = f"{THEIRS}.overrides" if name.startswith("Un") else "lightning.fabric.utilities"
        theirs = importlib.import_module(f"{path}.distributed")
        one, other = (getattr(each, name)(batches, 3, rank, shuffle=shuffle) for each in (theirs, distributed))
        assert (len(one), list(one)) == (len(other), list(other))


def test_the_collectives():
    class Reducing(Model):
        def on_fit_start(self):
            own = torch.tensor(self.global_rank + 1.0)
            reduced = [distributed._sync_ddp_if_available(own.clone(), None, op) for op in (None, "mean", "max")]
            self.found = [*map(float, reduced), distributed._all_gather_ddp_if_available(own).tolist()]
            self.found.append(distributed.is_shared_filesystem(self.trainer.strategy))

    trainer(**two_ranks()).fit(model := Reducing())
    assert model.found == [3, 1.5, 2, [1, 2], True]


def test_seeding_helpers():
    def draws(*worker):
        fulmen.seed_everything(3)
        extras.pl_worker_init_function(*worker)
        return torch.rand(()).item(), random.random(), np.random.rand()

    assert draws(0, 0) == draws(0, 0)
    assert len({value for worker in ((0, 0), (1, 0), (0, 1)) for value in draws(*worker)}) == 9
    extras.reset_seed()
    assert torch.initial_seed() == 3


def test_loading_helpers():
    torch.save(saved := {"w": rows(2), "pytorch-lightning_version": "1.9.5"}, "w.ckpt")
    with extras.pl_legacy_patch():
        loaded, applied = extras.migrate_checkpoint(extras._materialize_tensors(extras._lazy_load("w.ckpt")))
    assert torch.equal(loaded["w"], saved["w"]) and not applied
    with pytest.raises(NotImplementedError, match=r"from Lightning 1\.2"):
        extras.migrate_checkpoint({"pytorch-lightning_version": "1.2.10"})


def test_a_function_that_uses_an_alias_can_be_sent_to_a_plain_process():
    send = (
        "import fulmen.compat; fulmen.compat.install(); import cloudpickle, sys, lightning as L\n"
        "sys.stdout.buffer.write(cloudpickle.dumps(lambda: type(L).__module__))"
    )
    sent = subprocess.check_output([sys.executable, "-c", send])
    receive = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
    assert subprocess.check_output([sys.executable, "-c", receive], input=sent) == b"fulmen.compat.modules\n"
