"""Writes the test checkpoint of the present format version. Run it once, when that version is new."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import EarlyStopping, ModelCheckpoint
from fulmen.trainer.state.format import FORMAT_VERSION


class Model(L.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))

    def training_step(self, rows, batch_idx):
        loss = nn.functional.mse_loss(self.net(rows[:, :2]), rows[:, 2:] + torch.rand(()))
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def run(ckpt_path=None, max_steps=-1):
    L.seed_everything(0)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=3,
        max_steps=max_steps,
        logger=False,
        enable_progress_bar=False,
        callbacks=[EarlyStopping("loss_epoch", patience=9), ModelCheckpoint("memory://format-test", save_top_k=0)],
    )
    trainer.fit(Model(), DataLoader(torch.rand(16, 3), 4, shuffle=True), ckpt_path=ckpt_path)
    return trainer


if __name__ == "__main__":
    path = Path(__file__).with_name(f"format-{FORMAT_VERSION}.ckpt")
    if path.exists():
        raise SystemExit(f"{path} stands for a released format. Leave it as it is.")
    run(max_steps=6).save_checkpoint(path)
