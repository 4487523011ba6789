"""A GAN that draws digits like scikit-learn's: two optimizers, stepped by hand."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import fulmen as L


def network(inputs: int, outputs: int) -> nn.Sequential:
    hidden = (nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2))
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


class GAN(L.LightningModule):
    def __init__(self, noise: int = 16, lr: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.generator, self.critic = network(noise, 64).append(nn.Sigmoid()), network(64, 1)

    def forward(self, count: int) -> torch.Tensor:
        return self.generator(torch.randn(count, self.hparams.noise, device=self.device))

    def training_step(self, real: torch.Tensor, batch_idx: int) -> None:
        for_generator, for_critic = self.optimizers()
        fake = self(len(real))

        critic_loss = (softplus(-self.critic(real)) + softplus(self.critic(fake.detach()))).mean()
        self.descend(for_critic, critic_loss)
        with self.toggled_optimizer(for_generator):
            generator_loss = softplus(-self.critic(fake)).mean()
            self.descend(for_generator, generator_loss)
        self.log_dict({"critic": critic_loss, "generator": generator_loss}, prog_bar=True)

    def descend(self, optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        parts = (self.generator, self.critic)
        return [torch.optim.Adam(part.parameters(), self.hparams.lr, betas=(0.5, 0.999)) for part in parts]


def main(argv: list[str] | None = None) -> GAN:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=150)
    L.seed_everything(0)
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    L.Trainer(max_epochs=parser.parse_args(argv).epochs).fit(model := GAN(), DataLoader(images, 64, shuffle=True))
    for row in model(6).detach().view(6, 8, 8).transpose(0, 1):
        print("  ".join("".join(" .+#"[min(int(4 * value), 3)] * 2 for value in digit) for digit in row))
    return model


if __name__ == "__main__":
    main()
