"""A program that knows nothing of Fulmen, and does what libraries built on Lightning do. It exits with 7."""

import importlib.metadata
import logging
import pickle
import sys

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.strategies import DDPStrategy, XLAStrategy
from lightning_fabric.utilities.cloud_io import _load
from pytorch_lightning.callbacks.early_stopping import EarlyStopping
from pytorch_lightning.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.utils.data import DataLoader, Dataset

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


class Samples(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        assert L.Trainer.__module__.startswith("fulmen") and sys.is_customized
        return torch.full((2,), index / 8)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(seed=0, ckpt_path=None, workers=0, **flags):
    L.seed_everything(seed)
    trainer, model = L.Trainer(accelerator="cpu", enable_progress_bar=False, **flags), Model()
    data = DataLoader(
        Samples(), 2, shuffle=True, num_workers=workers, multiprocessing_context="spawn" if workers else None
    )
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return trainer, model.layer.weight.tolist()


def check_names():
    assert sys.argv[1:] == ["an argument"]
    assert L.Trainer is pl.Trainer is L.pytorch.trainer.trainer.Trainer
    assert pl.__version__ == importlib.metadata.version("pytorch_lightning") == "2.6.6"
    assert b"pytorch_lightning.callbacks.early_stopping" in (pickled := pickle.dumps(EarlyStopping("loss")))
    assert pickle.loads(pickled).monitor == "loss"
    with pytest.raises(ImportError):
        from lightning.pytorch.utilities.cloud_io import get_filesystem  # noqa: F401


def check_what_is_absent():
    class Mine(XLAStrategy):
        pass

    assert not isinstance(DDPStrategy(), XLAStrategy)
    with pytest.raises(NotImplementedError, match="strategy='ddp' or 'fsdp'"):
        Mine()


FABRIC_NAMES = {
    "": "Fabric seed_everything is_wrapped",
    ".strategies": "FSDPStrategy ModelParallelStrategy Strategy DDPStrategy SingleDeviceStrategy DataParallelStrategy "
    "SingleDeviceXLAStrategy STRATEGY_REGISTRY",
    ".loggers": "CSVLogger TensorBoardLogger Logger",
    ".loggers.logger": "Logger",
    ".plugins": "BitsandbytesPrecision FSDPPrecision",
    ".plugins.collectives": "TorchCollective",
    ".plugins.collectives.collective": "CollectibleGroup",
    ".accelerators": "Accelerator CUDAAccelerator XLAAccelerator",
    ".utilities": "rank_zero_only ThroughputMonitor",
    ".utilities.throughput": "ThroughputMonitor measure_flops",
    ".utilities.load": "_lazy_load _NotYetLoadedTensor",
    ".utilities.init": "_materialize_meta_tensors",
    ".utilities.testing": "_runif_reasons",
    ".utilities.cloud_io": "get_filesystem _is_dir",
    ".utilities.rank_zero": "rank_zero_only",
    ".wrappers": "_FabricModule _FabricOptimizer _unwrap_objects",
}


def check_fabric():
    for package in ("lightning.fabric", "lightning_fabric"):
        for path, names in FABRIC_NAMES.items():
            module = __import__(package + path, fromlist=names.split())
            assert all(hasattr(module, name) for name in names.split()), path
    from lightning.fabric import wrappers

    layer = torch.nn.Linear(2, 2)
    model = L.Fabric(accelerator="cpu").setup(layer)
    assert isinstance(model, wrappers._FabricModule) and wrappers._unwrap_objects([model]) == [layer]


def check_processes_and_private_attributes():
    trainer, _ = fit(max_epochs=1, devices=2, strategy="ddp_spawn")
    assert trainer.global_step == 2 and trainer._accelerator_connector.is_distributed
    trainer, _ = fit(max_epochs=1, workers=1)
    assert not trainer._accelerator_connector.is_distributed
    assert not trainer.fit_loop.epoch_loop.val_loop._data_source.is_defined()
    assert _load(trainer.checkpoint_callback.best_model_path)["global_step"] == 4
    trainer.fit_loop.epoch_progress.current.processed = 5
    assert trainer.current_epoch == 5
    connector = _AcceleratorConnector(accelerator="cpu", devices="auto")
    assert (connector._accelerator_flag, connector._devices_flag) == ("cpu", 1)


def check_that_a_new_seed_counts_only_after_a_finished_run():
    saver = pl.callbacks.ModelCheckpoint("all", save_top_k=-1)
    _, unbroken = fit(max_epochs=3, callbacks=[saver])
    finished = fit(max_epochs=2)[0].checkpoint_callback.best_model_path
    assert fit(0, finished, max_epochs=3)[1] == unbroken
    assert fit(1, finished, max_epochs=3)[1] != unbroken
    assert fit(1, "all/epoch=1-step=8.ckpt", max_epochs=3)[1] == unbroken


if __name__ == "__main__":
    check_names()
    check_what_is_absent()
    check_processes_and_private_attributes()
    check_that_a_new_seed_counts_only_after_a_finished_run()
    check_fabric()
    sys.exit(7)
