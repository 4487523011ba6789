"""Kill a two-rank job with SIGKILL at random moments, restart it each time, and compare it with an unbroken run.

The kills are shared out between the ways of saving.
"""

import argparse
import csv
import logging
import multiprocessing
import os
import random
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.loggers import CSVLogger
from fulmen.plugins import AsyncCheckpointIO
from fulmen.strategies import FSDPStrategy

WAYS = ("plain", "asynchronous", "sharded", "sharded-asynchronous")


class Model(L.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.2), nn.Linear(32, 1))
        self.register_buffer("ballast", torch.zeros(1_000_000))  # so that a write takes long enough to be hit

    def on_train_start(self):
        (self.folder / f"pid{self.global_rank}").write_text(str(os.getpid()))

    def training_step(self, rows, batch_idx):
        loss = nn.functional.mse_loss(self.net(rows[:, :8]), rows[:, 8:])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, rows, batch_idx):
        self.log("val", nn.functional.mse_loss(self.net(rows[:, :8]), rows[:, 8:]))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.global_rank == 0:
            with open(self.folder / "steps", "ab") as file:
                file.write(b"%d\n" % self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.98)]


def job(folder, way, steps):
    os.setsid()
    logging.getLogger("fulmen").setLevel(logging.WARNING)
    L.seed_everything(0)
    model, rows = Model(folder), torch.randn(90, 9)
    trainer = L.Trainer(
        accelerator="cpu",
        strategy=FSDPStrategy(state_dict_type="sharded", start_method="fork") if "sharded" in way else "ddp_fork",
        plugins=AsyncCheckpointIO() if "asynchronous" in way else None,
        devices=2,
        max_epochs=-1,
        max_steps=steps,
        log_every_n_steps=1,
        logger=CSVLogger(folder, name="logs", version=0),
        callbacks=[ModelCheckpoint(folder / "saved", every_n_train_steps=2, save_last=True)],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(rows[:80], 4, shuffle=True), DataLoader(rows[80:], 4), ckpt_path="last")
    torch.save((model.state_dict(), trainer.optimizers[0].state_dict()["state"]), folder / "result.pt")


def start(folder, way, steps):
    context = multiprocessing.get_context("forkserver")
    sharding = ["torch.distributed.fsdp", "torch.distributed.checkpoint"]
    context.set_forkserver_preload(["torch", "torch._dynamo", *sharding, "fulmen.trainer.trainer", "fulmen.callbacks"])
    folder.mkdir(exist_ok=True)
    (folder / "steps").write_bytes(b"")
    (process := context.Process(target=job, args=(folder, way, steps))).start()
    return process


def partial_files(folder):
    return set((folder / "saved").glob(".*.partial"))


def steps_made(folder):
    return [int(step) for step in (folder / "steps").read_bytes().split()]


def kill_once(folder, way, chance):
    """Returns whether the kill cut a write short, and the step that the job had reached."""
    process, after_steps, aims_at_write = start(folder, way, -1), chance.randint(1, 4), chance.random() < 0.6
    while len(steps_made(folder)) < after_steps or (aims_at_write and not partial_files(folder)):
        assert process.is_alive(), "the job ended before it was killed"
        time.sleep(0.0005)
    time.sleep(chance.uniform(0, chance.choice([0.004, 0.02]) if aims_at_write else 0.05))
    os.killpg(process.pid, signal.SIGKILL)
    process.join()
    for file in folder.glob("pid*"):  # as a scheduler would, start again only when the ranks are gone
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(int(file.read_text())).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.002)
    return bool(partial_files(folder)), max(steps_made(folder))


def outcome(folder, way, steps):
    (process := start(folder, way, steps)).join()
    assert process.exitcode == 0
    with open(folder / "logs" / "version_0" / "metrics.csv") as file:
        rows = [{name: value for name, value in row.items() if value} for row in csv.DictReader(file)]
    # Shards have a random part in their names.
    files = sorted(
        str(path.relative_to(folder).with_stem("shard") if path.suffix == ".distcp" else path.relative_to(folder))
        for path in folder.rglob("*")
    )
    return torch.load(folder / "result.pt"), rows, files


def survive(way, kills, chance):
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as root:
        in_writes, reached = zip(*(kill_once(Path(root, "killed"), way, chance) for _ in range(kills)), strict=True)
        steps = max(reached) + 4
        killed, unbroken = (outcome(Path(root, name), way, steps) for name in ("killed", "unbroken"))
    torch.testing.assert_close(killed[0], unbroken[0], rtol=0, atol=0)
    assert killed[1] == unbroken[1], "the logs differ"
    assert killed[2] == unbroken[2], f"the files differ: {killed[2]} and {unbroken[2]}"
    print(
        f"{way}: {kills} kills in {steps} steps, {sum(in_writes)} inside a write: the same weights, optimizer state, "
        f"logs and files ({time.monotonic() - began:.0f} s)",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    args = parser.parse_args()
    chance = random.Random(args.seed)
    for place, way in enumerate(args.ways):
        if kills := len(range(place, args.kills, len(args.ways))):
            survive(way, kills, chance)


if __name__ == "__main__":
    main()
