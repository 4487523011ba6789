"""Import paths of earlier releases."""

import importlib
import pickle
from pathlib import Path

import kit
import pytest

import fulmen as L
from fulmen.compat.moved import MOVED

OLD_CLASS_PATHS = {
    "fulmen.trainer.loggers.csv.CSVLogger": L.loggers.CSVLogger,
    "fulmen.trainer.loggers.wandb.WandbLogger": L.loggers.WandbLogger,
    "fulmen.trainer.tuner.batch_size.BatchSizeFinder": L.callbacks.BatchSizeFinder,
    "fulmen.trainer.data.combined.CombinedLoader": L.utilities.CombinedLoader,
    "fulmen.plugins.checkpoint_io.AsyncCheckpointIO": L.plugins.AsyncCheckpointIO,
    "fulmen.plugins.precision.MixedPrecision": L.plugins.MixedPrecision,
    "fulmen.loggers.csv_logs.CSVLogger": L.loggers.CSVLogger,
}


@pytest.mark.parametrize("path", OLD_CLASS_PATHS)
def test_an_old_class_path_gives_the_class_of_today(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(module), name) is OLD_CLASS_PATHS[path]


def test_every_moved_module_has_the_names_of_its_successor():
    for old, new in MOVED.items():
        old, new = (importlib.import_module(f"fulmen.{path}") for path in (old, new))
        names = [name for name, value in vars(new).items() if name[0] != "_" and not isinstance(value, type(new))]
        assert all(getattr(old, name) is getattr(new, name) for name in names)


def test_a_trainer_that_an_earlier_release_pickled_trains_on():
    trainer, logger, *_ = pickle.loads((Path(kit.__file__).parent / "formats/objects-0.1.pickle").read_bytes())
    trainer.fit(model := kit.OneWeight(), kit.batches(1, 3))
    assert (model.applied, trainer.current_epoch, type(logger)) == (2.0, 2, L.loggers.CSVLogger)
