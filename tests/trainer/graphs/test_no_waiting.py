"""Between two logging steps the host does not wait for the device, with the progress bar and a logger on."""

import kit
import pytest
import torch
from graph_kit import Net
from strategy_kit import ranks
from torch.utils.data import DataLoader

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.loggers import CSVLogger
from fulmen.trainer.callbacks import paced_progress_bar

pytestmark = pytest.mark.gpu


class NoWaits(L.Callback):
    """Refuses waits from the first batch after the logging step 20 to the last one before 30, and its fetching."""

    batches = 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        is_refused = 20 <= trainer.global_step < 29
        torch.cuda.set_sync_debug_mode("error" if is_refused else "default")
        self.batches += is_refused

    def on_exception(self, trainer, module, exception):
        torch.cuda.set_sync_debug_mode("default")


class Logging(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True, on_epoch=True, sync_dist=True)
        self.log("most", batch.max(), reduce_fx="max", on_epoch=True)
        return {"loss": loss, "loss_weight": (batch[:, 0] > 0).sum() + 1}

    def train_dataloader(self):
        return DataLoader(kit.rows(512), 4, pin_memory=True)


def check(patch, kind=Logging, **flags):
    patch.setattr(paced_progress_bar, "_FILE_SECONDS", 0)  # so that the bar is due at every step
    guard = NoWaits()
    trainer = L.Trainer(
        accelerator="cuda",
        logger=CSVLogger("."),
        callbacks=[guard, ModelCheckpoint()],
        **{"devices": 1, "max_steps": 30, "log_every_n_steps": 10, "gradient_clip_val": 1.0, **flags},
    )
    trainer.fit(kind())
    assert guard.batches == 9 * trainer.accumulate_grad_batches and trainer.callback_metrics["loss"].isfinite()


@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("flags", [{}, {"precision": "bf16-mixed", "accumulate_grad_batches": 2}], ids=str)
def test_one_device(cuda_graph, flags, monkeypatch):
    check(monkeypatch, cuda_graph=cuda_graph, **flags)


def test_a_wait_would_be_seen(monkeypatch):
    class Reading(Logging):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            torch.stack([outputs["loss"]] * 2).tolist()

    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        check(monkeypatch, Reading)


@pytest.mark.gpu(count=2)
@ranks(2)
def test_two_ranks():
    for cuda_graph in (False, True):
        check(pytest.MonkeyPatch(), strategy="ddp", devices=2, cuda_graph=cuda_graph)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@ranks(1)
def test_one_rank_over_nccl(strategy):
    check(pytest.MonkeyPatch(), strategy=strategy)


@pytest.mark.gpu(count=2)
@ranks(2)
def test_step_values_that_stay_on_the_device_are_reduced_by_name():
    class Module(kit.OneWeight):
        def training_step(self, batch, batch_idx):
            self.log("mean", batch.mean(), sync_dist=True, batch_size=(batch > 0).sum())
            self.log("max", batch.max() if self.global_rank else 1.0, sync_dist=True, reduce_fx="max")
            if self.global_rank:
                self.log("lonely", batch.sum(), sync_dist=True)
            return {"loss": self(batch).mean(), "loss_weight": (batch > 0).sum() if self.global_rank else 1}

    trainer = kit.trainer(accelerator="cuda", strategy="ddp", devices=2)
    trainer.fit(module := Module(), DataLoader(kit.PerRank([2], [[4, 6, 8]]), None))
    assert trainer.callback_metrics == {"mean": 5.0, "max": 8.0, "lonely": 18.0}
    assert module.applied == 5.0
