"""The time of a step in a loop on Fabric, against the same loop on torch alone.

One process: a 32-64-1 MLP with SGD on one thread, where Fabric's own cost shows most. Two ranks: the model of
strategies.py, against `DistributedDataParallel` and `fully_shard`. Runners take turns in the same processes, and each
figure is the median over the rounds of the ratio within a round.
"""

import argparse
import logging
import statistics
import time

import torch
from torch import nn

import fulmen
from strategies import Model, on_ranks


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, x):
        return self.layers(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


def by_hand(model, strategy="auto"):
    from torch.distributed.fsdp import fully_shard

    for unit in (*model.blocks, model) if strategy == "fsdp" else ():
        fully_shard(unit)
    wrapped = nn.parallel.DistributedDataParallel(model) if strategy == "ddp" else model
    return wrapped, model.configure_optimizers(), torch.Tensor.backward


def on_fabric(package, model, strategy="auto", devices=1):
    fabric = package.Fabric(accelerator="cpu", strategy=strategy, devices=devices)
    fabric.launch()
    return *fabric.setup(model, model.configure_optimizers()), fabric.backward


def take_turns(runners, batch, steps, rounds, clock):
    times = {name: [] for name in runners}
    for _ in range(rounds + 10):
        for name, (model, optimizer, backward) in runners.items():
            start = clock()
            for _ in range(steps):
                backward(model(batch))
                optimizer.step()
                optimizer.zero_grad()
            times[name].append((clock() - start) / steps)
    return {name: seconds[10:] for name, seconds in times.items()}


def in_one_process(rounds):
    import lightning

    runners = {"by hand": by_hand(Small()), "Fulmen": on_fabric(fulmen, Small())}
    runners["Lightning"] = on_fabric(lightning, Small())
    return take_turns(runners, torch.randn(32, 32), 50, rounds, time.process_time)


def in_rank(strategy, rounds):
    logging.disable(logging.INFO)
    ours = on_fabric(fulmen, Model(width=128, depth=4), strategy, 2)
    runners = {"by hand": by_hand(Model(width=128, depth=4), strategy), "Fulmen": ours}
    return take_turns(runners, torch.randn(128, 32), 1, rounds, time.perf_counter)


def report(title, times, target):
    print(f"{title} (target at most {target:.2f} x)")
    for name, seconds in times.items():
        ratio = statistics.median(own / hand for own, hand in zip(seconds, times["by hand"], strict=True))
        print(f"  {name:10}{statistics.median(seconds) * 1e6:8.0f} us a step{ratio:7.3f} x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    report("One process", in_one_process(rounds), 1.05)
    for name in ("ddp", "fsdp"):
        report(f"{name} on 2 ranks", on_ranks(2, in_rank, name, rounds), 1.10)
