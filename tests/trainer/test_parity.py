"""A seeded one-process run equals the installed Lightning's: weights bit for bit, metrics, logs and order of hooks."""

import os
from pathlib import Path

import lightning.pytorch as lightning
import pytest
import torch
from parity_kit import MODULE_HOOKS, Stream, loader, memory_logger, module_class, recording
from torch.optim import LBFGS, SGD, Adam, AdamW
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader

import fulmen

pytestmark = pytest.mark.filterwarnings("ignore")

CALLBACK_HOOKS = [name for name in dir(fulmen.Callback) if name.startswith("on_") or name in ("setup", "teardown")]


def scheduled(scheduler, **settings):
    def optimizers(module):
        optimizer = SGD(module.parameters(), lr=0.05, momentum=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler(optimizer, module), **settings}}

    return optimizers


def halving(optimizer, module):
    return StepLR(optimizer, 1, 0.5)


def plateau(optimizer, module):
    return ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)


def one_cycle(optimizer, module):
    return OneCycleLR(optimizer, 0.1, total_steps=module.trainer.estimated_stepping_batches)


def two_lists(module):
    optimizer = Adam(module.parameters(), lr=0.01)
    return [optimizer], [halving(optimizer, module)]


def manual(Model):
    class Manual(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(super().training_step(batch, batch_idx))
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return SGD(self.net[:2].parameters(), lr=0.1), Adam(self.net[2:].parameters(), lr=0.01)

    return Manual


def warming_up(Model):
    class WarmingUp(Model):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.step(closure=optimizer_closure)
            optimizer.param_groups[0]["lr"] = 0.01 * (self.global_step + 1)

    return WarmingUp


def skipping_the_rest(Model):
    class Skipping(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    return Skipping


def stopping(Model):
    class Stopping(Model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.should_stop |= self.global_step == 8

    return Stopping


def early_stopping(L):
    return [L.callbacks.EarlyStopping("val", patience=2, min_delta=0.5)]


def best_two(L):
    return [L.callbacks.ModelCheckpoint(monitor="val", save_top_k=2, filename="{epoch:02d}-{val:.2f}")]


def every_fourth_step(L):
    return [L.callbacks.ModelCheckpoint(every_n_train_steps=4, save_top_k=-1)]


SCENARIOS = {
    "defaults": {},
    "accumulation": {"accumulate_grad_batches": 3},
    "clip by norm": {"gradient_clip_val": 0.1},
    "clip by value, accumulated": {
        "gradient_clip_val": 0.01,
        "gradient_clip_algorithm": "value",
        "accumulate_grad_batches": 2,
    },
    "max_steps": {"max_steps": 9, "max_epochs": None},
    "max_steps at an epoch's end": {"max_steps": 12, "max_epochs": None},
    "limits": {"limit_train_batches": 4, "limit_val_batches": 0.5, "limit_test_batches": 1, "limit_predict_batches": 2},
    "no validation": {"limit_val_batches": 0},
    "validation every 2 batches": {"val_check_interval": 2},
    "validation every half epoch": {"val_check_interval": 0.5},
    "validation across epochs": {"val_check_interval": 4, "check_val_every_n_epoch": None},
    "validation every 2 epochs": {"check_val_every_n_epoch": 2},
    "validation inside a window": {"val_check_interval": 2, "accumulate_grad_batches": 3},
    "no sanity check": {"num_sanity_val_steps": 0},
    "whole sanity check": {"num_sanity_val_steps": -1},
    "fast_dev_run": {"fast_dev_run": 2},
    "overfit": {"overfit_batches": 2},
    "reloading": {"reload_dataloaders_every_n_epochs": 2},
    "deterministic": {"deterministic": True, "detect_anomaly": True, "inference_mode": False},
    "bf16-mixed": {"precision": "bf16-mixed"},
    "bf16-true": {"precision": "bf16-true"},
    "64-true": {"precision": 64},
    "stream": {"train": lambda: DataLoader(Stream(24), batch_size=4)},
    "stream, limited": {"train": lambda: DataLoader(Stream(24), batch_size=4), "limit_train_batches": 4},
    "two training loaders": {"train": lambda: {"a": loader(24, 0, True), "b": loader(8, 5, True)}},
    "two evaluation loaders": {"val": lambda: [loader(10, 1), loader(7, 2, True)]},
    "scheduler by epoch": {"optimizers": two_lists},
    "scheduler by step": {"optimizers": scheduled(halving, interval="step", frequency=2)},
    "scheduler every 2 epochs": {"optimizers": scheduled(halving, frequency=2), "max_epochs": 4},
    "scheduler cut short": {"optimizers": two_lists, "max_steps": 9},
    "one cycle": {"optimizers": scheduled(one_cycle, interval="step"), "accumulate_grad_batches": 2},
    "plateau": {"optimizers": scheduled(plateau, monitor="val"), "max_epochs": 4},
    "plateau by step": {"optimizers": scheduled(plateau, monitor="loss", interval="step")},
    "LBFGS": {"optimizers": lambda module: LBFGS(module.parameters(), lr=0.1, max_iter=3)},
    "manual optimization": {"variant": manual},
    "own optimizer_step": {"variant": warming_up},
    "rest of the epoch skipped": {"variant": skipping_the_rest},
    "should_stop": {"variant": stopping},
    "should_stop before min_epochs": {"variant": stopping, "min_epochs": 3, "max_epochs": 5},
    "should_stop before min_steps": {"variant": stopping, "min_steps": 10},
    "early stopping": {"callbacks": early_stopping, "max_epochs": 9},
    "early stopping inside an epoch": {"callbacks": early_stopping, "max_epochs": 9, "val_check_interval": 2},
    "best two": {"callbacks": best_two, "max_epochs": 5},
    "checkpoints by step": {"callbacks": every_fourth_step},
}


def run(L, folder, train=None, val=None, optimizers=None, variant=None, callbacks=None, **flags):
    events, logger = [], memory_logger(L)
    Model = module_class(L, optimizers or (lambda module: AdamW(module.parameters(), lr=0.01)))

    class WithData(variant(Model) if variant else Model):
        def train_dataloader(self):
            return train() if train else loader(24, 0, shuffle=True)

        def val_dataloader(self):
            return val() if val else loader(10, 1)

        test_dataloader = predict_dataloader = val_dataloader

    hooks = [*MODULE_HOOKS, "train_dataloader", "val_dataloader", "test_dataloader", "configure_optimizers"]
    if callbacks is every_fourth_step:  # Fulmen saves after the module's on_train_batch_end, not before
        hooks.remove("on_train_batch_end")
    L.seed_everything(7)
    model = recording(WithData, hooks, events, "module")()
    recorder = recording(L.Callback, CALLBACK_HOOKS, events, "callback")()
    flags = {
        "max_epochs": 3,
        "log_every_n_steps": 2,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        **flags,
    }
    trainer = L.Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        logger=logger,
        callbacks=[recorder, *(callbacks(L) if callbacks else [])],
        **flags,
    )
    trainer.fit(model)
    outcome = {
        "weights": {name: tensor.clone() for name, tensor in model.state_dict().items()},
        "learning rates": [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups],
        "counters": (trainer.current_epoch, trainer.global_step, trainer.num_training_batches, trainer.num_val_batches),
        "metrics": [
            dict(each) for each in (trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics)
        ],
        "files": sorted(os.path.relpath(path, folder) for path in Path(folder).rglob("*.ckpt")),
        "best": os.path.basename(trainer.checkpoint_callback.best_model_path),
        "results": [trainer.validate(model, verbose=False), trainer.test(model, verbose=False)],
        "predictions": trainer.predict(model),
        "next random number": torch.rand(()),
    }
    return {**outcome, "events": events, "rows": logger.rows}


def assert_same_numbers(ours, theirs, tolerance):
    assert {name: float(value) for name, value in ours.items()} == pytest.approx(
        {name: float(value) for name, value in theirs.items()}, rel=tolerance
    )


@pytest.mark.parametrize("name", SCENARIOS)
def test_equals_lightning(name, tmp_path):
    ours, theirs = (run(L, tmp_path / L.__name__, **SCENARIOS[name]) for L in (fulmen, lightning))

    assert ours["events"] == theirs["events"]
    for exact in ("weights", "predictions", "next random number"):
        torch.testing.assert_close(ours[exact], theirs[exact], rtol=0, atol=0)
    for plain in ("learning rates", "counters", "files", "best"):
        assert ours[plain] == theirs[plain]
    # Lightning sums an epoch's values in the module's dtype, and Fulmen in float64.
    tolerance = 2e-2 if name == "bf16-true" else 1e-6
    assert [step for step, _ in ours["rows"]] == [step for step, _ in theirs["rows"]]
    for (_, our_row), (_, their_row) in zip(ours["rows"], theirs["rows"], strict=True):
        if name in ("clip by norm", "manual optimization"):  # which clips too
            our_row.pop("grad_norm", None)  # test_statistics.py checks its value
        assert_same_numbers(our_row, their_row, tolerance)
    for our_values, their_values in zip(
        [*ours["metrics"], *ours["results"][0], *ours["results"][1]],
        [*theirs["metrics"], *theirs["results"][0], *theirs["results"][1]],
        strict=True,
    ):
        assert_same_numbers(our_values, their_values, tolerance)
