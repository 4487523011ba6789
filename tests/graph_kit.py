"""Running a module with and without `cuda_graph` on a GPU, and comparing the results."""

import warnings
from collections import Counter
from dataclasses import dataclass

import kit
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.accelerators import CUDAAccelerator
from fulmen.loggers import Logger


class CountingCUDA(CUDAAccelerator):
    """Counts captures and replays."""

    def __init__(self):
        self.counts = Counter()

    def graphs(self, device):
        graphs = super().graphs(device)
        capture = graphs.capture

        def counted_capture(function):
            replay = capture(function)
            self.counts["captures"] += 1
            return lambda: (self.counts.update(["replays"]), replay())

        graphs.capture = counted_capture
        return graphs


class Net(L.LightningModule):
    """Dropout, batch norm, a scheduler, validation and logs of both kinds."""

    rows = 72
    is_fused_by_hand = False

    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.2)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), self.dropout, nn.Linear(8, 1))
        self.scale = 1.0

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[:, :4]).float(), batch[:, 4:].float()) * self.scale

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), 0.01)

    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)

    def configure_optimizers(self):
        optimizer = self.optimizer()
        if self.is_fused_by_hand:
            optimizer = with_graph_kernels(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.scheduler(optimizer), "interval": "step"}}

    def train_dataloader(self):
        return DataLoader(kit.rows(self.rows), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(kit.rows(6), 4)


def with_graph_kernels(optimizer):
    """The same optimizer, fused and with its rate rounded to float32, by torch's own means."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        return optimizer
    groups = [{**group, "fused": True} for group in optimizer.param_groups]
    fused = type(optimizer)(groups, fused=True)

    def round_rates(stepped, *_):
        for group in stepped.param_groups:
            if isinstance(group["lr"], float):
                group["exact"], group["lr"] = group["lr"], float(np.float32(group["lr"]))
            if group.get("momentum"):  # or else a first step that the scaler skips leaves them unfilled
                for parameter in (each for each in group["params"] if each.grad is not None):
                    stepped.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))

    def restore_rates(stepped, *_):
        for group in stepped.param_groups:
            group["lr"] = group.pop("exact", group["lr"])

    fused.register_step_pre_hook(round_rates)
    fused.register_step_post_hook(restore_rates)
    return fused


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        of_the_machine = ("peak_memory_gb", "tokens_per_second")
        self.rows.append({name: each for name, each in metrics.items() if name not in of_the_machine} | {"step": step})


class Witness(L.Callback):
    """Keeps, without copying, what hooks are given, and checks the random state and gradients after each batch."""

    def __init__(self):
        self.outputs, self.gradients = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.outputs.append({name: getattr(each, "data", each) for name, each in outputs.items()})
        self.gradients.append([None if each.grad is None else each.grad.clone() for each in module.parameters()])


@dataclass
class Run:
    module: L.LightningModule
    trainer: L.Trainer
    results: dict
    counts: Counter
    warnings: list


def fit(kind=Net, callbacks=list, ckpt_path=None, fused=True, has_witness=True, accelerator=CountingCUDA, **flags):
    L.seed_everything(0, verbose=False)
    module, logger, witness, accelerator = kind(), Rows(), Witness(), accelerator()
    module.is_fused_by_hand = fused and not flags.get("cuda_graph")
    defaults = {"max_epochs": 2, "devices": 1, "log_every_n_steps": 1, "deterministic": "warn"}
    flags = {name: flag() if name == "strategy" else flag for name, flag in flags.items()}
    trainer = kit.trainer(
        accelerator=accelerator, logger=logger, callbacks=callbacks() + [witness] * has_witness, **{**defaults, **flags}
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, ckpt_path=ckpt_path)
    results = {
        "weights": module.state_dict(),
        "optimizer": trainer.optimizers[0].state_dict()["state"],
        "rates": [group["lr"] for group in trainer.optimizers[0].param_groups],
        "scaler": trainer.precision_plugin.state_dict(),
        "steps": trainer.global_step,
        "logs": logger.rows,
        "outputs": witness.outputs,
        "gradients": witness.gradients,
    }
    said = [str(each.message) for each in caught if "graph" in str(each.message)]
    return Run(module, trainer, results, accelerator.counts, said)


def assert_same(one, other):
    torch.testing.assert_close(one.results, other.results, rtol=0, atol=0, equal_nan=True)
    assert all(each.isfinite().all() for each in one.results["weights"].values())


def replayed_like_eager(kind=Net, least=8, **flags):
    """Check that a run under `cuda_graph=True` replays graphs and equals the eager one, bit for bit. Returns both."""
    graphed, eager = fit(kind, cuda_graph=True, **flags), fit(kind, **flags)
    assert_same(graphed, eager)
    assert graphed.counts["replays"] >= least
    return graphed, eager
