"""An epoch's value counts each sample of its own loader once, whatever the batch looks like."""

from collections import OrderedDict

import pytest
import torch
from kit import OneWeight, batches, numbers, on_ranks, trainer
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryPrecision, BinaryRecall


class Sharing(OneWeight):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()
        self.doubled = 2 * SumMetric()

    def training_step(self, batch, batch_idx):
        self.mean(batch)
        self.log("train", self.mean, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.mean.update(batch)
        self.doubled.update(batch)
        self.log_dict({"mean": self.mean, "doubled": self.doubled})

    def on_validation_epoch_end(self):
        self.log("overall", self.mean.compute())


@pytest.mark.parametrize("make", [trainer, on_ranks])
def test_one_metric_for_several_loaders(make):
    first, second = make().validate(Sharing(), [numbers(0, 0, 0), numbers(8)], verbose=False)
    assert first == {"mean/dataloader_idx_0": 0, "doubled/dataloader_idx_0": 0, "overall": 2}
    assert second == {"mean/dataloader_idx_1": 8, "doubled/dataloader_idx_1": 16, "overall": 2}


def test_one_metric_for_training_and_validation():
    (fit := trainer(val_check_interval=2, max_epochs=2)).fit(Sharing(), batches(1, 2, 3, 6), batches(10, 20))
    assert (fit.callback_metrics["train"], fit.callback_metrics["mean"]) == (3, 15)


def test_a_validation_hook_reads_the_training_metric():
    class Reading(Sharing):
        def validation_step(self, batch, batch_idx):
            pass

    (fit := trainer(val_check_interval=2, num_sanity_val_steps=0)).fit(Reading(), batches(1, 2, 3, 6), batches(10))
    assert fit.callback_metrics["train"] == fit.callback_metrics["overall"] == 3


def test_a_collection_that_shares_its_state_for_several_loaders():
    class Scoring(OneWeight):
        def __init__(self):
            super().__init__()
            self.scores = MetricCollection({"precision": BinaryPrecision(), "recall": BinaryRecall()})

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.scores.update(batch[:, 0], batch[:, 1])
            self.log_dict(self.scores)

    loaders = [DataLoader(torch.tensor(rows)) for rows in ([[1, 1], [1, 0]], [[1, 1], [0, 1], [0, 1], [0, 1]])]
    results = trainer().validate(Scoring(), loaders, verbose=False)
    assert [list(result.values()) for result in results] == [[0.5, 1], [1, 0.25]]


COLLATES = {
    "time first": lambda values: (torch.zeros(5, len(values)), torch.tensor(values)),
    "only time first": lambda values: (torch.tensor(values).expand(5, -1),),
    "a table first": lambda values: (torch.zeros(7), torch.tensor(values)),
    "a list of images": lambda values: ([torch.full((5, 6, 7), value) for value in values],),
    "drops samples": lambda values: (torch.tensor([value for value in values if value >= 0]),),
}


class Streamed(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


@pytest.mark.parametrize(
    ("kind", "collate"),
    [(kind, name) for kind in (list, Streamed) for name in COLLATES if (kind, name) != (Streamed, "a list of images")],
)
def test_batches_weigh_by_their_samples(kind, collate):
    class Logging(OneWeight):
        def validation_step(self, batch, batch_idx):
            self.log("mean", batch[-1][0].mean())

        def training_step(self, batch, batch_idx):
            self.log("train", batch[-1][0].mean(), on_epoch=True)

    values, size = ([0.0, 0.0, 0.0, -1.0, 1.0], 4) if collate == "drops samples" else ([0.0, 0.0, 0.0, 1.0], 3)
    loader = DataLoader(kind(values), size, collate_fn=COLLATES[collate])
    (fit := trainer()).fit(Logging(), loader, loader)
    assert fit.callback_metrics["mean"] == fit.callback_metrics["train_epoch"] == 0.25


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_value_of_weight_zero_is_dropped(accelerator):
    class Masked(OneWeight):
        def validation_step(self, batch, batch_idx):
            if batch.is_cuda:
                torch.cuda.set_sync_debug_mode("error")
            try:
                count = (batch > 0).sum()
                self.log("mean", batch.sum() / count, batch_size=count)
            finally:
                if batch.is_cuda:
                    torch.cuda.set_sync_debug_mode("default")

    assert trainer(accelerator=accelerator, devices=1).validate(Masked(), batches(0, 2), verbose=False) == [{"mean": 2}]


def test_a_step_value_of_weight_zero_is_dropped_among_ranks():
    class Masked(OneWeight):
        def training_step(self, batch, batch_idx):
            self.log("mean", batch.sum() / (batch > 0).sum(), batch_size=(batch > 0).sum(), sync_dist=True)
            return super().training_step(batch, batch_idx)

    (fit := on_ranks()).fit(Masked(), numbers(0, 2))
    assert fit.callback_metrics["mean"] == 2


class FrozenConfig(OrderedDict):
    """As in diffusers, only `clear` is not forbidden."""

    def __init__(self, **values):
        for key, value in values.items():
            super().__setitem__(key, value)

    def _refuse(self, *args, **kwargs):
        raise TypeError("frozen")

    __setitem__ = __delitem__ = update = pop = setdefault = _refuse


def test_a_padding_batch_leaves_a_frozen_config_alone():
    class Configured(OneWeight):
        def setup(self, stage):
            self.config = FrozenConfig(channels=3, sizes=[8, 16])

        def validation_step(self, batch, batch_idx):
            self.log("mean", batch.mean())

        def on_validation_epoch_end(self):
            self.log("intact", self.config == {"channels": 3, "sizes": [8, 16]}, reduce_fx="min")

    assert on_ranks().validate(Configured(), numbers(1, 2, 6), verbose=False) == [{"mean": 3, "intact": 1}]
