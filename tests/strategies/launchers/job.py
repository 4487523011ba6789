"""A training script for tests that need real processes: job.py FOLDER STRATEGY DEVICES [EVENT] [key=value ...]."""

import ast
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import ModelCheckpoint


class Job(L.LightningModule):
    def __init__(self, folder, event, workers):
        super().__init__()
        self.folder, self.event, self.workers = Path(folder), event, workers
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def train_dataloader(self):
        rows = torch.randn(40, 5, generator=torch.Generator().manual_seed(0))
        context = "fork" if self.workers else None
        return DataLoader(rows, 2, shuffle=True, num_workers=self.workers, multiprocessing_context=context)

    def on_train_start(self):
        (self.folder / f"pid{self.global_rank}").write_text(str(os.getpid()))

    def training_step(self, rows, batch_idx):
        if self.global_step == 13 and self.event and self.global_rank == self.trainer.world_size - 1:
            self.act(*self.event.split(":"))
        return nn.functional.mse_loss(self.net(rows[:, :4]), rows[:, 4:])

    def act(self, action, *signals):
        if action == "raise":
            raise ArithmeticError("the last rank fails")
        if action == "wait":
            (self.folder / "waiting").touch()
            time.sleep(60)
        for name in signals:
            os.killpg(0, signal.Signals[name]) if action == "group" else os.kill(os.getpid(), signal.Signals[name])
            time.sleep(0.2)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def main(folder, strategy, devices, event="", *settings):
    flags = {name: ast.literal_eval(value) for name, value in (setting.split("=") for setting in settings)}
    L.seed_everything(0)
    model = Job(folder, event, flags.pop("workers", 0))
    saves = flags.get("enable_checkpointing", True)
    trainer = L.Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=devices,
        max_steps=30,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(Path(folder) / "saved")] if saves else [],
        **flags,
    )
    trainer.fit(model, ckpt_path="last" if saves else None)
    if trainer.is_global_zero:
        torch.save({"weights": model.state_dict(), "world": trainer.world_size}, Path(folder) / "result.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
