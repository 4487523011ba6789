"""Writes the test checkpoints of the present format version. Run it once, when that version is new."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import EarlyStopping, ModelCheckpoint
from fulmen.strategies import FSDPStrategy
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


class Saving(L.Callback):
    """Saves from a hook, so that the checkpoint holds what is still due."""

    def __init__(self, hook, batches, path):
        self.batches, self.path = batches, path
        setattr(self, hook, self.save)

    def save(self, trainer, *_):
        if trainer.fit_loop.progress.total_batches == self.batches:
            trainer.save_checkpoint(self.path)


# For each kind of file: the Trainer's flags, and the hook and the batch count at which it was saved.
KINDS = {
    "epoch-end": (dict, "on_train_epoch_end", 4),
    "mid-window": (
        lambda: {"strategy": "ddp_fork", "devices": 2, "accumulate_grad_batches": 2},
        "on_train_batch_end",
        3,
    ),
    "sharded": (
        lambda: {"strategy": FSDPStrategy(state_dict_type="sharded", start_method="fork"), "devices": 2},
        "on_train_batch_end",
        3,
    ),
}


def run(ckpt_path=None, max_steps=-1, callbacks=(), **flags):
    L.seed_everything(0)
    kept = [EarlyStopping("loss_epoch", patience=9), ModelCheckpoint("memory://format-test", save_top_k=0)]
    quiet = {"logger": False, "enable_progress_bar": False}
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=3, max_steps=max_steps, callbacks=[*kept, *callbacks], **quiet, **flags
    )
    trainer.fit(Model(), DataLoader(torch.rand(16, 3), 4, shuffle=True), ckpt_path=ckpt_path)
    return trainer


def path_of(version, kind=None):
    return Path(__file__).with_name(f"format-{version}{f'-{kind}' if kind else ''}.ckpt")


if __name__ == "__main__":
    # A file that is there stands for a released format, and is left as it is.
    if not path_of(FORMAT_VERSION).exists():
        run(max_steps=6).save_checkpoint(path_of(FORMAT_VERSION))
    for kind, (flags, hook, batches) in KINDS.items():
        if not path_of(FORMAT_VERSION, kind).exists():
            run(callbacks=[Saving(hook, batches, path_of(FORMAT_VERSION, kind))], **flags())
