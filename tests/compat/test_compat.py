"""Lightning's import paths. What needs them installed runs in a process of its own, as they are for good."""

import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toolbox_kit import Model, trainer

import fulmen
from fulmen import compat
from fulmen.compat.modules import PATHS, Alias
from fulmen.compat.table import PYTORCH
from fulmen.errors import MisconfigurationException
from fulmen.trainer.setup.unused_overrides import NEVER_CALLED
from fulmen.utilities import grad_norm

RUN = [sys.executable, "-c", "import sys, fulmen.compat; sys.exit(fulmen.compat.run(sys.argv[1:]))"]
HERE = Path(__file__).parent


def test_a_lightning_program_runs_unchanged():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import sys; sys.is_customized = True")
    command = [*RUN, HERE / "lightning_program.py", "an argument"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": "site"}, capture_output=True, text=True)
    assert done.returncode == 7, done.stderr
    assert "Training is over" not in done.stderr  # the program has silenced Lightning's logger


def test_modules_and_usage(capsys):
    Path("tool.py").write_text(
        "import sys, lightning\nprint(lightning.__version__, sys.argv[1:], 'torch' in sys.modules)"
    )
    assert subprocess.check_output([*RUN, "-m", "tool", "--help"], text=True) == "2.6.6 ['--help'] False\n"
    assert [compat.run(argv) for argv in (["--help"], [], ["-m"], ["absent.py"])] == [0, 2, 2, 2]
    assert "there is no file absent.py" in capsys.readouterr().err


def test_nothing_is_redirected_unasked_or_too_late():
    assert importlib.import_module("lightning.pytorch").Trainer is not fulmen.Trainer
    with pytest.raises(MisconfigurationException, match="imported already"):
        compat.install()


def test_every_name_of_the_table_is_found_and_every_path_has_a_parent():
    for name, entry in PATHS.items():
        assert "." not in name or name.rpartition(".")[0] in PATHS
        alias = Alias("fulmen.alias", *entry)
        assert all(getattr(alias, each) is not None for each in alias._names())


@pytest.mark.parametrize("path", ["callbacks", "loggers", "profilers", "tuner", "accelerators", "strategies"])
def test_lightnings_public_classes_are_there_with_their_arguments(path):
    theirs, ours = importlib.import_module(f"lightning.pytorch.{path}"), Alias("fulmen.alias", path, PYTORCH[path])
    assert {name for name in getattr(theirs, "__all__", ["Tuner"]) if "Registry" not in name} <= set(ours.__all__)
    for name in set(getattr(fulmen, path).__all__) & set(dir(theirs)) - {"LambdaCallback"}:
        if path not in ("accelerators", "strategies"):
            expected, given = (list(inspect.signature(getattr(each, name)).parameters) for each in (theirs, ours))
            assert given == expected, name


def test_deep_paths_exist_under_fulmen():
    from fulmen.callbacks.early_stopping import EarlyStopping
    from fulmen.utilities.rank_zero import rank_zero_only

    assert EarlyStopping is fulmen.callbacks.EarlyStopping and rank_zero_only is fulmen.utilities.rank_zero_only


def test_an_override_that_is_never_called_is_told():
    class Saver(fulmen.callbacks.ModelCheckpoint):
        def _find_last_checkpoints(self, *args):
            return set()

    class Hooked(Model):
        def _call_batch_hook(self):
            pass

    with pytest.warns(UserWarning) as caught:
        trainer(callbacks=[Saver()], max_epochs=1).fit(Hooked())
    told = [str(each.message) for each in caught if "never calls" in str(each.message)]
    assert [message.split()[0] for message in told] == ["Hooked._call_batch_hook", "Saver._find_last_checkpoints"]

    class Scaling(Model):
        def _on_before_batch_transfer(self, batch):
            return 2 * batch

    with pytest.raises(fulmen.errors.NotInFulmenError, match="Override on_before_batch_transfer"):
        trainer(max_epochs=1).fit(Scaling())

    class Stateful(fulmen.plugins.Precision):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["scale"] = 2

    with pytest.raises(fulmen.errors.NotInFulmenError, match="Override state_dict"):
        trainer(max_epochs=1, plugins=Stateful()).fit(Model())


def test_the_table_of_such_methods_is_complete():
    import lightning.pytorch as theirs

    pairs = [
        (getattr(theirs.callbacks, name, None), getattr(fulmen.callbacks, name)) for name in fulmen.callbacks.__all__
    ]
    pairs += [(theirs.Trainer, fulmen.Trainer), (theirs.strategies.DDPStrategy, fulmen.strategies.DDPStrategy)]
    pairs += [
        (theirs.plugins.MixedPrecision, fulmen.plugins.MixedPrecision),
        (theirs.loggers.CSVLogger, fulmen.loggers.CSVLogger),
    ]
    for lightnings, ours in pairs:
        listed = " ".join(names for base in ours.__mro__ for names in NEVER_CALLED.get(base.__name__, {}).values())
        methods = {name for name, _ in inspect.getmembers(lightnings, inspect.isroutine) if "__" not in name}
        assert methods - set(dir(ours)) <= set(listed.split()), ours


def test_gradient_norms_are_lightnings():
    from lightning.pytorch.utilities import grad_norm as theirs

    trainer(max_epochs=1).fit(model := Model())
    for order in (2, "inf"):
        torch.testing.assert_close(grad_norm(model, order), theirs(model, order))
