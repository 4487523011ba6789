"""The module, the data module, data of every shape, and flags that the comparison with Lightning leaves out."""

import copy
import enum
import inspect
import pickle
import subprocess
import sys
from argparse import Namespace
from collections import namedtuple
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from kit import OneWeight, Regression, Validated, assert_same_weights, batches, numbers, rows, seeded, trainer
from torch.utils.data import TensorDataset
from torchmetrics import MaxMetric, MeanMetric, MetricCollection

import fulmen as L
from fulmen.callbacks import EarlyStopping
from fulmen.data.combined import CombinedLoader


def test_the_flags_and_defaults_are_lightnings():
    def defaults(function):
        return {name: each.default for name, each in inspect.signature(function).parameters.items()}

    theirs = defaults(lightning.Trainer.__init__)
    theirs.pop("model_registry")
    assert defaults(L.Trainer.__init__).items() >= theirs.items()
    for method in ("fit", "validate", "test", "predict", "save_checkpoint"):
        theirs = list(defaults(getattr(lightning.Trainer, method)).items())
        assert list(defaults(getattr(L.Trainer, method)).items())[: len(theirs)] == theirs


@pytest.mark.parametrize("name", ["Trainer", "LightningModule", "LightningDataModule", "Callback"])
def test_every_public_name_of_lightnings_classes_exists(name):
    ours = L.Trainer() if name == "Trainer" else getattr(L, name)()
    absent = {each for each in dir(getattr(lightning, name)) if each[0] != "_" and each not in dir(ours)}
    assert absent <= {"fabric", "to_tensorrt", "configure_sharded_model"}


def test_importing_loads_no_extras():
    code = "import sys; from fulmen import Trainer, LightningModule; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "fulmen.trainer.trainer" in loaded
    assert not {"lightning", "tensorboard", "torchmetrics", "rich", "torch._dynamo", "torch.distributed.fsdp"} & set(
        loaded
    )


class Colour(enum.Enum):
    RED = 1


class Configured(Regression):
    def __init__(self, folder, colour, options, scale, backbone=None, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters(ignore="backbone")


def test_hyperparameters_of_ordinary_types_come_back_without_running_pickled_code():
    given = {
        "folder": Path("data"),
        "colour": Colour.RED,
        "options": Namespace(a=[1]),
        "scale": np.float32(2),
        "width": 3,
    }
    (run := trainer()).fit(model := Configured(backbone=object(), **given))
    run.save_checkpoint("model.ckpt")
    loaded = Configured.load_from_checkpoint("model.ckpt", lr=0.5)

    assert dict(loaded.hparams) == {**given, "lr": 0.5}
    assert_same_weights(loaded, model)


def test_one_namespace_as_hyperparameters():
    class FromConfig(OneWeight):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)

    (run := trainer()).fit(FromConfig(Namespace(depth=3)), batches(2))
    run.save_checkpoint("model.ckpt")
    loaded = FromConfig.load_from_checkpoint("model.ckpt")

    assert (loaded.hparams.depth, loaded.applied) == (3, 2.0)


def test_copies_and_pickles_of_a_module_leave_the_trainer_out():
    (run := trainer()).fit(model := Regression())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_weights(twin, model)
        with pytest.raises(RuntimeError, match="no Trainer"):
            _ = twin.trainer
    assert model.trainer is run
    assert pickle.loads(pickle.dumps(run)).global_step == 4


def test_configure_model_builds_in_the_precisions_dtype_and_configure_callbacks_replaces():
    class Late(L.LightningModule):
        training_step, configure_optimizers = OneWeight.training_step, OneWeight.configure_optimizers

        def configure_model(self):
            self.layer = torch.nn.Linear(1, 1)
            self.built_as = self.layer.weight.dtype

        def forward(self, batch):
            self.log("one", 1.0)
            return self.layer(batch)

        def configure_callbacks(self):
            return EarlyStopping("one", patience=1)

    (run := trainer(precision=64, max_epochs=9, callbacks=[EarlyStopping("absent")])).fit(model := Late(), batches(1))
    assert (model.built_as, run.current_epoch, len(run.early_stopping_callbacks)) == (torch.float64, 2, 1)


