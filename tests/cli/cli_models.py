"""Classes for configs to name."""

import torch
from toolbox_kit import rows
from torch import nn
from torch.utils.data import DataLoader

import fulmen
from fulmen.cli import LRSchedulerCallable, OptimizerCallable


class Net(fulmen.LightningModule):
    def __init__(self, width: int = 3, lr: float = 0.1, note: str = "", activation: nn.Module | None = None):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, width), activation or nn.Identity())

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.net(batch).square().mean())
        return loss

    test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class Injected(Net):
    def __init__(self, width: int, optimizer: OptimizerCallable = torch.optim.SGD):
        super().__init__(width)
        self.make_optimizer = optimizer

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Scheduled(Net):
    def __init__(self, scheduler: LRSchedulerCallable = torch.optim.lr_scheduler.ConstantLR):
        super().__init__()
        self.make_scheduler = scheduler


class Data(fulmen.LightningDataModule):
    def __init__(self, batch_size: int = 4):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(rows(8), self.hparams.batch_size, shuffle=True)

    test_dataloader = train_dataloader


class Head(nn.Linear):
    def __init__(self, classes: int = 1, scale: torch.Tensor | None = None, source: object = None):
        super().__init__(4, classes)
        self.scale = scale


class Composed(Net):
    def __init__(self, head: nn.Module, tail: nn.Module | None = None, lr: float = 0.1):
        super().__init__(lr=lr)
        self.head, self.tail = head, tail


class Labelled(Data):
    classes, scale = 5, torch.arange(5.0)


class Sibling(Net):
    def __init__(self, extra: int = 0, **kwargs):
        super().__init__(**kwargs)
