"""Each warning about a doubtful run, and the correct programs next to it that must get none."""

import warnings

import pytest
import torch
from toolbox_kit import Model, trainer
from torch import nn

import fulmen
from fulmen.errors import MisconfigurationException, PossibleUserWarning
from fulmen.loggers import CSVLogger


def doubts(model, **flags):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(**flags).fit(model() if isinstance(model, type) else model)
    return " ".join(str(each.message) for each in caught if each.category is PossibleUserWarning)


def test_a_trained_module_in_evaluation_mode(monkeypatch):
    model = Model(batch_norm=True)
    model.backbone[1].eval()
    model.backbone[2].eval()
    assert not doubts(model)
    model.backbone.eval()
    assert "evaluation mode, so without dropout: Model.backbone." in doubts(model)
    with monkeypatch.context() as patch:
        patch.setenv("POSSIBLE_USER_WARNINGS", "off")
        assert not doubts(model)
    model.backbone.requires_grad_(False)
    assert not doubts(model)


def test_a_hook_may_still_switch_to_training():
    class Switching(Model):
        def on_train_epoch_start(self):
            self.train()

    assert not doubts(Switching().eval())


@pytest.mark.parametrize(("steps", "interval", "warns"), [(8, "epoch", True), (8, "step", False), (2, "epoch", False)])
def test_one_cycle_by_epoch(steps, interval, warns):
    class Cycling(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
            return [optimizer], [{"scheduler": cycle, "interval": interval}]

    assert ("OneCycleLR" in doubts(Cycling)) == warns


def test_one_cycle_over_the_runs_steps_needs_its_interval():
    class Cycling(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)]

    with pytest.raises(MisconfigurationException, match="OneCycleLR has 8 steps"):
        doubts(Cycling)
    assert "OneCycleLR" in doubts(Cycling, max_epochs=1)
    assert not doubts(Cycling, max_epochs=8, limit_train_batches=1)


def test_a_run_too_short_to_log_a_step():
    assert "8 steps, and log_every_n_steps is 9" in doubts(Model, logger=CSVLogger("."), log_every_n_steps=9)
    assert not doubts(Model, logger=CSVLogger("."), log_every_n_steps=8)
    assert not doubts(Model, logger=CSVLogger("."), fast_dev_run=True)


def test_a_module_among_the_hyperparameters():
    class Holder(fulmen.LightningModule):
        def __init__(self, part, ignore=None):
            super().__init__()
            self.save_hyperparameters(ignore=ignore)

    with pytest.warns(PossibleUserWarning, match=r"ignore=\['part'\]"):
        Holder(nn.Linear(1, 1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Holder(nn.Linear(1, 1), "part")
        Holder(nn.MSELoss())


@pytest.mark.gpu
def test_a_gpu_that_is_not_used():
    assert "There is a GPU" in doubts(Model, accelerator="cpu")
    assert not doubts(Model, accelerator="auto", devices=1)
