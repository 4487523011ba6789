"""Saving a 1 GB checkpoint: how long training stalls, and how much peak memory grows. Linux only."""

import argparse
import logging
import multiprocessing
import re
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch

SAVES = 4


def megabytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(runner, training_seconds):
    import lightning

    import fulmen

    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    package, stalls = lightning if runner == "Lightning" else fulmen, []
    plugins = [fulmen.plugins.AsyncCheckpointIO()] if "asynchronous" in runner else []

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
            time.sleep(training_seconds)
            path, start = f"{root}/{batch_idx}.ckpt", time.perf_counter()
            torch.save(self.state_dict(), path) if runner == "torch.save" else self.trainer.save_checkpoint(path)
            stalls.append(time.perf_counter() - start)
            while not Path(path).exists():
                time.sleep(0.1)
            Path(path).unlink()

    with tempfile.TemporaryDirectory() as root:
        trainer = package.Trainer(accelerator="cpu", max_epochs=1, barebones=True, plugins=plugins)
        trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.ones(SAVES)))
    growth = megabytes("VmHWM") - module.before
    print(
        f"{runner:22} first save {stalls[0]:5.2f} s, later ones {statistics.median(stalls[1:]):5.2f} s, peak "
        f"+{growth:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pause", type=float, default=3, help="the seconds of sleep that stand for training")
    args = parser.parse_args()
    for name in ("torch.save", "Lightning", "Fulmen", "Fulmen, asynchronous"):
        (process := multiprocessing.get_context("spawn").Process(target=measure, args=(name, args.pause))).start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)
