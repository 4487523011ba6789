"""Between two logging steps the host does not wait for the device, with the progress bar and a logger on."""

import contextlib

import kit
import pytest
import torch
from graph_kit import PLACES, Net, accelerator_for
from strategy_kit import ranks
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.loggers import CSVLogger
from fulmen.trainer.callbacks import paced_progress_bar

_READS = {"item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__", "__format__", "__repr__"}


class RefusingReads(TorchFunctionMode):
    """What `set_sync_debug_mode` is on a GPU. The ranks' messages on the host are told by having a dimension."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert getattr(func, "__name__", None) not in _READS or args[0].ndim, f"{func} waits for the device"
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def refusing_cuda_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class NoWaits(L.Callback):
    """Refuses waits from the first batch after the logging step 20 to the last one before 30, and its fetching."""

    def __init__(self, place):
        self.refusing, self.stack, self.batches = refusing_cuda_waits if place == "cuda" else RefusingReads, None, 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 20 and not self.batches:
            self.stack = contextlib.ExitStack()
            self.stack.enter_context(self.refusing())
        if trainer.global_step == 29:
            self.stack.close()
        self.batches += 20 <= trainer.global_step < 29

    def on_exception(self, trainer, module, exception):
        if self.stack:
            self.stack.close()


class Logging(Net):
    def configure_optimizers(self):
        # On the CPU, the default AdamW reads its step count.
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, fused=True if self.device.type == "cpu" else None)
        return [optimizer], [{"scheduler": self.scheduler(optimizer), "interval": "step"}]

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True, on_epoch=True, sync_dist=True)
        self.log("most", batch.max(), reduce_fx="max", on_epoch=True)
        return {"loss": loss, "loss_weight": (batch[:, 0] > 0).sum() + 1}

    def train_dataloader(self):
        return DataLoader(kit.rows(512), 4, pin_memory=self.on_gpu)


def check(place, patch, **flags):
    patch.setattr(paced_progress_bar, "_FILE_SECONDS", 0)  # so that the bar is due at every step
    guard = NoWaits(place)
    trainer = L.Trainer(
        accelerator=accelerator_for(place, patch)(),
        logger=CSVLogger("."),
        callbacks=[guard, ModelCheckpoint()],
        enable_progress_bar=place == "cuda",  # on the CPU it rightly reads at once
        **{"devices": 1, "max_steps": 30, "log_every_n_steps": 10, "gradient_clip_val": 1.0, **flags},
    )
    trainer.fit(Logging())
    assert guard.batches == 9 * trainer.accumulate_grad_batches and trainer.callback_metrics["loss"].isfinite()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("flags", [{}, {"precision": "bf16-mixed", "accumulate_grad_batches": 2}], ids=str)
def test_one_device(place, cuda_graph, flags, monkeypatch):
    check(place, monkeypatch, cuda_graph=cuda_graph, **flags)


@ranks(2)
def test_two_ranks():
    check("recorded", pytest.MonkeyPatch(), strategy="ddp", devices=2)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@ranks(1)
def test_one_rank_over_nccl(strategy):
    check("cuda", pytest.MonkeyPatch(), strategy=strategy)


@ranks(2)
def test_step_values_that_stay_on_the_device_are_reduced_by_name():
    class Module(kit.OneWeight):
        def training_step(self, batch, batch_idx):
            self.log("mean", batch.mean(), sync_dist=True, batch_size=(batch > 0).sum())
            self.log("max", batch.max() if self.global_rank else 1.0, sync_dist=True, reduce_fx="max")
            if self.global_rank:
                self.log("lonely", batch.sum(), sync_dist=True)
            return {"loss": self(batch).mean(), "loss_weight": (batch > 0).sum() if self.global_rank else 1}

    trainer = kit.trainer(accelerator=accelerator_for("recorded", pytest.MonkeyPatch())(), strategy="ddp", devices=2)
    trainer.fit(module := Module(), DataLoader(kit.PerRank([2], [[4, 6, 8]]), None))
    assert trainer.callback_metrics == {"mean": 5.0, "max": 8.0, "lonely": 18.0}
    assert module.applied == 5.0
