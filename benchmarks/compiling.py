"""A small GPT on one CPU thread under `compile`, against a hand-written loop with and without `torch.compile`.

Each hand-written loop takes a step between any two of the Trainer's, so that all meet the same noise. Each figure is
the median over those turns. The Trainer keeps its progress bar and logger.
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time

import torch
from _workloads import WithLoss, language

import fulmen as L

GPT = language(vocabulary=256, width=128, layers=2, context=64, steps=300)
WARM_UP = 10


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = WithLoss(GPT.body())

    def training_step(self, batch, batch_idx):
        loss = self.net(*batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def step_by_hand(compiles):
    net = WithLoss(GPT.body())
    forward, optimizer = torch.compile(net) if compiles else net, torch.optim.AdamW(net.parameters(), 1e-4)

    def step(batch):
        loss = forward(*batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


class Turns:
    """The Trainer's batches. All that happens between two of them is the Trainer's step."""

    def __init__(self, steps, clock, **others):
        self.steps, self.clock, self.others = steps, clock, others
        self.seconds = {name: [] for name in ("Fulmen", *others)}

    def __len__(self):
        return WARM_UP + self.steps + 1

    def __iter__(self):
        for _ in range(len(self)):
            batch = GPT.batch()
            for name, step in self.others.items():
                start = self.clock()
                step(batch)
                self.seconds[name].append(self.clock() - start)
            start = self.clock()
            yield batch
            self.seconds["Fulmen"].append(self.clock() - start)

    def ratio(self, name, to):
        pairs = zip(self.seconds[name][WARM_UP:], self.seconds[to][WARM_UP:], strict=False)
        return statistics.median(own / other for own, other in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=GPT.steps)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, as on a busy machine")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    clock = time.process_time if args.cpu_time else time.perf_counter
    turns = Turns(args.steps, clock, eager=step_by_hand(False), compiled=step_by_hand(True))
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        L.Trainer(accelerator="cpu", max_epochs=1, compile=True, default_root_dir=root).fit(Module(), turns)
    for name, title in (("eager", "hand-written loop"), ("compiled", "hand-compiled loop"), ("Fulmen", "compile=True")):
        print(
            f"{title:20}{statistics.median(turns.seconds[name][WARM_UP:]) * 1e3:7.1f} ms a step"
            f"{turns.ratio(name, 'compiled'):7.3f} x compiled{turns.ratio(name, 'eager'):7.3f} x eager"
        )


if __name__ == "__main__":
    main()
