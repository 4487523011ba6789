"""Saving a 1 GB checkpoint: how long training stalls, and how much peak memory grows. Linux only."""

import argparse
import importlib
import logging
import multiprocessing
import re
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch

RUNNERS = ("torch.save", "Lightning", "Fulmen", "asynchronous")


def megabytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(runner, args):
    package, stalls = importlib.import_module("lightning" if runner == "Lightning" else "fulmen"), []
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    clock = time.thread_time if args.cpu_time else time.perf_counter
    plugins = [package.plugins.AsyncCheckpointIO()] if runner == "asynchronous" else []

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()))
            self.weights = torch.nn.ParameterList(torch.randn(2_500_000) for _ in range(100))

        def training_step(self, batch, batch_idx):
            return self.scale * batch

        def configure_optimizers(self):
            return torch.optim.SGD([self.scale], 0.1)

        def on_train_start(self):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            self.before = megabytes("VmRSS")

        def on_train_batch_end(self, outputs, batch, batch_idx):
            time.sleep(args.pause)
            path, start = f"{root}/{batch_idx}.ckpt", clock()
            torch.save(self.state_dict(), path) if runner == "torch.save" else self.trainer.save_checkpoint(path)
            stalls.append(clock() - start)
            while not Path(path).exists():
                time.sleep(0.1)
            Path(path).unlink()

    with tempfile.TemporaryDirectory() as root:
        trainer = package.Trainer(accelerator="cpu", max_epochs=1, barebones=True, plugins=plugins)
        trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.ones(args.saves)))
    growth = megabytes("VmHWM") - module.before
    print(
        f"{runner:22} first save {stalls[0]:5.2f} s, later ones {statistics.median(stalls[1:]):5.2f} s, peak "
        f"+{growth:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pause", type=float, default=3, help="the seconds of sleep that stand for training")
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("--cpu-time", action="store_true", help="count the training thread's CPU time, without waits")
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=RUNNERS)
    args = parser.parse_args()
    for name in args.runners:
        (process := multiprocessing.get_context("spawn").Process(target=measure, args=(name, args))).start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)