def test_a_data_module_gives_data_transfer_hooks_and_state():
    class Data(L.LightningDataModule):
        def __init__(self, factor=1):
            super().__init__()
            self.save_hyperparameters()
            self.served = 0

        def setup(self, stage):
            self.values = batches(1, 2) if stage == "fit" else None

        def train_dataloader(self):
            return self.values

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.served += 1
            return batch * self.hparams.factor

        def state_dict(self):
            return {"served": self.served}

        def load_state_dict(self, state_dict):
            self.served = state_dict["served"]

    (run := trainer()).fit(model := OneWeight(), Data(factor=10))
    run.save_checkpoint("model.ckpt")
    loaded = Data.load_from_checkpoint("model.ckpt")

    assert (model.applied, loaded.served, loaded.hparams.factor) == (30.0, 2, 10)
    from_datasets = L.LightningDataModule.from_datasets(TensorDataset(rows(6)), batch_size=4)
    assert sorted(len(batch[0]) for batch in from_datasets.train_dataloader()) == [2, 4]


@dataclass(frozen=True)
class Sample:
    values: dict
    name: str


def test_nested_batches_keep_their_structure_and_get_the_precisions_dtype():
    class Echo(OneWeight):
        def predict_step(self, batch):
            return batch

    pair = namedtuple("Pair", "x ids")(torch.ones(2), [torch.arange(2)])
    (echoed,) = trainer(precision="64").predict(Echo(), iter([Sample({"pair": pair}, "a")]))

    assert (type(echoed), echoed.name) == (Sample, "a")
    assert (echoed.values["pair"].x.dtype, echoed.values["pair"].ids[0].dtype) == (torch.float64, torch.int64)


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle", "sequential"])
def test_combined_loader_equals_lightnings(mode):
    def items(kind):
        return repr(list(kind({"a": numbers(1, 2, 3), "b": [numbers(4), numbers(5, 6)]}, mode)))

    assert items(CombinedLoader) == items(lightning.pytorch.utilities.CombinedLoader)


def test_epoch_values_are_weighted_by_batch_size_and_torchmetrics_are_computed_and_reset():
    class Logging(OneWeight):
        def __init__(self):
            super().__init__()
            self.metrics = MetricCollection({"mean": MeanMetric(), "max": MaxMetric()})

        def validation_step(self, batch, batch_idx):
            self.metrics.update(batch)
            self.log_dict(self.metrics)
            self.log("inferred", batch.mean())
            self.log("given", batch.mean(), batch_size=1)
            self.log("least", batch.mean(), reduce_fx=torch.min)

    run, model = trainer(), Logging()
    run.validate(model, batches([100]), verbose=False)
    results = run.validate(model, batches([1, 2, 3], [10]), verbose=False)

    assert results == [{"mean": 4.0, "max": 10.0, "inferred": 4.0, "given": 6.0, "least": 2.0}]


def test_results_are_printed_as_a_table(capsys):
    trainer().validate(Validated(), [numbers(1), numbers(2.5)][1])
    assert capsys.readouterr().out.split() == ["metric", "value", "------", "-----", "val", "2.5"]


def test_max_time_ends_an_endless_run_and_time_can_trigger_validation():
    (run := trainer(max_time=timedelta(seconds=0.2), val_check_interval=timedelta(seconds=0.001))).fit(Regression())
    assert run.state.finished and run.max_epochs == -1 and "val" in run.callback_metrics


def test_detect_anomaly_names_the_operation():
    class Undefined(OneWeight):
        def training_step(self, batch, batch_idx):
            return (self.w * 0).sqrt() * 0

    with pytest.raises(RuntimeError, match="SqrtBackward"), pytest.warns(UserWarning):
        trainer(detect_anomaly=True).fit(Undefined(), batches(1))
    assert not torch.is_anomaly_enabled()


def test_barebones_has_no_callbacks_and_the_same_weights():
    with pytest.warns(UserWarning, match="barebones"):
        (bare := L.Trainer(barebones=True, max_epochs=1, accelerator="cpu")).fit(model := seeded())
    trainer().fit(usual := seeded())

    assert (bare.callbacks, bare.loggers, list(Path().iterdir())) == ([], [], [])
    assert_same_weights(model, usual)


def test_evaluation_gives_each_layer_its_mode_back():
    model = Regression()
    model.net[0].eval()
    trainer().fit(model)
    assert [layer.training for layer in model.net] == [False, True, True]


def test_a_compiled_module_is_run_compiled_and_saved_with_plain_names():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    (run := trainer()).fit(torch.compile(model := seeded(), backend=backend))
    trainer().fit(eager := seeded())
    run.save_checkpoint("model.ckpt")

    assert graphs
    assert_same_weights(model, eager)
    assert_same_weights(Regression.load_from_checkpoint("model.ckpt"), eager)
