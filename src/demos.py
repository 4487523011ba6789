"""Tiny models and random data, for trying something out and for bug reports."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from .compat.modules import add_deep_paths
from .trainer.datamodule import LightningDataModule
from .trainer.module import LightningModule

__all__ = [
    "BoringDataModule",
    "BoringModel",
    "DemoModel",
    "ManualOptimBoringModel",
    "RandomDataset",
    "RandomDictDataset",
    "RandomIterableDataset",
    "RandomIterableDatasetWithLen",
]

_FEATURES = 32
_SAMPLES = 64


class RandomDataset(Dataset[Any]):
    """`length` vectors of `size` normal numbers."""

    def __init__(self, size: int, length: int) -> None:
        self.data = torch.randn(length, size)
        self.len = length

    def __len__(self) -> int:
        return self.len

    def __getitem__(self, index: int) -> Any:
        return self.data[index]


class RandomDictDataset(RandomDataset):
    """Each vector as `"a"`, and with 2 added as `"b"`."""

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: self.data[index] + shift for name, shift in (("a", 0), ("b", 2))}


class RandomIterableDataset(IterableDataset[Tensor]):
    """A stream of `count` vectors, drawn anew in each pass."""

    def __init__(self, size: int, count: int) -> None:
        self.size = size
        self.count = count

    def __iter__(self) -> Iterator[Tensor]:
        return map(torch.randn, [self.size] * self.count)


class RandomIterableDatasetWithLen(RandomIterableDataset):
    """That stream, with a length."""

    def __len__(self) -> int:
        return self.count


class BoringModel(LightningModule):
    """One linear layer that learns to answer with ones. It has every step and every loader."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(_FEATURES, 2)

    def forward(self, x: Tensor) -> Any:
        return self.layer(x)

    def loss(self, preds: Tensor, labels: Tensor | None = None) -> Tensor:
        """The mean squared distance from `labels`, or from ones."""
        return nn.functional.mse_loss(preds, torch.ones_like(preds) if labels is None else labels)

    def step(self, batch: Any) -> Tensor:
        """A batch's loss."""
        return self.loss(self(batch))

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return {"loss": self.step(batch)}

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        return {"x": self.step(batch)}

    def test_step(self, batch: Any, batch_idx: int) -> Any:
        return {"y": self.step(batch)}

    def configure_optimizers(self) -> Any:
        sgd = torch.optim.SGD(self.parameters(), lr=0.1)
        return [sgd], [torch.optim.lr_scheduler.StepLR(sgd, 1)]

    def train_dataloader(self) -> Any:
        return DataLoader(RandomDataset(_FEATURES, _SAMPLES))

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


class ManualOptimBoringModel(BoringModel):
    """The same, under manual optimization."""

    automatic_optimization = False

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        loss = self.step(batch)
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return loss


class DemoModel(LightningModule):
    """A model with arguments, for trying the command line."""

    def __init__(self, out_dim: int = 10, learning_rate: float = 0.02) -> None:
        super().__init__()
        self.l1 = nn.Linear(_FEATURES, out_dim)
        self.learning_rate = learning_rate

    def forward(self, x: Tensor) -> Any:
        return self.l1(x.flatten(1)).relu()

    def training_step(self, batch: Any, batch_nb: int) -> Any:
        return self(batch).sum()

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.learning_rate)


class BoringDataModule(LightningDataModule):
    """A quarter of `random_full` for each kind of loader."""

    def __init__(self) -> None:
        super().__init__()
        self.random_full = RandomDataset(_FEATURES, 4 * _SAMPLES)

    def setup(self, stage: str) -> None:
        needed = {"fit": ("train", "val"), "validate": ("val",)}.get(stage, (stage,))
        for place, kind in enumerate(("train", "val", "test", "predict")):
            if kind in needed:
                setattr(
                    self, f"random_{kind}", Subset(self.random_full, range(place * _SAMPLES, (place + 1) * _SAMPLES))
                )

    def _loader(self, kind: str) -> Any:
        return DataLoader(getattr(self, f"random_{kind}"))

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        return self._loader("predict")


add_deep_paths(__name__)
