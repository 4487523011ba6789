"""Good checkpoints stay, a run takes only its own, and each part of one goes back where it came from."""

import math
import os
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from kit import OneWeight, Regression, Validated, batches, seeded, trainer
from strategy_kit import ranks
from torch.optim.lr_scheduler import ExponentialLR, StepLR
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import fulmen as L
from fulmen.callbacks import ModelCheckpoint, WeightAveraging
from fulmen.errors import CheckpointError
from fulmen.loggers import CSVLogger
from fulmen.trainer.setup import identify
from fulmen.utils import storage


def applied_in(folder, **options):
    return {path.name: -torch.load(path, **options)["state_dict"]["w"].item() for path in Path(folder).glob("*.ckpt")}


# Weights that are not finite


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("saving", "kept"),
    [
        ({}, {"step=2.ckpt"}),
        ({"save_last": True, "save_top_k": 0}, {"last.ckpt"}),
        ({"save_last": "link", "monitor": "step", "mode": "max"}, {"last.ckpt", "step=2.ckpt"}),
    ],
)
def test_the_last_finite_checkpoint_stays_and_is_resumed(saving, kept, bad):
    def run(data):
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, **saving)
        trainer(callbacks=[saver]).fit(model := OneWeight(), data, ckpt_path="last")
        return model

    with pytest.warns(UserWarning, match="At step 4, w has NaN or infinite values"):
        run(batches(1, 1, 1, bad, 1, 1, 1, 1))
    files = applied_in("saved")
    assert not math.isfinite(files.pop("non-finite.ckpt"))
    assert files == dict.fromkeys(kept, 2)
    identify._latest_in_place.clear()  # as in a new process
    assert run(batches(*[1] * 8)).applied == 8


def test_an_exception_with_spoiled_weights_leaves_the_file_of_the_one_before():
    class Failing(OneWeight):
        def on_train_end(self):
            raise ArithmeticError

    for value in (1, 2, math.nan):
        with pytest.raises(ArithmeticError):
            trainer(callbacks=[L.callbacks.OnExceptionCheckpoint("saved", "failed")]).fit(Failing(), batches(value))
    files = applied_in("saved")
    assert files["failed.ckpt"] == 2 and math.isnan(files["non-finite-failed.ckpt"])


def test_a_mask_of_infinities_is_no_reason_to_stop_saving():
    model = OneWeight()
    model.transitions = torch.nn.Parameter(torch.tensor([0.0, -math.inf]))
    trainer(callbacks=[ModelCheckpoint("saved", "{step}", every_n_train_steps=1)]).fit(model, batches(1, 1, 1))
    assert applied_in("saved") == {"step=3.ckpt": 3}


@pytest.mark.gpu
def test_the_last_finite_checkpoint_stays_on_a_gpu():
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1)
    with pytest.warns(UserWarning, match="At step 2"):
        trainer(accelerator="cuda", devices=1, callbacks=[saver]).fit(OneWeight(), batches(1, math.nan, 1))
    assert applied_in("saved")["step=1.ckpt"] == 1


# Other runs' files


class Swept(OneWeight):
    def __init__(self, args):
        super().__init__()
        self.save_hyperparameters(args)

    def training_step(self, batch, batch_idx):
        self.hparams.steps_seen = self.global_step
        return super().training_step(batch, batch_idx) * self.hparams.scale


def test_last_does_not_take_another_experiments_checkpoint_from_its_own_folder():
    def job(scale, epochs, ckpt_path="last"):
        model = Swept(Namespace(scale=scale, max_epochs=epochs, resume=ckpt_path, master_port=1000 + epochs))
        model.hparams.steps_seen = 0
        trainer(max_epochs=epochs, callbacks=[ModelCheckpoint("saved")]).fit(model, batches(1), ckpt_path=ckpt_path)
        return model.applied

    job(1, 1)
    with pytest.raises(CheckpointError, match=r"its scale is 1, not 10.*pass its path"):
        job(10, 2)
    assert applied_in("saved") == {"epoch=0-step=1.ckpt": 1}
    job(10, 1, None)
    assert job(1, 2) == 2  # its own, though the other's is newer and its limit is another
    assert sorted(applied_in("saved").values()) == [2, 10]


class Settings:
    def __init__(self, width):
        self.width = width


def test_a_config_object_counts_by_its_attributes():
    def job(width, epochs):
        model = Swept({"scale": 1, "settings": Settings(width), "epochs": epochs, "activation": lambda x: x})
        saver = ModelCheckpoint("saved")
        trainer(max_epochs=epochs, callbacks=[saver]).fit(model, batches(1), ckpt_path="last", weights_only=False)
        return model.applied

    with pytest.warns(UserWarning, match="'activation' is left out"):
        job(1, 1)
    with pytest.raises(CheckpointError, match=r"its settings/width is 1, not 2"):
        job(2, 2)
    assert list(applied_in("saved", weights_only=False).values()) == [1]


