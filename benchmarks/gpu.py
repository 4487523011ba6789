"""Step time and peak memory on a GPU: hand-written loops, Lightning and Fulmen, with and without graphs and compiling.

All runners of a workload train the same model on the same pinned batches, in turns, and a figure is the median over
the rounds. The Trainers keep their progress bar and logger. Runners that capture or compile use fused AdamW.
"""

import argparse
import contextlib
import gc
import io
import logging
import os
import platform
import statistics
import tempfile
import time
import warnings
from functools import partial

import lightning
import torch
from _workloads import ON_GPUS, WORKLOADS, WithLoss

import fulmen
from fulmen.utils.throughput import get_available_flops, measure_flops

WARM_UP = 20
ALL_WORKLOADS = WORKLOADS | ON_GPUS


def now():
    torch.cuda.synchronize()
    return time.perf_counter()


class TimedBatches:
    """Starts the clock when the warm-up is over."""

    def __init__(self, workload):
        self.steps = workload.steps
        self.pool = [tuple(part.pin_memory() for part in workload.batch()) for _ in range(16)]

    def __len__(self):
        return WARM_UP + self.steps + 1

    def __iter__(self):
        for index in range(len(self)):
            if index == WARM_UP:
                start = now()
            if index == WARM_UP + self.steps:
                self.seconds_a_step = (now() - start) / self.steps
            yield self.pool[index % 16]


def by_hand(net, batches, is_bf16, graph=False, compile=False):
    settings = {"fused": True, "capturable": graph} if graph or compile else {}
    optimizer = torch.optim.AdamW(net.to("cuda").parameters(), 1e-4, **settings)
    forward = torch.compile(net) if compile else net
    cast = partial(torch.autocast, "cuda", torch.bfloat16, cache_enabled=not graph)

    def step(batch):
        with cast() if is_bf16 else contextlib.nullcontext():
            loss = forward(*batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    if not graph:
        for batch in batches:
            step([part.to("cuda", non_blocking=True) for part in batch])
        return
    inputs, captured, side = [part.to("cuda") for part in batches.pool[0]], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        for _ in range(3):
            step(inputs)
    with torch.cuda.graph(captured, stream=side):
        step(inputs)
    for batch in batches:
        for own, part in zip(inputs, batch, strict=True):
            own.copy_(part, non_blocking=True)
        captured.replay()


def with_trainer(package, net, batches, is_bf16, compiles_itself=False, **flags):
    is_fused = compiles_itself or "compile" in flags or "cuda_graph" in flags

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.compile(net) if compiles_itself else net

        def training_step(self, batch, batch_idx):
            loss = self.net(*batch)
            self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4, fused=True if is_fused else None)

    settings = {"accelerator": "cuda", "devices": 1, "max_epochs": 1, "enable_checkpointing": False, **flags}
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        trainer = package.Trainer(precision="bf16-mixed" if is_bf16 else "32-true", default_root_dir=root, **settings)
        trainer.fit(Module(), batches)


RUNNERS = {
    "by hand": by_hand,
    "by hand, graph": partial(by_hand, graph=True),
    "by hand, compile": partial(by_hand, compile=True),
    "by hand, both": partial(by_hand, graph=True, compile=True),
    "Lightning": partial(with_trainer, lightning),
    "Lightning, compile": partial(with_trainer, lightning, compiles_itself=True),
    "Fulmen": partial(with_trainer, fulmen),
    "Fulmen, graph": partial(with_trainer, fulmen, cuda_graph=True),
    "Fulmen, compile": partial(with_trainer, fulmen, compile=True),
    "Fulmen, both": partial(with_trainer, fulmen, cuda_graph=True, compile=True),
}
_GRAPH_GOALS = [("Fulmen, graph", "Lightning", 1 / 5), ("Fulmen, graph", "by hand, graph", 1.10)]
OF_PADDED_TEXT = {
    "Fulmen, fused_loss": partial(with_trainer, fulmen, fused_loss=True),
    "Fulmen, both flags": partial(with_trainer, fulmen, fused_loss=True, skip_padding=True),
}
GOALS = {
    "llama": [("Fulmen, both flags", "by hand", 1 / 2)],
    "mlp": [("Fulmen", "by hand", 1.15), ("Fulmen, graph", "Lightning", 1 / 30)],
    "resnet18": [("Fulmen", "by hand", 1.05), *_GRAPH_GOALS],
    "gpt_small": [("Fulmen", "by hand", 1.05), *_GRAPH_GOALS, ("Fulmen, both", "Lightning, compile", 1 / 6)],
    "gpt2": [("Fulmen", "by hand", 1.05), ("Fulmen, compile", "by hand, compile", 1.02)],
}
"""A runner, its yardstick, and the highest ratio of their times."""


def measure(workload, runner):
    """Seconds a step, and the peaks of allocated and of reserved memory."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    runner(workload.with_loss(workload.body()), batches := TimedBatches(workload), workload.is_bf16)
    return batches.seconds_a_step, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def throughput(workload, seconds):
    """Tokens a second, and the share of the card's peak. Attention counts in full, as if it were not causal."""
    with torch.device("meta"):
        net, batch = WithLoss(workload.body()), workload.batch()
        flops = measure_flops(net, lambda: net(*batch), lambda loss: loss)
    peak = get_available_flops(torch.device("cuda"), torch.bfloat16)
    return f"{batch[0].numel() / seconds:12,.0f} tokens/s" + (f"{flops / seconds / peak:7.1%} MFU" if peak else "")


def report(name):
    workload, compiles = ALL_WORKLOADS[name], name.startswith("gpt")
    results = {runner: [] for runner in RUNNERS if compiles or not runner.endswith(("compile", "both"))}
    if name == "llama":  # transformers reads each mask on the host, which a graph cannot
        results = {runner: [] for runner in ("by hand", "Lightning", "Fulmen", *OF_PADDED_TEXT)}
    for _ in range(workload.rounds):
        for runner, rounds in results.items():
            rounds.append(measure(workload, (RUNNERS | OF_PADDED_TEXT)[runner]))
    print(f"\n{name:22}ms a step  peak MB: allocated  reserved")
    times = {}
    for runner, rounds in results.items():
        times[runner], allocated, reserved = map(statistics.median, zip(*rounds, strict=True))
        rates = throughput(workload, times[runner]) if compiles else ""
        print(f"{runner:22}{times[runner] * 1e3:9.3f}{allocated / 1e6:20.0f}{reserved / 1e6:10.0f}{rates}")
    for runner, yardstick, most in GOALS[name]:
        ratio = times[runner] / times[yardstick]
        figure = (
            f"{ratio:.3f} x the time, goal {most}" if most > 1 else f"{1 / ratio:.1f} x faster, goal {1 / most:.0f}"
        )
        print(f"{'met   ' if ratio <= most else 'MISSED'} {runner} against {yardstick}: {figure}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=list(ALL_WORKLOADS))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        print("The GPU benchmark is skipped, as torch finds no CUDA device.")
        return
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    host = f"{platform.machine()} with {os.cpu_count()} cores"
    print(f"{torch.cuda.get_device_name()}; {host}; torch {torch.__version__}; Lightning {lightning.__version__}")
    for name in args.workloads:
        report(name)


if __name__ == "__main__":
    main()
