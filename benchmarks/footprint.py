"""What Fulmen costs beside steps: its import, memory over a long run, and the wait when resuming late in an epoch."""

import contextlib
import io
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil
import torch
from torch.utils.data import DataLoader

import fulmen as L


def import_seconds(package):
    code = f"import time, torch; t = time.perf_counter(); from {package} import Trainer, LightningModule"
    command = [sys.executable, "-c", f"{code}; print(time.perf_counter() - t)"]
    with tempfile.TemporaryDirectory() as cache:  # compiled files, as an installed package has
        variables = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        return statistics.median([float(subprocess.check_output(command, env=variables)) for _ in range(6)][1:])


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.resident, self.first_step_at = {}, None

    def training_step(self, batch, batch_idx):
        self.first_step_at = self.first_step_at or time.perf_counter()
        if (self.global_step + 1) % 10_000 == 0:
            self.resident[self.global_step + 1] = psutil.Process().memory_info().rss / 1e6
        loss = (self.weight - batch.float().mean()).square()
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def main():
    for package in ("fulmen", "lightning"):
        print(f"importing {package} after torch: {import_seconds(package):.3f} s")
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):

        def fit(samples, batch_size, ckpt_path=None, **flags):
            trainer = L.Trainer(accelerator="cpu", default_root_dir=root, **flags)
            trainer.fit(model := Model(), DataLoader(range(samples), batch_size, shuffle=True), ckpt_path=ckpt_path)
            return model

        resident = fit(100_000, 1, max_epochs=1, enable_checkpointing=False).resident
        fit(1_000_000, 100, max_steps=9000)
        start = time.perf_counter()
        wait = fit(1_000_000, 100, "last", max_steps=9001).first_step_at - start
    print(f"resident memory at steps 10,000 and 100,000: {resident[10_000]:.1f} and {resident[100_000]:.1f} MB")
    print(f"first step after resuming at 90% of a million samples: {wait:.2f} s")


if __name__ == "__main__":
    main()
