"""The dtypes in which weights are gathered and gradients reduced, and the modes in which a step may use them."""

import pytest
import torch
from split_kit import Tuned, check_equal, in_ranks, make_batches, on, strategy_for, trainer_for
from split_kit import fit as fit_tuned
from split_kit import plain_loop as train_tuned
from strategy_kit import ROWS, Net, assert_same_weights, batches_for, fit, make_trainer, plain_loop, ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import fulmen as L
from fulmen.errors import MisconfigurationException
from fulmen.strategies import FSDPStrategy, ModelParallelStrategy


class Following(L.LightningModule):
    """A weight whose gradient is the batch, and a teacher that may move from 1 towards 2."""

    def __init__(self, moves_in=None):
        super().__init__()
        self.moves_in, self.weight = moves_in, nn.Parameter(torch.zeros(2))
        self.teacher = nn.Parameter(torch.ones(2), requires_grad=False)

    def training_step(self, batch, batch_idx):
        if self.moves_in == "step":
            self.teacher.data.mul_(0.999).add_(0.002)
        return (self.weight * batch).sum()

    def on_train_batch_end(self, *_):
        if self.moves_in == "hook":
            self.teacher.data.mul_(0.999).add_(0.002)

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], 1.0)


class Renormed(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 7, max_norm=0.5)

    def hidden(self, rows):
        return super().hidden(rows) + self.table(torch.arange(4, device=rows.device)).sum(0)


@on(2)
@ranks(2)
def test_half_types_round_neither_sums_nor_small_changes(accelerator):
    def train(model, strategy, steps):
        trainer = make_trainer(strategy, 2, precision="bf16-mixed", accelerator=accelerator)
        trainer.fit(model, [torch.tensor([(256.0, 1.0)[trainer.global_rank]])] * steps)
        return model

    assert train(Following(), "fsdp", 1).weight.tolist() == [-128.5, -128.5]
    with pytest.raises(MisconfigurationException, match=r"teacher was changed in place.*on_train_batch_end"):
        train(Following("step"), "fsdp", 20)
    for where, strategy in (("hook", "fsdp"), ("step", FSDPStrategy(mixed_precision=MixedPrecisionPolicy()))):
        assert train(Following(where), strategy, 20).teacher.tolist() == pytest.approx([2 - 0.999**20] * 2)
    expected = plain_loop(model := Renormed(), "bf16-mixed", rows=ROWS[:24])
    fit(model, "fsdp", 2, ROWS[:24], precision="bf16-mixed", accelerator=accelerator)
    assert_same_weights(model, expected, 1e-2)


@on(2)
@ranks(2)
def test_a_module_that_stays_sharded_keeps_to_its_precision(accelerator):
    for first, other in (("bf16-mixed", "32-true"), ("32-true", "bf16-true")):
        with torch.device("meta"):
            model = Net()
        trainer = fit(model, "fsdp", 2, ROWS[:12], precision=first, accelerator=accelerator)
        scores = trainer.test(model, batches_for(trainer), verbose=False)
        with pytest.raises(MisconfigurationException, match=r"still sharded.*precision.*load a checkpoint"):
            make_trainer("fsdp", 2, precision=other, accelerator=accelerator).test(model, batches_for(trainer))
        again = make_trainer("fsdp", 2, precision=first, accelerator=accelerator)
        assert again.test(model, batches_for(trainer), verbose=False) == scores


@on(2, long="cuda")
@in_ranks(2)
def test_a_split_model_is_gathered_as_under_fsdp(accelerator):
    def dtypes(strategy):
        model, seen = Tuned(), []
        model.lm.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.dtype))
        check_close(model, strategy, 2, accelerator)
        return set(seen[1:])  # the first is the plain loop's

    assert dtypes("fsdp") == dtypes("c") == {torch.bfloat16}
    assert dtypes(strategy_for("c", mixed_precision=MixedPrecisionPolicy())) == {torch.float32}
    with pytest.raises(MisconfigurationException, match="mixed_precision has no effect"):
        trainer_for(ModelParallelStrategy(1, 2, mixed_precision=MixedPrecisionPolicy()))


def check_close(model, strategy, devices, accelerator):
    """The update is that of a plain loop in float32, but for the rounding of bfloat16."""
    batches = make_batches(1)
    before, after = (
        nn.utils.parameters_to_vector(each.parameters()) for each in (model, train_tuned(model, batches)[0])
    )
    fit_tuned(model, strategy, devices, accelerator, batches, precision="bf16-mixed")
    assert (nn.utils.parameters_to_vector(model.parameters()) - after).norm() < 0.05 * (after - before).norm()


@pytest.mark.long
@in_ranks(4)
def test_with_two_dimensions():
    for name in ("td", "pd", "tc", "pc"):
        for family in ("qwen3", "gpt"):
            check_close(Tuned(family), name, 4, "cpu")


class RollingOut(Tuned):
    def loss(self, batch):
        with torch.inference_mode():
            chosen = self.lm(batch["input_ids"], use_cache=False).logits.argmax(-1)
        return super().loss({**batch, "input_ids": chosen.clone()})

    @torch.inference_mode()
    def on_train_start(self):
        self.lm(torch.ones(1, 8, dtype=torch.long, device=self.device), use_cache=False)


@on(2, long="cuda")
@in_ranks(2)
def test_a_rollout_in_inference_mode(accelerator):
    for name in ("fsdp", "t", "c"):
        check_equal(RollingOut(), name, 2, accelerator, batches=make_batches(2))
    with torch.inference_mode():
        assert torch.ones(1).is_inference()
