import json
import logging
import pstats
from pathlib import Path

import pytest
import torch
from toolbox_kit import Model, rows, trainer, two_ranks

from fulmen.callbacks import LambdaCallback
from fulmen.errors import MisconfigurationException
from fulmen.profilers import AdvancedProfiler, PyTorchProfiler, SimpleProfiler


@pytest.mark.parametrize(
    ("slow", "advice"),
    [("data", "num_workers"), ("forward", "bf16-mixed"), ("hook", "[Callback]LambdaCallback.on_after_backward")],
)
def test_the_simple_profiler_names_what_would_help(slow, advice, monkeypatch, caplog):
    now = [0.0]
    monkeypatch.setattr("fulmen.trainer.profilers.simple.perf_counter", lambda: now[0])

    def spend(part):
        now[0] += 8 if part == slow else 1

    class Data:
        def __len__(self):
            return 2

        def __iter__(self):
            for batch in rows(8).split(4):
                spend("data")
                yield batch

    model = Model()
    model.setup = lambda stage: [spend(slow) for _ in range(9)]  # which does not count
    model.register_forward_hook(lambda *args: spend("forward"))
    hook = LambdaCallback(on_after_backward=lambda *args: spend("hook"))
    with caplog.at_level(logging.INFO):
        trainer(profiler="simple", callbacks=[hook], limit_val_batches=0, max_epochs=1).fit(model, Data())
    report = caplog.messages[-1]
    assert all(part in report for part in ("train_dataloader_next", "forward", "backward", "optimizer_step"))
    assert "80%" in report.splitlines()[-1] and advice in report.splitlines()[-1]


def test_inner_parts_count_once(monkeypatch):
    monkeypatch.setattr("fulmen.trainer.profilers.simple.perf_counter", iter([0, 1, 4, 4]).__next__)
    profiler = SimpleProfiler()
    with profiler.profile("outer"), profiler.profile("inner"):
        pass
    assert profiler.recorded_durations == {"inner": [3], "outer": [4]}
    assert "75.0%" in profiler.summary() and "25.0%" in profiler.summary()
    with pytest.raises(MisconfigurationException, match="has not started"):
        profiler.stop("outer")


def test_each_rank_writes_its_report():
    trainer(profiler=SimpleProfiler("reports", "time"), **two_ranks()).fit(Model())
    assert all("backward" in Path(f"reports/fit-time-{rank}.txt").read_text() for rank in range(2))


def test_the_advanced_profiler_shows_functions():
    trainer(profiler=AdvancedProfiler(".", "calls", dump_stats=True)).fit(Model())
    assert "mse_loss" in Path("fit-calls.txt").read_text()
    assert pstats.Stats("fit-calls-forward.prof").get_stats_profile().func_profiles["training_step"].ncalls == "8"


@pytest.mark.parametrize(
    ("options", "steps"), [({}, 5), ({"schedule": torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=1)}, 2)]
)
def test_the_pytorch_profiler_writes_a_trace(options, steps):
    trainer(profiler=PyTorchProfiler(".", "ops", row_limit=-1, **options)).fit(Model())
    (trace,) = Path().glob("*.pt.trace.json")
    names = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
    assert names.count("forward") == names.count("optimizer_step") == steps
    assert "[module]Linear" in names and "aten::addmm" in Path("fit-ops.txt").read_text()
    assert not torch.nn.modules.module._global_forward_hooks


def test_an_unknown_profiler():
    with pytest.raises(MisconfigurationException, match="Did you mean 'simple'"):
        trainer(profiler="simpel")
