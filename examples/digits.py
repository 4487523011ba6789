"""Classify scikit-learn's handwritten digits, with a data module, torchmetrics and early stopping.

The images are the UCI "Optical Recognition of Handwritten Digits" set of E. Alpaydin and C. Kaynak.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

import fulmen as L
from fulmen.callbacks import EarlyStopping, ModelCheckpoint


class Digits(L.LightningDataModule):
    def setup(self, stage: str) -> None:
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
        everything = TensorDataset(images, torch.tensor(digits.target))
        self.parts = random_split(everything, [0.65, 0.15, 0.2], torch.Generator().manual_seed(0))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.parts[0], 32, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.parts[1], 256)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.parts[2], 256)


class Classifier(L.LightningModule):
    def __init__(self, channels: int = 32, lr: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU()),
            *(nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU()),
            *(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.3), nn.Linear(16 * channels, 10)),
        )
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        images, labels = batch
        self.log("val_loss", nn.functional.cross_entropy(self.net(images), labels), prog_bar=True)

    def test_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def main() -> float:
    L.seed_everything(0)
    trainer = L.Trainer(max_epochs=50, callbacks=[EarlyStopping("val_loss"), ModelCheckpoint(monitor="val_loss")])
    trainer.fit(Classifier(), Digits())
    return trainer.test(ckpt_path="best")[0]["accuracy"]


if __name__ == "__main__":
    main()
