"""The `fulmen` command."""

import subprocess
import sys
from pathlib import Path

import kit
import pytest
import torch
from kit import Regression, assert_same_weights, on_ranks, trainer

from fulmen.commands.curves import read_runs
from fulmen.commands.main import main
from fulmen.loggers import CSVLogger, TensorBoardLogger
from fulmen.strategies import FSDPStrategy, StrategyRegistry

CONFIG = "model: {class_path: kit.Regression, init_args: {width: 3}}\ntrainer: {max_epochs: 1, accelerator: cpu}\n"


@pytest.fixture(autouse=True)
def _keep_the_real_lightning(monkeypatch):
    monkeypatch.setattr("fulmen.compat.finder.install", lambda: None)


@pytest.mark.long
def test_a_config_may_name_a_module_that_imports_lightning():
    Path("project.py").write_text(Path(kit.__file__).read_text().replace("import fulmen as L", "import lightning as L"))
    Path("run.yaml").write_text(CONFIG.replace("kit.", "project."))
    result = subprocess.run([sys.executable, "-m", "fulmen", "fit", "-c", "run.yaml"], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "fulmen" in torch.load(next(Path().rglob("*.ckpt")))


def test_help_answers_without_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fulmen", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert all(name in result.stdout for name in ("fit", "run", "inspect", "plot", "doctor"))
    assert "torch" not in result.stderr


def test_fit_then_validate_from_a_config(capsys):
    Path("run.yaml").write_text(CONFIG)
    assert main(["fit", "--config", "run.yaml", "--model.lr=1e-3"]) == 0
    (checkpoint,) = Path().rglob("*.ckpt")
    assert torch.load(checkpoint)["hyper_parameters"] == {"width": 3, "lr": 0.001}

    assert main(["validate", "--config", "lightning_logs/version_0/config.yaml", f"--ckpt_path={checkpoint}"]) == 0
    assert "val " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "--config=run.yaml", "--trainer.strategy=fsdpp"], "Did you mean 'fsdp'"),
        (["test", "--config=run.yaml"], "test_step"),
        (["inspect", "absent.ckpt"], "absent.ckpt"),
        (["inspect", "run.yaml"], "not a checkpoint"),
        (["plot", "."], "holds no logged values"),
        (["plot", ".", "-o", "curves.txt"], ".png"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_code_2(arguments, message, capsys):
    Path("run.yaml").write_text(CONFIG)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_inspect_and_consolidate(capsys):
    strategy = FSDPStrategy(state_dict_type="sharded", start_method="fork")
    (run := on_ranks(strategy=strategy, enable_checkpointing=True)).fit(model := Regression())
    folder = run.checkpoint_callback.best_model_path

    assert (main(["consolidate", folder, "one.ckpt"]), main(["inspect", folder]), main(["inspect", "one.ckpt"])) == (
        0,
        0,
        0,
    )
    output = capsys.readouterr().out
    assert "2 shards" in output and "one file" in output and output.count("49 float32 values") == 2
    assert_same_weights(Regression.load_from_checkpoint("one.ckpt"), model)


def test_strategies_lists_the_registry(capsys):
    main(["strategies"])
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert listed.keys() == {"auto", *StrategyRegistry}
    assert listed["fsdp"] == StrategyRegistry["fsdp"]["description"]


@pytest.mark.long
def test_doctor_runs_a_collective(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert torch.__version__ in output and "gloo" in output and "summed 1 and 2 to 3" in output


def test_plot_draws_what_both_loggers_wrote(capsys):
    loggers = [CSVLogger("logs", "table"), TensorBoardLogger("logs", "board")]
    (run := trainer(max_epochs=2, log_every_n_steps=1, logger=loggers)).fit(Regression())

    runs = read_runs(["logs"])
    assert runs.keys() == {"table/version_0", "board/version_0"}
    for curves in runs.values():
        assert [step for step, _ in curves["loss"]] == list(range(8))
        assert curves["val"][-1] == pytest.approx((7, run.callback_metrics["val"].item()))
    assert main(["plot", "logs/table", "logs/board"]) == 0
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    assert main(["plot", "logs", "--metrics", "los"]) == 2
    assert "Did you mean 'loss'" in capsys.readouterr().err
