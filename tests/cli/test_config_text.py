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


@pytest.mark.long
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


ALIASES = "model:\n  note: &text " + "x" * 10_000 + "\nlist: [" + ", ".join(["*text"] * 10_000) + "]\n"


@pytest.mark.parametrize("option", ["--config", "--trainer"])
@pytest.mark.parametrize(
    ("config", "words"),
    [
        (ALIASES, "1,000,000 characters"),
        ("max_epochs: " + "1" * 5000, "300 digits"),
        ("max_epochs: 0x" + "f" * 5000, "300 digits"),
        ("max_epochs: !!int many", "cannot be read"),
        ("? " + ".".join("a" * 1000) + "\n: 1", "50 levels"),
        (".".join("a" * 30) + ":\n  " + ".".join("b" * 30) + ": 1", "50 levels"),
        ("trainer:\n  max_epochs:\xa03\n  min_epochs: 1\n", "Line 2: it has a non-breaking space (U+00A0)"),
        ("trainer:\n  max_epochs:\xa03\n", "Line 2: it has a non-breaking space (U+00A0)"),
        ("trainer:\n\xa0\xa0max_epochs: 3\n", "Line 2: it has a non-breaking space (U+00A0)"),
    ],
    ids=range(9),
)
def test_a_config_beyond_the_limits_or_with_a_false_space_is_refused(config, words, option, capsys):
    Path("run.yaml").write_text(config, encoding="utf-8")
    with pytest.raises(SystemExit) as exit_info:
        LightningCLI(Net, Data, run=False, args=[f"{option}=run.yaml"])
    assert exit_info.value.code == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "word", ["--model." + ".".join("a" * 1000) + "=1", "--trainer.max_epochs=" + "1" * 5000], ids="ab"
)
def test_so_is_an_argument(word):
    with pytest.raises(SystemExit) as exit_info:
        LightningCLI(Net, Data, run=False, args=[word])
    assert exit_info.value.code == 2


def test_a_long_word_in_a_comment_and_a_french_title(monkeypatch):
    opened = []
    monkeypatch.setattr("builtins.open", lambda path, *a, real=open, **k: opened.append(path) or real(path, *a, **k))
    # Any pass over the text that is quadratic in a word's length would take an hour.
    Path("run.yaml").write_text(f"# {'x' * 900_000}\nmodel:\n  note: Titre:\xa0un essai\n", encoding="utf-8")
    cli = LightningCLI(Net, Data, run=False, args=["--config=run.yaml"])
    assert cli.model.hparams.note == "Titre:\xa0un essai"
    assert sum(str(path).endswith("run.yaml") for path in opened) == 1
