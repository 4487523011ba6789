"""One scenario, written once against a package's namespace, so that Fulmen and Lightning run the same code."""

import inspect
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

MODULE_HOOKS = [
    *("prepare_data", "setup", "teardown", "configure_model", "on_fit_start", "on_fit_end", "on_save_checkpoint"),
    *("on_load_checkpoint", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
    *(
        f"on_{stage}_{moment}"
        for stage in ("train", "validation", "test", "predict")
        for moment in ("start", "end", "epoch_start", "epoch_end", "batch_start", "batch_end")
    ),
]


def samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.randn(count, 4, generator=generator), torch.randn(count, 1, generator=generator))


class Stream(IterableDataset):
    def __init__(self, count):
        self.data = samples(count, 3)

    def __iter__(self):
        return (self.data[index] for index in torch.randperm(len(self.data)).tolist())


def loader(count=24, seed=0, shuffle=False):
    return DataLoader(samples(count, seed), batch_size=4, shuffle=shuffle)


def recording(base, names, events, owner):
    """A subclass of `base` that notes each of these hooks, with the Trainer's counters."""

    def noting(name):
        def hook(self, *args, **kwargs):
            trainer = self.trainer if owner == "module" else args[0]
            events.append((owner, name, trainer.current_epoch, trainer.global_step))
            return getattr(base, name)(self, *args, **kwargs)

        hook.__signature__ = inspect.signature(getattr(base, name))
        return hook

    return type(base.__name__, (base,), {name: noting(name) for name in names})


def module_class(L, optimizers):
    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 1))

        def loss(self, batch):
            parts = batch.values() if isinstance(batch, dict) else [batch]
            return sum(nn.functional.mse_loss(self.net(x), y) for x, y in parts)

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch) * (1 + 0.01 * random.random() + 0.01 * np.random.rand())
            self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
            self.log("highest", loss, on_step=False, on_epoch=True, reduce_fx="max")
            self.log("index", float(batch_idx))
            return loss

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log_dict({"val": self.loss(batch), "noise": torch.rand(())})
            self.log("count", float(len(batch[0])), reduce_fx="sum")

        def test_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("test", self.loss(batch), on_step=True, on_epoch=True)

        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return self.net(batch[0])

        def configure_optimizers(self):
            return optimizers(self)

    return Model


def memory_logger(L):
    class MemoryLogger(L.loggers.Logger):
        name, version = "memory", 0

        def __init__(self):
            super().__init__()
            self.rows = []

        def log_metrics(self, metrics, step=None):
            self.rows.append((step, dict(metrics)))

        def log_hyperparams(self, params, *args, **kwargs):
            self.rows.append((None, dict(params)))

    return MemoryLogger()
