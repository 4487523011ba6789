"""The update is the right one: accumulation, loss weights, skipped batches, scaling and clipping."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import OneWeight, PerRank, Regression, assert_same_weights, batches, on_ranks, rows, seeded, trainer
from torch.amp import GradScaler

from fulmen.errors import MisconfigurationException
from fulmen.plugins import MixedPrecision


class Weighted(OneWeight):
    def training_step(self, batch, batch_idx):
        return {"loss": self(batch).mean(), "loss_weight": batch.numel()}


class SkipsNegative(OneWeight):
    def training_step(self, batch, batch_idx):
        return None if batch.sum() < 0 else self(batch).mean()

    def on_train_end(self):
        self.replicas = self.all_gather(self.w.detach()).flatten().tolist()


@pytest.mark.parametrize("kind", [list, iter])
def test_a_short_last_window_is_averaged_over_its_own_length(kind):
    trainer(accumulate_grad_batches=4).fit(model := OneWeight(), kind(batches(0, 0, 0, 0, 1)))
    assert model.applied == 1.0


def test_loss_weight_over_micro_batches():
    trainer(accumulate_grad_batches=2).fit(model := Weighted(), batches([10], [0] * 9))
    assert model.applied == pytest.approx(1.0)


def test_loss_weight_over_ranks():
    on_ranks().fit(model := Weighted(), PerRank([[10]], [[0] * 9]))
    assert model.applied == pytest.approx(1.0)


@settings(max_examples=40)
@given(parts=st.lists(st.lists(st.integers(-9, 9), max_size=4), min_size=1, max_size=9), window=st.integers(1, 4))
def test_a_weighted_update_does_not_depend_on_how_the_batch_was_cut(parts, window):
    trainer(accumulate_grad_batches=window).fit(model := Weighted(), batches(*parts))

    joined = [
        [value for part in parts[start : start + window] for value in part] for start in range(0, len(parts), window)
    ]
    assert model.applied == pytest.approx(sum(sum(each) / len(each) for each in joined if each), abs=1e-4)


def test_a_skipped_batch_has_no_weight_in_its_window():
    trainer(accumulate_grad_batches=3).fit(model := SkipsNegative(), batches(2, -1, 4, -1, -1, -1))
    assert model.applied == pytest.approx(3.0)


@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_fork_find_unused_parameters_true"])
def test_a_rank_that_returns_none_has_no_weight_and_replicas_stay_equal(strategy):
    on_ranks(strategy=strategy).fit(model := SkipsNegative(), PerRank([2, -1, 1, -1], [-1, 4, 3, -1]))
    assert model.replicas == pytest.approx([-8.0, -8.0])


def test_the_scheduler_does_not_step_when_the_scaler_skips():
    class Scheduled(OneWeight):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 9), "interval": "step"}]

    inf = float("inf")
    (run := trainer(precision="16-mixed")).fit(model := Scheduled(), batches(1, inf, 1, inf, 1))

    assert run.lr_scheduler_configs[0].scheduler.last_epoch == 3
    assert model.applied == 3.0
    assert run.scaler.get_scale() == 2.0**14


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision_with_clipping_equals_a_plain_loop(precision, fused):
    class Model(Regression):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, fused=fused)

    data = list(rows(24).split(4))
    trainer(precision=precision, gradient_clip_val=0.1, limit_val_batches=0).fit(model := seeded(Model), data)

    plain = seeded(Model)
    optimizer, scaler = plain.configure_optimizers(), GradScaler("cpu", enabled=precision == "16-mixed")
    for batch in data:
        with torch.autocast("cpu", torch.float16 if precision == "16-mixed" else torch.bfloat16):
            loss = plain.loss(batch)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    assert_same_weights(model, plain)
    assert not torch.equal(model.net[0].weight, seeded(Model).net[0].weight)


@pytest.mark.parametrize(
    ("precision", "weights", "activations"),
    [
        (32, torch.float32, torch.float32),
        ("64", torch.float64, torch.float64),
        ("16-true", torch.float16, torch.float16),
        ("bf16-true", torch.bfloat16, torch.bfloat16),
        (16, torch.float32, torch.float16),
        ("bf16", torch.float32, torch.bfloat16),
    ],
)
def test_each_precision_has_its_dtypes(precision, weights, activations):
    predictions = trainer(precision=precision).predict(model := Regression())

    assert (model.dtype, model.net[0].weight.dtype, predictions[0].dtype) == (weights, weights, activations)
    assert torch.get_default_dtype() == torch.float32


def test_manual_optimization_unscales_before_it_clips():
    class Manual(OneWeight):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self(batch).mean())
            self.clip_gradients(self.optimizers(), 2.0, "value")
            self.optimizers().step()

    trainer(precision="16-mixed").fit(model := Manual(), batches(1, 5))
    assert model.applied == 3.0


def test_what_a_scaler_cannot_do_is_refused():
    class SecondOrder(OneWeight):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    with pytest.raises(MisconfigurationException, match="only '16-mixed' scales"):
        MixedPrecision("bf16-mixed", "cpu", GradScaler("cpu"))
    with pytest.raises(MisconfigurationException, match="LBFGS"):
        trainer(precision="16-mixed").fit(SecondOrder(), batches(1))
