"""The time of a training step of a tiny MLP, where the framework's own cost shows most.

All runners train the same model on one thread: on ready-made batches, and then from a shuffled `DataLoader`. The
Trainers keep their progress bar, logger and checkpoints. Runners take turns, and each figure is the median over the
rounds of the ratio within a round.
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
from torch.utils.data import DataLoader, TensorDataset, random_split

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

    def __init__(self, steps, clock):
        self.steps, self.clock = steps, clock
        self.pool = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(16)]

    def __len__(self):
        return WARM_UP + self.steps + 1

    def __iter__(self):
        for index in range(len(self)):
            if index == WARM_UP:
                start = self.clock()
            if index == WARM_UP + self.steps:
                self.seconds_a_step = (self.clock() - start) / self.steps
            yield self.pool[index % 16]


def by_hand(batches):
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4)
    for batch in batches:
        loss = net(*batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return net


def with_accelerate(batches):
    accelerator, net = Accelerator(cpu=True), Net()
    net, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), 1e-4))
    for batch in batches:
        loss = net(*batch)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
    return net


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
        package.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=root).fit(module := Module(), batches)
    return module.net


RUNNERS = {
    "hand-written loop": by_hand,
    "Fulmen": partial(with_trainer, fulmen, 1),
    "Fulmen, ten logged values": partial(with_trainer, fulmen, 10),
    "Accelerate": with_accelerate,
    "Lightning": partial(with_trainer, lightning, 1),
    "Lightning, ten logged values": partial(with_trainer, lightning, 10),
}
FROM_LOADER = ("hand-written loop", "Fulmen", "Accelerate", "Lightning")


def on_ready_batches(runner, clock, steps):
    runner(batches := TimedBatches(steps, clock))
    return batches.seconds_a_step


def from_a_loader(runner, clock, dataset, weights):
    """The whole run counts, with its set-up and the checkpoint at its end."""
    torch.manual_seed(0)
    loader = DataLoader(dataset, 256, shuffle=True, generator=torch.Generator().manual_seed(0))
    start = clock()
    net = runner(loader)
    seconds = clock() - start
    weights[runner] = nn.utils.parameters_to_vector(net.parameters())
    return seconds / len(loader)


def compare(title, names, measure, rounds):
    times = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            times[name].append(measure(RUNNERS[name]))
    print(title)
    for name, seconds in times.items():
        ratio = statistics.median(own / hand for own, hand in zip(seconds, times["hand-written loop"], strict=True))
        print(f"  {name:30}{statistics.median(seconds) * 1e6:7.0f} us a step{ratio:7.2f} x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, as on a busy machine")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    clock = time.process_time if args.cpu_time else time.perf_counter
    compare("Ready batches of 32", RUNNERS, partial(on_ready_batches, clock=clock, steps=args.steps), args.rounds)

    count, weights = 256 * args.steps * 10 // 9, {}
    dataset, _ = random_split(TensorDataset(torch.randn(count, 64), torch.randint(10, (count,))), [0.9, 0.1])
    measure = partial(from_a_loader, clock=clock, dataset=dataset, weights=weights)
    compare("A shuffled DataLoader of 256, over a random_split", FROM_LOADER, measure, args.rounds)
    if not torch.equal(weights[RUNNERS["Fulmen"]], weights[by_hand]):
        raise SystemExit("Fulmen's weights differ from those of the hand-written loop.")
    print("  Fulmen's weights have the bits of the hand-written loop's.")


if __name__ == "__main__":
    main()
