"""A script for tests with real processes. Each rank notes what it trains on, and how it ends: it takes key=value."""

import atexit
import os
import signal
import sys

import torch
from kit import OneWeight, trainer
from torch.utils.data import DataLoader

from fulmen.callbacks import ModelCheckpoint


def note(name, *values):
    with open(name, "a") as file:
        file.write("".join(f"{value}\n" for value in values))


class Noting(OneWeight):
    def __init__(self, event):
        super().__init__()
        self.event = event

    def on_train_start(self):
        note("started", f"{self.global_rank} of {self.trainer.world_size} on {self.device} at {self.global_step}")

    def training_step(self, batch, batch_idx):
        if self.global_step == 3 and not self.trainer.ckpt_path:
            if os.environ.get("LOSES_NODE"):
                os.kill(os.getppid(), signal.SIGKILL)  # this worker's agent
                os._exit(1)
            if (self.event, self.global_rank) == ("die", 1):
                os._exit(1)
            if (self.event, self.global_rank) == ("raise", 0):
                raise ArithmeticError
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        note("seen", *batch.long().tolist())


def main(event="", num_nodes=1, **flags):
    atexit.register(lambda: note("group at exit", torch.distributed.is_initialized()))
    run = trainer(callbacks=[ModelCheckpoint("saved", every_n_train_steps=1)], num_nodes=int(num_nodes), **flags)
    try:
        run.fit(Noting(event), DataLoader(torch.arange(24.0), 2, shuffle=True), ckpt_path="last")
    except ArithmeticError:
        sys.exit(7)
    return run


if __name__ == "__main__":
    main(**dict(argument.split("=") for argument in sys.argv[1:]))
