"""A small model for either framework, and the ways in which the toolbox's tests run it."""

import csv
import importlib
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen
from fulmen.callbacks import Checkpoint
from fulmen.loggers import CSVLogger
from fulmen.strategies import DDPStrategy

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def rows(count):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(count))


class Steps:
    def __init__(self, lr=0.05, batch_size=4, batch_norm=False, samples=16):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5) if batch_norm else nn.Tanh(), nn.Dropout(0.2))
        self.head = nn.Linear(5, 1)

    def forward(self, batch):
        return self.head(self.backbone(batch[:, :3]))

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch), batch[:, 3:])

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch), prog_bar=True, sync_dist=True)

    test_step = validation_step

    def train_dataloader(self):
        return DataLoader(rows(self.hparams.samples), self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows(8), self.hparams.batch_size)

    test_dataloader = predict_dataloader = val_dataloader

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], self.hparams.lr, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


class Model(Steps, fulmen.LightningModule):
    pass


def trainer(framework=fulmen, **flags):
    saves = any(isinstance(each, Checkpoint) for each in flags.get("callbacks", ()))
    return framework.Trainer(**{**QUIET, "max_epochs": 2, "logger": False, "enable_checkpointing": saves, **flags})


def two_ranks():
    return {"devices": 2, "strategy": DDPStrategy(start_method="fork")}


def both_frameworks(steps=Steps):
    """Lightning and then Fulmen, each with its own version of the model class."""
    for framework in (importlib.import_module("lightning.pytorch"), fulmen):
        yield framework, type("Model", (steps, framework.LightningModule), {})


def csv_rows(folder):
    with open(Path(folder) / "metrics.csv", newline="") as file:
        return [{name: value for name, value in row.items() if value} for row in csv.DictReader(file)]


def assert_same_weights(one, other, exactly=True):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), **({"rtol": 0, "atol": 0} if exactly else {}))


class SaveEachStepAndEpoch(Checkpoint):
    def on_train_batch_end(self, trainer, *args):
        trainer.save_checkpoint(f"points/step{trainer.fit_loop.progress.total_batches}.ckpt")

    def on_train_epoch_end(self, trainer, *args):
        trainer.save_checkpoint(f"points/epoch{trainer.current_epoch}.ckpt")


def assert_resumes_exactly(make_callbacks, points, make_model=Model, make_flags=dict, **flags):
    """Runs resumed from these points end with the unbroken run's weights and logs."""

    def run(point):
        model, saver = make_model(), [] if point else [SaveEachStepAndEpoch()]
        logger = CSVLogger(".", "logs", version=0)
        fitter = trainer(
            callbacks=[*make_callbacks(), *saver], logger=logger, log_every_n_steps=1, **flags, **make_flags()
        )
        fitter.fit(model, ckpt_path=point and f"points/{point}.ckpt")
        return model, csv_rows(logger.log_dir)

    unbroken, logs = run(None)
    for point in points:
        resumed, resumed_logs = run(point)
        assert_same_weights(resumed, unbroken)
        assert resumed_logs == logs, point
