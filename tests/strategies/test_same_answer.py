"""Strategy x precision x accumulation x clipping, against a plain torch loop on the same global batch."""

import itertools

import pytest
import torch
from breadth import IS_FULL
from strategy_kit import (
    ROWS,
    Net,
    assert_same_weights,
    batches_for,
    fit,
    make_trainer,
    model_for,
    on_ranks,
    plain_loop,
    ranks,
)
from torch.utils.data import DataLoader

CASES = [
    ("ddp", 3),
    ("ddp_sharded", 3),
    ("fsdp", 1),
    ("fsdp", 3),
    ("fsdp_cpu_offload", 2),
    ("fsdp_grad_op", 2),
    ("fsdp_no_shard", 2),
    ("fsdp_hybrid", 4),
    ("model_parallel", 4),
]
CLIPPING = [None, ("norm", 0.3), ("value", 0.05)]
# About two roundings of a weight near 1 in each type.
TOLERANCES = {"32-true": 1e-5, "16-mixed": 1e-3, "bf16-mixed": 8e-3, "bf16-true": 1.6e-2}


MATRIX = list(itertools.product(TOLERANCES, (1, 2), CLIPPING))
# Ranks take long over the whole matrix, so they do each precision, window and clipping in a few combinations.
SAMPLE = [MATRIX[index] for index in (1, 4, 5, 10, 14, 19)]
# FSDP's options share most of their code with `fsdp`.
OF_OPTIONS = [MATRIX[index] for index in (4, 10, 14)]


def check_matrix(name, devices):
    short = OF_OPTIONS if name.startswith("fsdp_") or devices == 1 else SAMPLE
    for precision, accumulate, clip in MATRIX if name == "dp" or IS_FULL else short:
        optimizer = "adamw" if precision == "32-true" and accumulate == 2 else "sgd"
        model, label = model_for(name, optimizer), f"{precision}, accumulating {accumulate}, clipping {clip}"
        expected = plain_loop(model, precision, accumulate, clip)
        flags = {"gradient_clip_algorithm": clip[0], "gradient_clip_val": clip[1]} if clip else {}
        trainer = make_trainer(name, devices, precision=precision, accumulate_grad_batches=accumulate, **flags)
        if precision == "16-mixed":
            scaler = trainer.precision_plugin.scaler
            scaler.load_state_dict({**scaler.state_dict(), "scale": 256.0})  # so that no step is skipped
        trainer.fit(model, batches_for(trainer))
        assert_same_weights(model, expected, TOLERANCES[precision], label)


def check_evaluation_and_second_fit(name, devices):
    model, rows = model_for(name), ROWS[:13]
    once, reference = plain_loop(model), model_for(name)
    reference.load_state_dict(once)
    trainer = fit(model, name, devices)

    (tested,) = trainer.test(model, DataLoader(rows, 2), verbose=False)
    assert tested["loss"] == pytest.approx(reference.loss(rows).item(), abs=1e-5)
    predicted = trainer.predict(model, DataLoader(rows, 2), gather_predictions=True)
    if trainer.is_global_zero:
        torch.testing.assert_close(torch.cat(predicted), reference(rows))

    fit(model, name, devices)
    assert_same_weights(model, plain_loop(reference))


def check_all(name, devices):
    check_matrix(name, devices)
    check_evaluation_and_second_fit(name, devices)


@pytest.mark.long(but_for=["ddp-3", "ddp_sharded-3", "fsdp-3", "fsdp_cpu_offload"])
@pytest.mark.parametrize(("name", "devices"), CASES)
def test_ranks_give_the_answer_of_one_process(name, devices):
    on_ranks(devices, check_all, name, devices)


@pytest.mark.filterwarnings("ignore:There is a validation_step")
def test_dp_gives_the_answer_of_one_device():
    check_all("dp", 5)  # parts of 3, 2, 3, 2 and 2 samples


@ranks(1)
def test_every_strategy_works_with_a_single_rank():
    expected = plain_loop(Net(), accumulate=2, clip=("norm", 0.5))
    for strategy in ("ddp", "ddp_find_unused_parameters_true", "ddp_sharded", "dp", "fsdp"):
        fit(model := Net(), strategy, 1, accumulate_grad_batches=2, gradient_clip_val=0.5)
        assert_same_weights(model, expected, label=strategy)