def test_a_hyperparameter_that_training_changes_makes_no_other_experiment():
    def job(epochs):
        saver = ModelCheckpoint("saved")
        trainer(max_epochs=epochs, callbacks=[saver]).fit(model := Swept({"scale": 1}), batches(1, 1), ckpt_path="last")
        return model.applied

    assert [job(1), job(2)] == [2, 4]


@pytest.mark.parametrize("monitor", [None, "val"])
def test_a_callback_that_serves_two_trainers_keeps_the_files_of_both(monitor):
    saver = ModelCheckpoint("saved", "best", monitor, save_last=True)
    for value in (1, 10):
        trainer(callbacks=[saver]).fit(Validated(), batches(value), batches(1 / value))
    assert applied_in("saved") == {"best.ckpt": 1, "last.ckpt": 1, "best-v1.ckpt": 10, "last-v1.ckpt": 10}
    assert Path(saver.best_model_path).name == "best-v1.ckpt"


@pytest.mark.parametrize("ranking", [{}, {"monitor": "step", "mode": "max"}])
def test_a_subclass_decides_what_is_removed(ranking):
    class Keeping(ModelCheckpoint):
        def _should_remove_checkpoint(self, trainer, previous, current):
            return False

    trainer(max_epochs=3, callbacks=[Keeping("saved", **ranking)]).fit(OneWeight(), batches(1))
    assert sorted(applied_in("saved").values()) == [1, 2, 3]


@pytest.mark.parametrize("is_local", [True, False])
def test_loggers_that_are_asked_before_either_run_begins_get_a_version_each(is_local, tmp_path):
    root = str(tmp_path) if is_local else f"memory://{tmp_path.name}"
    loggers = [CSVLogger(root, "logs") for _ in range(2)]
    assert [logger.log_dir for logger in loggers] == [f"{root}/logs/version_{version}" for version in (0, 1)]
    for logger in reversed(loggers):
        trainer(logger=logger).fit(Regression())
    assert storage.names_in(f"{root}/logs") == ["version_0", "version_1"]
    assert CSVLogger(root, "logs").version == 2  # which is free again, as that logger is gone
    assert CSVLogger(root, "logs").version == 2


def test_scoring_last_in_an_empty_folder_is_an_error():
    with pytest.raises(ValueError, match="'last' found no checkpoint"):
        trainer(callbacks=[ModelCheckpoint("saved")]).validate(Validated(), batches(1), ckpt_path="last")


# Inside an accumulation window


class SavesInWindow(L.Callback):
    def __init__(self, after=2):
        self.after = after

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if trainer.fit_loop.progress.total_batches == self.after:
            trainer.save_checkpoint("window.ckpt")


class Powers(IterableDataset):
    def __iter__(self):
        return iter(2.0 ** torch.randperm(8))


WINDOW_DATA = {
    "list": lambda: batches(*(2.0 ** torch.arange(8)).tolist()),
    "shuffled": lambda: DataLoader(2.0 ** torch.arange(8), shuffle=True),
    "own generator": lambda: DataLoader(2.0 ** torch.arange(8), shuffle=True, generator=torch.Generator()),
    "stream": lambda: DataLoader(Powers()),
}


@pytest.mark.filterwarnings("ignore:This run cannot be exactly")
@pytest.mark.parametrize("failing_batch", [2, 7])
@pytest.mark.parametrize("data", WINDOW_DATA)
def test_after_an_exception_in_backward_the_window_starts_again(data, failing_batch):
    class Failing(OneWeight):
        def on_after_backward(self):
            if self.trainer.fit_loop.progress.total_batches == failing_batch:
                raise MemoryError

    with pytest.raises(MemoryError):
        saver = L.callbacks.OnExceptionCheckpoint(".", "failed")
        trainer(accumulate_grad_batches=4, callbacks=[saver]).fit(Failing(), WINDOW_DATA[data]())
    (run := trainer(accumulate_grad_batches=4)).fit(model := OneWeight(), WINDOW_DATA[data](), ckpt_path="failed.ckpt")
    assert (model.applied, run.global_step) == (255 / 4, 2)


@pytest.mark.filterwarnings("ignore:This run cannot be exactly")
def test_scaled_gradients_are_not_taken_for_unscaled_ones():
    data = batches(0.125, 0.25, 0.5, 0.125)
    trainer(accumulate_grad_batches=4, precision="16-mixed", callbacks=[SavesInWindow()]).fit(OneWeight(), data)
    trainer(accumulate_grad_batches=4).fit(model := OneWeight(), data, ckpt_path="window.ckpt")
    assert model.applied == 0.25


def test_a_window_that_can_neither_go_on_nor_start_again_is_refused():
    class Counting(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index]

        def state_dict(self):
            return {"kept": 1}

        def load_state_dict(self, state):
            pass

    def run(callbacks=(), ckpt_path=None, **flags):
        data = StatefulDataLoader(Counting(torch.ones(4) / 8))
        trainer(accumulate_grad_batches=4, callbacks=list(callbacks), **flags).fit(
            OneWeight(), data, ckpt_path=ckpt_path
        )

    run([SavesInWindow()], precision="16-mixed")
    with pytest.raises(CheckpointError, match=r"2 batches into an accumulation window.*loader's own state"):
        run(ckpt_path="window.ckpt")


