"""The time of a training step of a tiny MLP, where the framework's own cost shows most.

All runners train the same model on the same ready-made batches, on one thread. The Trainers keep their progress bar
and logger. Runners take turns, and each figure is the median over the rounds of the ratio within a round.
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time
import warnings
from functools import partial

import lightning
import torch
from accelerate import Accelerator
from torch import nn

import fulmen

WARM_UP = 20


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, inputs, labels):
        return nn.functional.cross_entropy(self.layers(inputs), labels)


class TimedBatches:
    """Starts the clock when the warm-up is over."""

    def __init__(self, steps):
        self.steps = steps
        self.pool = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(16)]

    def __len__(self):
        return WARM_UP + self.steps + 1

    def __iter__(self):
        for index in range(len(self)):
            if index == WARM_UP:
                start = time.perf_counter()
            if index == WARM_UP + self.steps:
                self.seconds_a_step = (time.perf_counter() - start) / self.steps
            yield self.pool[index % 16]


def by_hand(batches):
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4)
    for batch in batches:
        loss = net(*batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def with_accelerate(batches):
    accelerator, net = Accelerator(cpu=True), Net()
    net, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), 1e-4))
    for batch in batches:
        loss = net(*batch)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()


def with_trainer(package, logged, batches):
    names = [f"value{index}" for index in range(logged - 1)]

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, batch_idx):
            loss = self.net(*batch)
            self.log("loss", loss, prog_bar=True)
            for name in names:
                self.log(name, loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4)

    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        package.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=root).fit(Module(), batches)


RUNNERS = {
    "hand-written loop": by_hand,
    "Fulmen": partial(with_trainer, fulmen, 1),
    "Fulmen, ten logged values": partial(with_trainer, fulmen, 10),
    "Accelerate": with_accelerate,
    "Lightning": partial(with_trainer, lightning, 1),
    "Lightning, ten logged values": partial(with_trainer, lightning, 10),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=31)
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    times = {name: [] for name in RUNNERS}
    for _ in range(args.rounds):
        for name, runner in RUNNERS.items():
            runner(batches := TimedBatches(args.steps))
            times[name].append(batches.seconds_a_step)
    for name, seconds in times.items():
        ratio = statistics.median(own / hand for own, hand in zip(seconds, times["hand-written loop"], strict=True))
        print(f"{name:30}{statistics.median(seconds) * 1e6:7.0f} us a step{ratio:7.2f} x")


if __name__ == "__main__":
    main()
