"""What has weight zero does not count. A GPU, whose weights the host does not read, gives the CPU's result."""

import copy

import pytest
import torch
from breadth import breadth
from gpu_kit import noting_waits
from kit import trainer
from strategy_kit import assert_same_weights, ranks
from torch import nn

import fulmen as L
from fulmen.callbacks import LambdaCallback
from fulmen.errors import MisconfigurationException

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.02, weight_decay=0.1),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.1),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, 0.01, weight_decay=0.1),
}


class Masked(L.LightningModule):
    def __init__(self, optimizer="adamw"):
        super().__init__()
        torch.manual_seed(0)
        self.optimizer, self.layer = optimizer, nn.Linear(3, 1)

    def training_step(self, batch, batch_idx=0):
        inputs, mask = batch
        losses = (self.layer(inputs).squeeze(1).float() - 1).square()
        return {"loss": (losses * mask).sum() / mask.sum(), "loss_weight": mask.sum()}

    def configure_optimizers(self):
        return OPTIMIZERS[self.optimizer](self.parameters())


class WithOwnUpdate(Masked):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure=closure)


def updates(*masks):
    inputs = torch.randn(len(masks), 4, 3, generator=torch.Generator().manual_seed(0))
    return list(zip(inputs, torch.tensor(masks, dtype=torch.float32), strict=True))


NOTHING = (0, 0, 0, 0)
UPDATES = updates(NOTHING, (0, 0, 1, 1), (1, 1, 0, 0), NOTHING, (1, 0, 1, 0), (0, 0, 0, 1))


def check(model, data=UPDATES, tolerance=1e-5, **flags):
    expected = copy.deepcopy(model)
    optimizer = expected.configure_optimizers()
    for batch in data:
        if batch[1].any():
            optimizer.zero_grad()
            expected.training_step(batch)["loss"].backward()
            optimizer.step()
    run = trainer(**flags)
    parts, rank = run.accumulate_grad_batches, run.global_rank
    batches = [(inputs.chunk(parts)[at], mask.chunk(parts)[at]) for inputs, mask in data for at in range(parts)]
    run.fit(model, [[rows[rank :: run.world_size] for rows in batch] for batch in batches])
    assert_same_weights(model, expected.state_dict(), tolerance, f"{model.optimizer} {flags}")


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_empty_batch_is_dropped_and_an_empty_window_takes_no_step(accelerator, optimizer):
    for flags in ({}, {"accumulate_grad_batches": 2}, {"micro_batch_size": 1}, {"gradient_clip_val": 1e3}):
        check(Masked(optimizer), accelerator=accelerator, devices=1, **flags)
    check(WithOwnUpdate(optimizer), accelerator=accelerator, devices=1, accumulate_grad_batches=2)
    scaled = L.plugins.MixedPrecision("16-mixed", accelerator, torch.amp.GradScaler(accelerator, init_scale=8))
    check(Masked(optimizer), tolerance=5e-3, accelerator=accelerator, devices=1, plugins=[scaled])


@pytest.mark.gpu(count=2)
@ranks(2)
def test_on_ranks():
    for name in breadth(("ddp", "fsdp"), ("ddp", "ddp_sharded", "fsdp", "fsdp_cpu_offload")):
        for accumulate in (1, 2):
            check(Masked(), accelerator="cuda", strategy=name, devices=2, accumulate_grad_batches=accumulate)
        check(Masked("sgd"), accelerator="cuda", strategy=name, devices=2)
        check(WithOwnUpdate(), accelerator="cuda", strategy=name, devices=2)


class TwoHeads(Masked):
    """Only a batch without weight uses the second."""

    def __init__(self):
        super().__init__()
        self.other = nn.Linear(3, 1)

    def training_step(self, batch, batch_idx=0):
        output = super().training_step(batch)
        if not batch[1].any():
            output["loss"] = output["loss"] + self.other(batch[0]).mean()
        return output


HALF_EMPTY = updates((0, 0, 1, 1), (1, 1, 0, 0), (1, 0, 1, 0), (0, 0, 0, 1))


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_parameter_that_only_empty_batches_use_stays(accelerator):
    for flags in ({"accumulate_grad_batches": 2}, {"accumulate_grad_batches": 4}, {"micro_batch_size": 1}):
        check(TwoHeads(), HALF_EMPTY, accelerator=accelerator, devices=1, **flags)


@pytest.mark.gpu(count=2)
@ranks(2)
def test_such_a_parameter_stays_on_ranks():
    for name in ("ddp_find_unused_parameters_true", "fsdp"):
        for accumulate in (1, 2):
            flags = {"strategy": name, "devices": 2, "accumulate_grad_batches": accumulate}
            check(TwoHeads(), HALF_EMPTY, accelerator="cuda", **flags)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_lbfgs_takes_no_step_on_an_empty_batch(accelerator):
    weights = []
    for batches in (UPDATES[:3], UPDATES[1:3]):
        model = Masked()
        model.configure_optimizers = lambda model=model: torch.optim.LBFGS(model.parameters(), max_iter=2)
        trainer(accelerator=accelerator, devices=1).fit(model, batches)
        weights.append(model.layer.weight)
    assert torch.equal(*weights) and not torch.equal(weights[0], Masked().layer.weight)


@pytest.mark.gpu(count=2)
def test_under_dp():
    check(Masked(), accelerator="cuda", strategy="dp", devices=2)
    check(TwoHeads(), HALF_EMPTY, accelerator="cuda", strategy="dp", devices=2, accumulate_grad_batches=2)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_the_host_does_not_wait(cuda_graph):
    late_waits = []
    with noting_waits() as waits:

        def note(run, *_):
            places = waits()
            late_waits.extend(places if run.global_step > 18 else [])

        flags = {"accelerator": "cuda", "devices": 1, "accumulate_grad_batches": 2, "cuda_graph": cuda_graph}
        check(Masked(), UPDATES * 4, callbacks=[LambdaCallback(on_train_batch_end=note)], **flags)
    assert late_waits == []


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("optimizer", ["adamw", "rmsprop"])
@pytest.mark.parametrize(("every", "last_step"), [(2, 2), (50, 4)])
def test_a_negative_weight_is_an_error_by_the_next_logging_step(accelerator, optimizer, every, last_step):
    model, run = Masked(optimizer), trainer(accelerator=accelerator, devices=1, log_every_n_steps=every)
    with pytest.raises(MisconfigurationException, match=r"loss_weight.*must be finite and at least 0"):
        run.fit(model, updates(*[(0, -1, 0, 0)] * 4))
    assert run.global_step <= last_step
    assert_same_weights(model, Masked().state_dict(), 0)


class Counting(Masked):
    samples = 0

    def training_step(self, batch, batch_idx=0):
        self.samples += len(batch[0])
        return super().training_step(batch)


@pytest.mark.gpu(count=2)
def test_dp_does_not_lose_a_count():
    with pytest.raises(MisconfigurationException, match=r"sets self\.samples.*use 'ddp'"):
        trainer(accelerator="cuda", strategy="dp", devices=2).fit(Counting(), UPDATES)
    trainer(strategy="dp", devices=2).fit(model := Counting(), UPDATES[:2])
    assert model.samples == 8