class Halves(Regression):
    """Each rank takes its slice of the same global batches."""

    def train_dataloader(self):
        rows = torch.randn(16, 5, generator=torch.Generator().manual_seed(0))
        sampler = torch.utils.data.DistributedSampler(rows, self.trainer.world_size, self.global_rank, shuffle=False)
        return DataLoader(rows, 4 // self.trainer.world_size, sampler=sampler)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def window_run(strategy="auto", devices=1, ckpt_path=None, callbacks=()):
    flags = {"accumulate_grad_batches": 4, "limit_val_batches": 0, "callbacks": list(callbacks)}
    trainer(strategy=strategy, devices=devices, **flags).fit(model := seeded(Halves), ckpt_path=ckpt_path)
    return model.state_dict()


@ranks(2)
def check_windows_on_ranks(expected):
    torch.testing.assert_close(window_run("fsdp", 2, "window.ckpt"), expected)
    for writer, reader in [("ddp", "fsdp"), ("fsdp", "ddp")]:
        window_run(writer, 2, callbacks=[SavesInWindow()])
        torch.testing.assert_close(window_run(reader, 2, "window.ckpt"), expected)

    # Only one rank's shard is spoiled.
    class Spoiling(L.Callback):
        def on_train_batch_end(self, trainer, pl_module, *_):
            if trainer.global_step == 2 and trainer.global_rank == 1:
                pl_module.net[0].bias.detach().to_local().fill_(math.nan)

    callbacks = [Spoiling(), ModelCheckpoint("saved", "{step}", every_n_train_steps=1)]
    trainer(strategy="fsdp", devices=2, max_steps=2, limit_val_batches=0, callbacks=callbacks).fit(Halves())


@pytest.mark.filterwarnings("ignore:This run cannot be exactly")
def test_a_window_goes_on_under_another_strategy_and_number_of_ranks():
    expected = window_run(callbacks=[SavesInWindow()])
    check_windows_on_ranks(expected=expected)
    torch.testing.assert_close(window_run(ckpt_path="window.ckpt"), expected)
    assert sorted(os.listdir("saved")) == ["non-finite.ckpt", "step=1.ckpt"]


# Generators, optimizers, schedulers and averages


def test_a_modules_own_generator_goes_on():
    class Noisy(OneWeight):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(1)

        def forward(self, batch):
            return self.w * torch.rand((), generator=self.generator)

    trainer(callbacks=[ModelCheckpoint(".", "one")]).fit(Noisy(), batches(1))
    trainer(max_epochs=2, callbacks=[ModelCheckpoint(".")]).fit(model := Noisy(), batches(1), ckpt_path="one.ckpt")
    generator = torch.Generator().manual_seed(1)
    assert model.applied == sum(torch.rand((), generator=generator) for _ in range(2)).item()


class Scheduled(OneWeight):
    def __init__(self, *kinds):
        super().__init__()
        self.kinds = kinds

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [kind(optimizer) for kind in self.kinds]


def halving(optimizer):
    return ExponentialLR(optimizer, 0.5)


def stepping(optimizer):
    return StepLR(optimizer, 100, 0.1)


@pytest.mark.filterwarnings("ignore:.*holds the states of")
@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_steps": 3, "max_epochs": 2}])
@pytest.mark.parametrize("kinds", [(halving,), (halving, stepping)])
def test_each_scheduler_gets_its_own_state(kinds, limit):
    (first := trainer(**limit)).fit(Scheduled(stepping, halving), batches(1, 0))
    first.save_checkpoint("two.ckpt")
    trainer(max_epochs=3).fit(model := Scheduled(*kinds), batches(1, 0), ckpt_path="two.ckpt")
    assert model.applied == 1 + 0.5 + 0.25


def test_states_that_cannot_be_told_apart_are_refused():
    (first := trainer()).fit(Scheduled(halving, lambda optimizer: ExponentialLR(optimizer, 0.9)), batches(1))
    first.save_checkpoint("two.ckpt")
    with pytest.raises(CheckpointError, match="2 schedulers, and it is not clear"):
        trainer(max_epochs=2).fit(Scheduled(halving), batches(1), ckpt_path="two.ckpt")


@pytest.mark.filterwarnings("ignore:.*callbacks that this Trainer lacks")
def test_the_average_is_for_scoring_and_the_trained_weights_are_for_going_on():
    savers = [ModelCheckpoint(".", "whole"), ModelCheckpoint(".", "weights", "step", save_weights_only=True)]
    trainer(callbacks=[WeightAveraging(), *savers]).fit(OneWeight(), batches(1, 1, 1))
    assert applied_in(".") == {"whole.ckpt": 2, "weights.ckpt": 2}
    trainer(max_epochs=2).fit(model := OneWeight(), batches(1, 1, 1), ckpt_path="whole.ckpt")
    assert model.applied == 6
