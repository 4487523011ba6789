"""A run with a fault on one rank: `planted_fault.py FRONT_DOOR STRATEGY FAULT RANK [FLAGS]`."""

import ast
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
from torch import nn

import fulmen as L
from fulmen.distributed.stalls import watchdog
from fulmen.strategies import DDPStrategy

front_door, strategy, fault, faulty_rank, *rest = sys.argv[1:]
flags = {"accelerator": "cpu", "report_stall_after": 1, **ast.literal_eval(rest[0] if rest else "{}")}
if strategy == "impatient":
    strategy = DDPStrategy(timeout=timedelta(seconds=3))
if flags.pop("is_quick", True):
    watchdog.DEADLOCK_SECONDS = watchdog.SIGTERM_SECONDS = 1.5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 6)
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(6))

    def forward(self, x):
        return x + self.down(self.up(x).tanh()) + self.experts[0](x) + sum(each(x) for each in self.experts[1:])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block(), Block())

    def forward(self, x):
        return self.blocks(x)

    @torch.no_grad()
    def generate(self, x):
        return self(self(x))


def wait_for_the_test():
    Path("stalled").touch()
    while not Path("go on").exists():
        time.sleep(0.05)  # the late line


def misbehave(rank, net, device, barrier):
    x = torch.ones(2, 6, 6, device=device)
    if fault == "generates late":
        time.sleep(4 * (rank == int(faulty_rank)))
        net.generate(x)
    elif rank != int(faulty_rank):
        return
    elif fault == "sleeps":
        wait_for_the_test()
    elif fault == "generates":
        net.generate(x)
    elif fault == "calls":
        with torch.no_grad():
            net(x)
    elif fault == "waits alone":
        barrier()
    elif fault == "raises":
        raise KeyError("the planted one")
    else:
        os.kill(os.getpid(), {"dies": signal.SIGKILL, "is suspended": signal.SIGSTOP}[fault])


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1:
            misbehave(self.global_rank, self.net, self.device, self.trainer.strategy.barrier)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    batches = list(torch.randn(3, 2, 6, 6))
    if front_door == "Trainer":
        L.Trainer(strategy=strategy, max_epochs=1, barebones=True, **flags).fit(Module(), batches)
    else:
        fabric = L.Fabric(strategy=strategy, **flags)
        fabric.launch()
        model = fabric.setup(Net())
        for index, batch in enumerate(batches):
            if index == 1:
                misbehave(fabric.global_rank, model, fabric.device, fabric.barrier)
                fabric.all_reduce(torch.ones(1))
            fabric.backward(model(batch.to(fabric.device)).square().mean())
    print("The run has ended.", flush=True)
