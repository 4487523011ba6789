"""Step time and memory of the distributed strategies, on CPU ranks over gloo.

    python benchmarks/strategies.py [time] [memory] [--steps N]

Time: `ddp` and `fsdp` against a hand-written loop on the same torch parts. The two take turns step by step
in the same processes, so that both meet the same noise, and the ratio is the median over those pairs.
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
from torch import nn

import fulmen as L
from fulmen.plugins import LightningEnvironment
from fulmen.strategies.launchers.spawn import SpawnLauncher

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "enable_checkpointing": False}
TIME_TARGET, MEMORY_TARGETS = 1.10, {"ddp_sharded": 0.70, "fsdp": 0.30}
WARM_UP = 10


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

    def forward(self, x):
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
    flags["use_distributed_sampler"] = False  # the ranks are meant to get the same batches
    trainer = L.Trainer(accelerator="cpu", devices=devices, strategy=name, max_epochs=1, **QUIET, **flags)
    trainer.fit(model, batches)
    return trainer


class ByHand(L.Callback):
    """Between any two steps of the Trainer, takes one of a hand-written loop on a second model, and times both."""

    def __init__(self, name, model):
        self.name, self.model, self.moments = name, model, []

    def on_train_start(self, trainer, module):
        from torch.distributed.fsdp import fully_shard

        self.wrapped = nn.parallel.DistributedDataParallel(self.model) if self.name == "ddp" else self.model
        for unit in (*self.model.blocks, self.model) if self.name == "fsdp" else ():
            fully_shard(unit)
        self.optimizer = self.model.configure_optimizers()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        start = time.perf_counter()
        loss = self.wrapped(batch)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.moments.append((start, time.perf_counter()))


def time_steps(name, steps):
    """The seconds of each step of the Trainer, and of the hand-written step after it."""
    by_hand = ByHand(name, Model(width=128, depth=4))
    with_trainer(name, Model(width=128, depth=4), list(torch.randn(WARM_UP + steps + 1, 128, 32)), callbacks=[by_hand])
    pairs = itertools.pairwise(by_hand.moments[WARM_UP:])
    return list(zip(*[(start - before, end - start) for (_, before), (start, end) in pairs], strict=True))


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
    held, peaks = zip(*trainer.strategy.ranks.all_gather_object((scale.held, scale.peak)), strict=True)
    return sum(parameter.numel() for parameter in model.parameters()), max(held), max(peaks)


def report_time(steps):
    print(f"Step time: 2 ranks, 0.5M parameters, 128 samples a rank, {steps} pairs of steps")
    for name in ("ddp", "fsdp"):
        ours, theirs = on_ranks(2, time_steps, name, steps)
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
    parser.add_argument("--steps", type=int, default=300, help="timed steps of each runner; at least 2")
    arguments = parser.parse_args()
    if set(arguments.parts) - {"time", "memory"} or arguments.steps < 2:
        parser.error("the parts are time and memory, and --steps is at least 2")
    if "time" in (arguments.parts or ["time"]):
        report_time(arguments.steps)
    if "memory" in (arguments.parts or ["memory"]):
        report_memory()
