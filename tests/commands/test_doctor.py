"""`fulmen doctor --strategies`."""

import multiprocessing
import re
import time

import pytest
import torch

from fulmen.commands import doctor_strategies
from fulmen.commands.doctor_strategies import CHECKS, Check, try_strategies
from fulmen.commands.main import main
from fulmen.plugins import TorchCheckpointIO


@pytest.fixture(autouse=True)
def _keep_the_tests_forkserver(monkeypatch):
    monkeypatch.setattr(multiprocessing, "set_forkserver_preload", lambda modules: None)


def results(output):
    rows = [re.split(r"\s{2,}", line) for line in output.partition("Result\n")[2].partition("\n\n")[0].splitlines()]
    return {row[0]: row[-1] for row in rows}


@pytest.mark.parametrize("gpus", [0, pytest.param(4, marks=[pytest.mark.gpu(count=4), pytest.mark.long])])
def test_each_strategy_is_right(gpus, capsys):
    if not gpus and torch.cuda.device_count():
        pytest.skip("the doctor takes the GPUs where there are any")
    assert main(["doctor", "--strategies"]) == 0
    found = results(capsys.readouterr().out)
    assert list(found) == [check.name for check in CHECKS]
    not_run = {name: result for name, result in found.items() if result != "right"}
    on_the_cpu = {
        "single_device, cuda_graph": "not run: needs a GPU",
        "tensor_parallel with fsdp": "not run: needs 4 GPUs",
        "pipeline_parallel with fsdp": "not run: needs 4 GPUs",
    }
    assert not_run == ({} if gpus else on_the_cpu)


class Stuck(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(600)


class Forgetful(TorchCheckpointIO):
    def load_checkpoint(self, *args, **kwargs):
        checkpoint = super().load_checkpoint(*args, **kwargs)
        checkpoint["optimizer_states"][0]["state"].clear()
        return checkpoint


def alone(name, **flags):
    return Check(name, "single_device", is_one_process=True, flags=flags)


def test_a_wrong_or_failed_row_does_not_stop_the_others(capsys):
    checks = [
        alone("other update", limit_train_batches=5),
        alone("other bits", plugins=[Forgetful()]),
        alone("error", precision="7-true"),
        alone("good"),
    ]
    assert not try_strategies(checks)
    output = capsys.readouterr().out
    assert list(results(output).values()) == ["WRONG", "WRONG", "FAILED", "right"]
    assert "7-true" in output and "Please send" in output


def test_a_hung_row_is_ended(capsys, monkeypatch):
    monkeypatch.setattr(doctor_strategies, "PATIENCE_SECONDS", 1)
    assert not try_strategies([alone("stuck", plugins=[Stuck()])])
    assert results(capsys.readouterr().out) == {"stuck": "HUNG"}
