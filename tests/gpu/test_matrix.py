"""Strategy x precision x checkpoint x kind of step x callbacks x loggers on GPUs, against one CPU process.

The short run has each value of each axis. FULMEN_FULL_MATRIX=1 runs many more of their combinations.
"""

import importlib.util
import inspect
import os
from pathlib import Path

import matrix_axes as axes
import pytest
import torch
from gpu_kit import in_new_process
from matrix_axes import Case, cases_of
from matrix_run import Model, run_case, run_cases
from strategy_kit import on_ranks

from fulmen import callbacks, loggers
from fulmen.plugins.precision import PRECISIONS

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.timeout(900 if axes.IS_FULL else 180)]


def check(cases, outcomes):
    problems = Path("problems.txt")
    found = problems.read_text().splitlines() if problems.exists() else []
    for case, outcome in zip(cases, outcomes, strict=True):
        expected, tolerance = run_case(case, on_gpus=False), axes.TOLERANCES[case.precision]
        moved = max((value - expected["weights"][name]).abs().max() for name, value in Model().state_dict().items())
        assert moved > 3 * tolerance, "training has to show above the tolerance"
        for name in expected:
            # Outputs and losses add up the errors of many weights.
            rtol, atol = (0, tolerance) if name in ("weights", "saved") else (10 * tolerance, 10 * tolerance)
            try:
                torch.testing.assert_close(outcome[name], expected[name], rtol=rtol, atol=atol, check_dtype=False)
            except AssertionError as error:
                found.append(f"{case}: {name}: {error}")
    assert not found, "\n".join(found)


def installed(cases):
    has_rich = importlib.util.find_spec("rich")
    return [case for case in cases if has_rich or "RichProgressBar" not in case.callbacks]


@pytest.mark.gpu
def test_one_gpu():
    cases = installed(cases_of("single_device"))
    check(cases, in_new_process(run_cases, cases))


@pytest.mark.long(but_for=["dp]"])
@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("strategy", ["dp", *axes.FORKING, *axes.SPAWNING])
def test_two_gpus_from_one_process(strategy):
    cases = installed(cases_of(strategy))
    check(cases, in_new_process(run_cases, cases))


@pytest.mark.long(but_for=["ddp", "parallel"])
@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("family", ["ddp", "fsdp", "parallel"])
def test_two_gpus_in_ranks(family):
    cases = installed(case for strategy in axes.IN_RANKS if family in strategy for case in cases_of(strategy))
    check(cases, on_ranks(2, run_cases, cases))


@pytest.mark.long(but_for=["TensorBoard"])
@pytest.mark.gpu
@pytest.mark.parametrize("name", axes.LOGGERS)
def test_loggers(name, tmp_path):
    if not importlib.util.find_spec(package := axes.LOGGERS[name][0]):
        pytest.skip(f"needs {package}")
    os.environ.update(
        dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path)),
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_CONSOLE="off",
        WANDB_X_DISABLE_STATS="true",
        WANDB_X_DISABLE_META="true",
        WANDB_BASE_URL="http://127.0.0.1:9",
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_ALLOW_FILE_STORE="true",
        COMET_URL_OVERRIDE="http://127.0.0.1:9/",
        COMET_ERROR_TRACKING_ENABLE="false",
        DO_NOT_TRACK="1",
    )
    cases = [Case("single_device", checkpoint="weights", callbacks=("ModelCheckpoint",), loggers=(name,))]
    check(cases, in_new_process(run_cases, cases))


def test_the_matrix_has_all_that_is_shipped():
    cases = [case for strategy in axes.STRATEGIES for case in cases_of(strategy)]
    bases = {"Callback", "Checkpoint", "ProgressBar", "Logger", "DummyLogger"}
    shipped = {
        name
        for home, base in ((callbacks, callbacks.Callback), (loggers, loggers.Logger))
        for name in home.__all__
        if inspect.isclass(kind := getattr(home, name)) and issubclass(kind, base)
    }
    assert {name for case in cases for name in case.callbacks} | {"CSVLogger", *axes.LOGGERS} == shipped - bases
    assert {case.precision for case in cases} <= set(PRECISIONS) and len({case.precision for case in cases}) == 6
    assert {case.checkpoint for case in cases} == set(axes.CHECKPOINTS)
    assert {case.step for case in cases} == set(axes.STEPS)
