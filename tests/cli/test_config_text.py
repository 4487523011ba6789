"""A config means the same in every locale, and a key that was left empty is named."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from cli_models import Data, Net

from fulmen.cli import LightningCLI

SCRIPT = """
import fulmen
from fulmen.cli import LightningCLI

class Noted(fulmen.LightningModule):
    def __init__(self, note: str = ""):
        super().__init__()
        self.note = note

for config in ("--config=run.yaml", "--model=model.yaml"):
    cli = LightningCLI(Noted, run=False, args=[config, "--trainer.callbacks+=LearningRateMonitor"])
    print(ascii(cli.model.note), type(cli.trainer.callbacks[0]).__name__)
"""


def test_utf8_in_the_c_locale_and_a_callback_that_the_script_never_imports():
    Path("run.yaml").write_bytes("model: {note: é}".encode())
    Path("model.yaml").write_bytes("note: é".encode())
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | plain, capture_output=True, text=True)
    assert result.stdout.splitlines() == [r"'\xe9' LearningRateMonitor"] * 2, result.stderr


def build(config, *classes):
    Path("run.yaml").write_text(config)
    return LightningCLI(*classes, args=["fit", "--config=run.yaml", "--trainer.max_steps=1"])


@pytest.mark.parametrize(
    ("config", "classes", "key"),
    [
        ("model:\n  note:\n", (Net, Data), "model.note"),
        ("data: {batch_size: }", (Net, Data), "data.batch_size"),
        ("model:\n  class_path: cli_models.Net\n  init_args:\n    note:  # later\n", (None, Data), "note"),
    ],
)
def test_a_key_without_a_value_is_named(config, classes, key, capsys):
    with pytest.raises(SystemExit):
        build(config, *classes)
    error = capsys.readouterr().err
    assert key in error and "has no value" in error


def test_none_is_taken_where_the_type_has_it_or_the_config_spells_it_out():
    cli = build("model:\n  activation:\n  note: null\ntrainer:\n  min_epochs:\n", Net, Data)
    assert (cli.model.hparams.activation, cli.model.hparams.note, cli.trainer.global_step) == (None, None, 1)
