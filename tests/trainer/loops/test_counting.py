"""What the loop counts: patience, steps between saves, schedulers' steps, and logged numbers."""

from pathlib import Path

import kit
import pytest
import torch
from torch import nn

import fulmen as L
from fulmen.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint


class Scored(kit.OneWeight):
    def __init__(self, *scores):
        super().__init__()
        self.scores = scores

    def on_train_epoch_end(self):
        self.log("score", float(self.scores[self.current_epoch]))


def stop_in_epoch(epoch):
    def stop(trainer, module):
        if trainer.current_epoch == epoch:
            trainer.should_stop = True

    return LambdaCallback(on_train_epoch_start=stop)


@pytest.mark.parametrize("make_trainer", [kit.trainer, kit.on_ranks])
@pytest.mark.parametrize(
    ("scores", "other_wish", "epochs"),
    [([5, 6, 4, 3, 2, 1, 0, -1], None, 8), ([5, 6, 7, 8], None, 4), ([5, 6, 4, 3], 1, 4), ([5, 6, 4, 3], 2, 4)],
)
def test_a_new_best_before_min_epochs_takes_back_only_early_stoppings_wish(make_trainer, scores, other_wish, epochs):
    callbacks = [EarlyStopping("score", patience=1), stop_in_epoch(other_wish)]
    (trainer := make_trainer(min_epochs=4, max_epochs=8, callbacks=callbacks)).fit(Scored(*scores), kit.numbers(1, 2))
    assert trainer.current_epoch == epochs


class ByHand(kit.Validated):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self(batch).mean())
        if batch_idx % 4 == 3:
            self.optimizers().step()
            self.optimizers().zero_grad()


def test_validation_keeps_the_gradients_that_manual_optimization_is_collecting():
    kit.trainer(val_check_interval=2).fit(model := ByHand(), kit.batches(1, 1, 1, 1), kit.batches(0))
    assert model.applied == 4


def test_a_save_for_each_three_steps_of_two_optimizers():
    class Module(kit.OneWeight):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [super(Module, self).configure_optimizers() for _ in range(2)]

    saver = ModelCheckpoint("saves", "{step}", every_n_train_steps=3, save_top_k=-1)
    kit.trainer(callbacks=[saver]).fit(Module(), kit.batches(*[1] * 6))
    assert {path.stem for path in Path("saves").glob("*.ckpt")} == {f"step={step}" for step in (4, 6, 10, 12)}


def test_a_layer_that_is_called_often_is_cast_once():
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.copies = nn.Linear(16, 16), set()

        def note(self, saved):
            if saved.shape == (16, 16):
                self.copies.add(saved.data_ptr())
            return saved

        def training_step(self, batch, batch_idx):
            with torch.autograd.graph.saved_tensors_hooks(self.note, lambda saved: saved):
                for _ in range(50):
                    batch = self.layer(batch)
            return batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    kit.trainer(precision="bf16-mixed").fit(model := Module(), [torch.ones(1, 16)])
    assert len(model.copies) == 1


def test_a_manual_step_computes_with_the_weights_that_it_has_just_changed():
    class Module(kit.Regression):
        automatic_optimization = False

        def training_step(self, rows, batch_idx):
            self(rows)
            nn.init.zeros_(self.net[2].weight), nn.init.ones_(self.net[2].bias)
            self.result = self(rows).detach()

    kit.trainer(precision="bf16-mixed", max_steps=-1, max_epochs=1).fit(model := Module())
    assert (model.result == 1).all()


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_large_count_keeps_its_digits(accelerator):
    class Module(kit.OneWeight):
        def training_step(self, batch, batch_idx):
            self.log("number", 123_456_789)
            self.log("tensor", torch.tensor(123_456_789, device=self.device), on_epoch=True, reduce_fx="sum")
            self.log("small", 3)

    (trainer := kit.trainer(accelerator=accelerator, devices=1)).fit(Module(), kit.batches(1, 1, 1))
    metrics = trainer.callback_metrics
    assert (metrics["number"].item(), metrics["tensor_epoch"].item()) == (123_456_789, 3 * 123_456_789)
    assert metrics["small"].dtype == torch.float32
