"""A run with every kind of randomness and state, and all that has to be equal when it is resumed."""

import csv
import random
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import MeanSquaredError

import fulmen as L
from fulmen.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint
from fulmen.loggers import CSVLogger

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


class Augmented(Dataset):
    """Each sample is disturbed by torch, `random` and NumPy."""

    def __init__(self, count):
        self.rows = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * (torch.rand(()) + random.random() + np.random.rand())


class Stream(IterableDataset):
    def __init__(self, count):
        self.samples = Augmented(count)

    def __iter__(self):
        worker = get_worker_info()
        order = torch.randperm(len(self.samples)).tolist()
        return map(self.samples.__getitem__, order[worker.id :: worker.num_workers] if worker else order)


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(15), 3, shuffle=True),
    "own generator": lambda: DataLoader(Augmented(14), 3, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: DataLoader(Augmented(14), 3, sampler=WeightedRandomSampler(torch.arange(1.0, 15), 12)),
    "workers": lambda: DataLoader(Augmented(12), 4, shuffle=True, num_workers=2, multiprocessing_context="fork"),
    "persistent workers": lambda: DataLoader(
        Augmented(12), 4, shuffle=True, num_workers=2, persistent_workers=True, multiprocessing_context="fork"
    ),
    "stream": lambda: DataLoader(Stream(14), 3),
    "stream with workers": lambda: DataLoader(Stream(12), 3, num_workers=2, multiprocessing_context="fork"),
    "stream with persistent workers": lambda: DataLoader(
        Stream(12), 3, num_workers=2, persistent_workers=True, multiprocessing_context="fork"
    ),
    "stateful": lambda: StatefulDataLoader(Augmented(12), 3, shuffle=True),
    "several": lambda: [DataLoader(Augmented(15), 3, shuffle=True), DataLoader(Augmented(6), 3, shuffle=True)],
    "list": lambda: list(Augmented(12).rows.split(3)),
}


class Model(L.LightningModule):
    def __init__(self, data="shuffled", manual=False):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = not manual
        self.net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1))
        self.train_error, self.val_error = MeanSquaredError(), MeanSquaredError()

    def train_dataloader(self):
        return LOADERS[self.hparams.data]()

    def val_dataloader(self):
        return DataLoader(Augmented(5), 2, shuffle=True)

    def training_step(self, batch, batch_idx):
        rows = torch.cat(batch) if isinstance(batch, list) else batch
        predicted = self.net(rows[:, :4]).float()
        loss = nn.functional.mse_loss(predicted, rows[:, 4:]) * (1 + 0.1 * random.random())
        self.train_error(predicted.detach(), rows[:, 4:].contiguous())
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(rows))
        self.log("error", self.train_error, on_step=False, on_epoch=True)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            for optimizer in self.optimizers()[: 1 + batch_idx % 2]:  # the second one's gradients pile up
                optimizer.step()
                optimizer.zero_grad()
        return loss

    def validation_step(self, rows, batch_idx):
        self.val_error.update(self.net(rows[:, :4]).float(), rows[:, 4:].contiguous())
        self.log("val", self.val_error)
        self.log("val noise", torch.rand(()), on_step=True, on_epoch=True)

    def configure_optimizers(self):
        if not self.automatic_optimization:
            return torch.optim.Adam(self.net[:2].parameters()), torch.optim.SGD(self.net[2:].parameters(), 0.01, 0.9)
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


class Diary(L.Callback):
    """Notes which batches, validations and epoch ends ran, and with what metrics."""

    def __init__(self):
        self.entries = []

    def note(self, what, trainer):
        if not trainer.sanity_checking:
            metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
            self.entries.append((what, trainer.current_epoch, trainer.global_step, metrics))

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.note(f"batch {batch_idx}", trainer)

    def on_validation_end(self, trainer, pl_module):
        self.note("validation", trainer)

    def on_train_epoch_end(self, trainer, pl_module):
        self.note("epoch", trainer)

    def state_dict(self):
        return {"entries": list(self.entries)}

    def load_state_dict(self, state_dict):
        self.entries = list(state_dict["entries"])


class SaveEverywhere(Checkpoint):
    """Saves after each batch, validation and epoch."""

    def __init__(self, folder):
        self.folder, self.count = folder, 0

    def save(self, trainer, *args):
        if self.folder is not None and not trainer.sanity_checking:
            trainer.save_checkpoint(self.folder / f"{self.count:03}.ckpt")
            self.count += 1

    on_train_batch_end = on_validation_end = on_train_epoch_end = save


def train(folder, ckpt_path=None, data="shuffled", manual=False, callbacks=(), saves=False, **flags):
    """Run in `folder`, and return everything that resuming must leave as it is."""
    folder = Path(folder)
    L.seed_everything(1, verbose=False)
    model, diary = Model(data, manual), Diary()
    if ckpt_path is not None:  # nothing may depend on how the new process was seeded
        torch.manual_seed(99), random.seed(99), np.random.seed(99)
    stopper = EarlyStopping("val", patience=flags.pop("patience", 99), min_delta=9)
    best = ModelCheckpoint(monitor="val", save_last=flags.pop("save_last", False))
    trainer = L.Trainer(
        **{"max_epochs": 2, "log_every_n_steps": 1, "accelerator": "cpu", **QUIET, **flags},
        logger=CSVLogger(folder, name="logs", version=0),
        callbacks=[diary, stopper, best, SaveEverywhere(folder / "all" if saves else None), *callbacks],
    )
    trainer.fit(model, ckpt_path=ckpt_path)
    with open(folder / "logs" / "version_0" / "metrics.csv") as file:
        rows = [{name: value for name, value in row.items() if value} for row in csv.DictReader(file)]
    return {
        "weights": model.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "scaler": trainer.precision_plugin.state_dict(),
        "counters": (trainer.current_epoch, trainer.global_step),
        "diary": diary.entries,
        "early stopping": stopper.state_dict(),
        "best": {Path(path).name: score for path, score in best.best_k_models.items()},
        "metrics": dict(trainer.callback_metrics),
        "logs": rows,
    }


def assert_identical(ours, expected, path="run"):
    if isinstance(expected, torch.Tensor):
        assert ours.dtype == expected.dtype and torch.equal(ours, expected), path
    elif isinstance(expected, dict):
        assert ours.keys() == expected.keys(), path
        for key in expected:
            assert_identical(ours[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        for index, (one, other) in enumerate(zip(ours, expected, strict=False)):
            assert_identical(one, other, f"{path}[{index}]")
        assert len(ours) == len(expected), path
    else:
        assert ours == expected, path


def assert_resumes_exactly(folder, choose=list, **settings):
    """Save everywhere, resume from each point that `choose` keeps, and compare at zero tolerance."""
    expected = train(folder, saves=True, **settings)
    points = choose(sorted((folder / "all").iterdir()))
    assert points
    for point in points:
        shutil.rmtree(folder / "logs" / "version_0" / "checkpoints", ignore_errors=True)
        assert_identical(train(folder, point, **settings), expected, point.name)
