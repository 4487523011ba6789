"""Strategy, precision, accumulation and clipping, against torch alone and against Lightning's Fabric."""

import itertools
import math

import pytest
import torch
from breadth import IS_FULL
from fabric_kit import ON_RANKS, assert_close, both_accelerators, by_torch_alone, fabric_for, train
from strategy_kit import ranks

TOLERANCES = {"32-true": 1e-5, "64-true": 1e-6, "16-mixed": 2e-3, "bf16-mixed": 1e-2, "bf16-true": 3e-2}
CLIPS = (None, {"max_norm": 0.3}, {"clip_val": 0.05})


def check(name, devices, accelerator):
    cases = [*itertools.product(TOLERANCES, (1, 2), CLIPS)]
    cases += [("32-true", 3, {"max_norm": 0.3, "norm_type": kind}) for kind in (1, math.inf)]
    if name in ON_RANKS and not IS_FULL:
        cases = cases[ON_RANKS.index(name) :: 5]  # between them, the strategies have each case
    if accelerator != "cpu" and not IS_FULL:
        cases = cases[ON_RANKS.index(name) % 2 :: 2] if name in ON_RANKS else cases[1::5]
    for precision, accumulate, clip in cases:
        fabric = fabric_for(name, devices, accelerator, precision=precision)
        if scaler := getattr(fabric.strategy.precision, "scaler", None):
            scaler._init_scale = 256.0  # so that no step is skipped
        model, norms = train(fabric, accumulate, clip)
        expected, expected_norms = by_torch_alone(precision, clip)
        assert_close(model, expected, TOLERANCES[precision], f"{name} {precision} {accumulate} {clip}")
        found = [float(norm) for norm in norms if norm is not None]
        assert found == pytest.approx([float(each) for each in expected_norms], rel=10 * TOLERANCES[precision])


@both_accelerators
@pytest.mark.parametrize(("name", "devices"), [("auto", 1), ("dp", 2)])
def test_one_process_equals_a_plain_loop(name, devices, accelerator):
    check(name, devices, accelerator)


@pytest.mark.long(but_for=["cuda"])
@both_accelerators
@ranks(2)
def test_ranks_equal_a_plain_loop(accelerator):
    for name in ON_RANKS:
        check(name, 2, accelerator)


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "bf16-true", "16-true"])
def test_one_process_has_the_bits_of_lightnings_fabric(precision):
    import lightning

    for accumulate, clip in itertools.product((1, 2), CLIPS):
        theirs = lightning.Fabric(accelerator="cpu", devices=1, precision=precision)
        expected, expected_norms = train(theirs, accumulate, clip, lambda fabric, batch: batch)
        model, norms = train(fabric_for("auto", 1, precision=precision), accumulate, clip)
        assert_close(model, expected, 0)
        torch.testing.assert_close(norms, expected_norms, rtol=0, atol=0)
