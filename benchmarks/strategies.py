"""Step time and memory of the distributed strategies, on CPU ranks over gloo.

    python benchmarks/strategies.py [time] [memory] [--rounds N]

Time: `ddp` and `fsdp` against a hand-written loop on the same torch parts. The two take turns in the same
processes, and the ratio is the median over rounds of the ratio of their median steps.
Memory: the bytes that the fullest of 4 ranks holds just after an update, and its peak resident memory.
"""

import argparse
import itertools
import logging
import os
import resource
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

import fulmen as L
from fulmen.plugins import LightningEnvironment
from fulmen.strategies.spawn_launcher import SpawnLauncher

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "enable_checkpointing": False}
TIME_TARGET, MEMORY_TARGETS = 1.10, {"ddp_sharded": 0.70, "fsdp": 0.30}
STEPS, WARM_UP = 20, 4


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        return x + self.net(x)


class Model(L.LightningModule):
    def __init__(self, width, depth):
        super().__init__()
        self.first, self.head = nn.Linear(32, width), nn.Linear(width, 1)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.starts = []

    def forward(self, x):
        self.starts.append(time.perf_counter())
        return self.head(self.blocks(self.first(x))).square().mean()

    def training_step(self, batch, batch_idx):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def on_ranks(count, function, *args):
    environment = LightningEnvironment()
    environment.set_world_size(count)
    return SpawnLauncher("spawn", count, environment).launch(function, *args)


def with_trainer(name, model, batches, devices=2, **flags):
    logging.getLogger("fulmen").setLevel(logging.WARNING)
    trainer = L.Trainer(accelerator="cpu", devices=devices, strategy=name, max_epochs=1, **QUIET, **flags)
    trainer.fit(model, batches)
    return trainer


def by_hand(name, model, batches):
    if name == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        for unit in (*model.blocks, model):
            wrapped = fully_shard(unit)
    optimizer = model.configure_optimizers()
    for batch in batches:
        loss = wrapped(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def time_steps(name, rounds):
    """The median step of each runner in each round."""
    batches, medians = list(torch.randn(WARM_UP + STEPS + 1, 128, 32)), {with_trainer: [], by_hand: []}
    for number in range(rounds):
        for runner in list(medians)[:: -1 if number % 2 else 1]:
            model = Model(width=128, depth=4)
            runner(name, model, batches)
            starts = model.starts[WARM_UP:]
            medians[runner].append(statistics.median(b - a for a, b in itertools.pairwise(starts)))
            dist.barrier()
    return medians[with_trainer], medians[by_hand]


class Scale(L.Callback):
    """Weighs the memory behind parameters, gradients and optimizer state, padding included."""

    def on_train_batch_end(self, trainer, module, *_):
        parameters = list(module.parameters())
        state = [value for values in trainer.optimizers[0].state.values() for value in values.values()]
        tensors = [*parameters, *(parameter.grad for parameter in parameters), *state]
        storages = [getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors]
        self.held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        self.peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def weigh(name, device):
    with torch.device(device):
        model, scale = Model(width=1024, depth=12), Scale()
    trainer = with_trainer(name, model, list(torch.randn(2, 8, 32)), devices=4, callbacks=[scale])
    held, peaks = zip(*trainer.strategy.all_gather_object((scale.held, scale.peak)), strict=True)
    return sum(parameter.numel() for parameter in model.parameters()), max(held), max(peaks)


def report_time(rounds):
    print(f"Step time: 2 ranks, 0.5M parameters, 128 samples a rank, {rounds} rounds of {STEPS} steps")
    for name in ("ddp", "fsdp"):
        ours, theirs = on_ranks(2, time_steps, name, rounds)
        low, ratio, high = statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)], n=4)
        ours, theirs = statistics.median(ours) * 1e3, statistics.median(theirs) * 1e3
        print(
            f"  {name:5} Trainer {ours:5.1f} ms, by hand {theirs:5.1f} ms, "
            f"ratio {ratio:.3f} (quartiles {low:.3f} to {high:.3f}; target at most {TIME_TARGET:.2f})"
        )


def report_memory():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**20)  # else glibc keeps freed tensors, and the peak shows its heap
    baseline = None
    for name, device in (("ddp", "cpu"), ("ddp_sharded", "cpu"), ("fsdp", "cpu"), ("fsdp", "meta")):
        count, held, peak = on_ranks(4, weigh, name, device)
        if baseline is None:
            baseline = held
            print(f"Memory of the fullest rank: 4 ranks, {count / 1e6:.0f}M parameters, AdamW")
        target = f" (target at most {MEMORY_TARGETS[name]:.2f})" if name in MEMORY_TARGETS else ""
        label = f"{name}, built on meta" if device == "meta" else name
        print(f"  {label:20} held {held / 1e6:5.0f} MB, {held / baseline:.3f} of ddp{target}; peak {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="time, memory, or by default both")
    parser.add_argument("--rounds", type=int, default=12, help="turns that each runner gets; at least 2")
    arguments = parser.parse_args()
    if set(arguments.parts) - {"time", "memory"} or arguments.rounds < 2:
        parser.error("the parts are time and memory, and --rounds is at least 2")
    if "time" in (arguments.parts or ["time"]):
        report_time(arguments.rounds)
    if "memory" in (arguments.parts or ["memory"]):
        report_memory()
