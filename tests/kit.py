"""Small modules and data that many tests share."""

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import fulmen as L


def trainer(**flags):
    """A Trainer that prints and writes nothing unless asked to."""
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "accelerator": "cpu"}
    saves = any(isinstance(each, L.callbacks.Checkpoint) for each in flags.get("callbacks", ()))
    limit = {} if "max_steps" in flags or "max_time" in flags else {"max_epochs": 1}
    return L.Trainer(**{**quiet, "enable_checkpointing": saves, **limit, **flags})


def on_ranks(count=2, **flags):
    return trainer(**{"strategy": "ddp_fork", "devices": count, **flags})


def batches(*values):
    """One batch for each number or list of numbers."""
    return [torch.tensor(value, dtype=torch.float32).reshape(-1) for value in values]


def numbers(*values, batch_size=1):
    return DataLoader(torch.tensor(values, dtype=torch.float32), batch_size)


class PerRank(IterableDataset):
    """A stream of batches that gives each rank its own."""

    def __init__(self, *of_ranks):
        self.of_ranks = of_ranks

    def __iter__(self):
        return iter(batches(*self.of_ranks[torch.distributed.get_rank()]))


class OneWeight(L.LightningModule):
    """With SGD at a rate of 1, `applied` is the sum of the gradients, each the mean of its batch."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    @property
    def applied(self):
        return -self.w.item()

    def forward(self, batch):
        return self.w * batch

    def training_step(self, batch, batch_idx):
        return self(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Validated(OneWeight):
    def validation_step(self, batch, batch_idx):
        self.log("val", batch.mean())

    def test_step(self, batch, batch_idx):
        self.log("w", self.w)


class Regression(L.LightningModule):
    def __init__(self, width=8, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, rows):
        return self.net(rows[:, :4])

    def loss(self, rows):
        return nn.functional.mse_loss(self(rows).float(), rows[:, 4:].float())

    def training_step(self, rows, batch_idx):
        self.log("loss", loss := self.loss(rows))
        return loss

    def validation_step(self, rows, batch_idx):
        self.log("val", self.loss(rows))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)

    def train_dataloader(self):
        return DataLoader(rows(16), 4)

    def val_dataloader(self):
        return DataLoader(rows(7), 4)

    predict_dataloader = val_dataloader


class WholeBatches(Regression):
    """Each rank takes its slice of the same global batches."""

    def setup(self, stage):
        self.late = getattr(self, "late", None) or torch.nn.Linear(1, 1).requires_grad_(False)

    def train_dataloader(self):
        return [batch.chunk(self.trainer.world_size)[self.global_rank] for batch in rows(16).split(4)]


def rows(count):
    return torch.randn(count, 5, generator=torch.Generator().manual_seed(count))


def seeded(kind=Regression, *args, **kwargs):
    torch.manual_seed(0)
    return kind(*args, **kwargs)


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=tolerance)
