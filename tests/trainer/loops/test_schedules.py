"""Schedulers and early stopping act when they were asked to, and on each score once."""

import pytest
import torch
from kit import OneWeight, Validated, batches, trainer
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from fulmen.callbacks import EarlyStopping, ModelCheckpoint
from fulmen.errors import MisconfigurationException


def scheduler_steps(layout, **flags):
    class Scheduled(OneWeight):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return {"optimizer": optimizer, **layout(ExponentialLR(optimizer, 0.5))}

    (fit := trainer(max_epochs=4, **flags)).fit(Scheduled(), batches(1, 1, 1))
    return fit.lr_scheduler_configs[0].scheduler.last_epoch


def test_settings_beside_the_scheduler_count():
    assert scheduler_steps(lambda it: {"lr_scheduler": it, "interval": "step"}) == 12
    assert scheduler_steps(lambda it: {"lr_scheduler": {"scheduler": it}, "interval": "step", "frequency": 2}) == 6
    assert scheduler_steps(lambda it: {"lr_scheduler": {"scheduler": it, "interval": "epoch"}, "interval": "step"}) == 4


@pytest.mark.parametrize(("accumulate", "steps"), [(1, 3), (2, 2)])
def test_a_frequency_counts_optimizer_steps_across_epochs(accumulate, steps):
    def layout(scheduler):
        return {"lr_scheduler": {"scheduler": scheduler, "interval": "step", "frequency": 4}}

    assert scheduler_steps(layout, accumulate_grad_batches=accumulate) == steps


@pytest.mark.parametrize(
    "layout",
    [
        lambda it: {"scheduler": it},
        lambda it: {"warmup": {"scheduler": it}},
        lambda it: {"lr_scheduler": {"scheduler": it, "intervall": "step"}},
    ],
)
def test_a_key_that_would_lose_the_schedule_is_an_error(layout):
    with pytest.raises(MisconfigurationException, match="has no effect"):
        scheduler_steps(layout)


class Improving(OneWeight):
    def on_train_epoch_end(self):
        if self.current_epoch % 3 == 0:
            self.log("score", 1 / (1 + self.current_epoch))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score", "strict": False}}


def test_a_score_is_judged_once_even_after_a_resume():
    def fit(ckpt_path=None):
        callbacks = [EarlyStopping("score", patience=1), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)]
        (result := trainer(max_epochs=8, callbacks=callbacks)).fit(Improving(), batches(1), ckpt_path=ckpt_path)
        plateau = result.lr_scheduler_configs[0].scheduler
        return result.current_epoch, result.optimizers[0].param_groups[0]["lr"], plateau.last_epoch

    assert fit() == fit("saved/epoch=3.ckpt") == fit("saved/epoch=4.ckpt") == (8, 1.0, 3)


def test_early_stopping_starts_over_for_another_run():
    stopping = EarlyStopping("val", patience=2)
    for score in (1, 5):
        (fit := trainer(max_epochs=9, callbacks=[stopping])).fit(Validated(), batches(1), batches(score))
        assert (fit.current_epoch, stopping.best_score) == (3, torch.tensor(score))
