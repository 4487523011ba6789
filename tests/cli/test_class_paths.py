"""The class paths in saved configs, and stored files that name a class which has moved since."""

import functools
import http.server
import io
import pickle
import pkgutil
import threading
import zipfile
from pathlib import Path

import kit
import pytest
import torch
import yaml
from cli_models import Data, Net, Scheduled

import fulmen as L
from fulmen.cli import LightningCLI, ReduceLROnPlateau
from fulmen.cli.public_paths import with_public_paths
from fulmen.compat import Unpickler
from fulmen.plugins import AsyncCheckpointIO, TorchCheckpointIO
from fulmen.trainer.state.states import TrainerFn
from fulmen.utils.instantiation import class_paths
from fulmen.utils.moved_classes import MOVED_CLASSES, migrate_text

DEFAULTS = {"max_epochs": 1, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
PICKLED_BY_FIRST_RELEASE = Path(kit.__file__).parent / "formats/moved-classes.pickle"
OLD_CONFIG = """
trainer:
  logger: {class_path: fulmen.trainer.loggers.csv.CSVLogger, init_args: {save_dir: logs}}
  callbacks: [{class_path: fulmen.trainer.callbacks.timer.Timer}]
  plugins: [{class_path: fulmen.plugins.checkpoint_io.AsyncCheckpointIO}]
  profiler: {class_path: fulmen.trainer.profilers.simple.SimpleProfiler}
"""
PUBLIC_PATHS = {
    "fulmen.loggers.CSVLogger",
    "fulmen.callbacks.Timer",
    "fulmen.plugins.AsyncCheckpointIO",
    "fulmen.profilers.SimpleProfiler",
}


def cli(*args, model=Net, **options):
    return LightningCLI(model, Data, args=list(args), trainer_defaults=DEFAULTS, **options)


def paths_in(text):
    return set(class_paths(yaml.safe_load(text)))


def save_with_old_path(contents, path, old):
    """As `torch.save` wrote it when the class was at `old`."""
    kind = pkgutil.resolve_name(MOVED_CLASSES[old])
    now = f"{kind.__module__}\n{kind.__name__}\n".encode()
    then = "{}\n{}\n".format(*old.rsplit(".", 1)).encode()
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(now, then))
    assert old in torch.serialization.get_unsafe_globals_in_checkpoint(path)


@pytest.mark.parametrize("old", MOVED_CLASSES)
def test_each_row_leads_from_a_path_that_is_gone_to_its_class(old):
    with pytest.raises((ImportError, AttributeError)):
        pkgutil.resolve_name(old)
    assert pkgutil.resolve_name(MOVED_CLASSES[old]).__name__ == old.rpartition(".")[2]


def test_only_whole_paths_are_migrated():
    text = "a: my.fulmen.trainer.loggers.csv.CSVLogger\nb: fulmen.trainer.loggers.csv.CSVLogger2"
    assert migrate_text(text) == text


def test_objects_that_the_first_release_pickled_serve_a_run():
    with PICKLED_BY_FIRST_RELEASE.open("rb") as file:
        stored = Unpickler(file).load()
    assert stored["stage"] is TrainerFn.FITTING
    assert [batch for batch, *_ in stored["loader"]] == [[1, 3], [2, 3]]

    callbacks = [stored["finder"], stored["monitor"]]
    trainer = L.Trainer(logger=stored["logger"], callbacks=callbacks, plugins=stored["io"], **DEFAULTS)
    trainer.fit(Net(), Data())
    assert Path(trainer.checkpoint_callback.best_model_path).is_file()
    assert Path("logs/stored/version_0/hparams.yaml").is_file()
    assert stored["finder"].optimal_lr.results["lr"][0] == pytest.approx(1e-4, rel=0.3)


def test_a_checkpoint_with_a_moved_enum_opens_without_trust():
    save_with_old_path({"stage": TrainerFn.TESTING}, "old.ckpt", "fulmen.trainer.states.TrainerFn")
    assert TorchCheckpointIO().load_checkpoint("old.ckpt")["stage"] is TrainerFn.TESTING


def test_a_checkpoint_with_another_moved_class_opens_only_if_trusted():
    contents = {"logger": L.loggers.CSVLogger("logs", name="stored"), "weight": torch.arange(3)}
    save_with_old_path(contents, "old.ckpt", "fulmen.trainer.loggers.csv.CSVLogger")
    with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
        TorchCheckpointIO().load_checkpoint("old.ckpt")
    loaded = TorchCheckpointIO().load_checkpoint("old.ckpt", weights_only=False)
    assert loaded["logger"].name == "stored"
    assert loaded["weight"].tolist() == [0, 1, 2]


def test_a_trusted_file_in_torchs_old_format_opens():
    torch.save({"weight": torch.arange(3)}, "old.pt", _use_new_zipfile_serialization=False)
    assert TorchCheckpointIO().load_checkpoint("old.pt", weights_only=False)["weight"].tolist() == [0, 1, 2]


def test_a_downloaded_checkpoint_is_migrated_and_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    save_with_old_path({"stage": TrainerFn.TESTING}, tmp_path / "old.ckpt", "fulmen.trainer.states.TrainerFn")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()  # it answers once
        url = f"http://127.0.0.1:{server.server_port}/old.ckpt"
        assert TorchCheckpointIO().load_checkpoint(url)["stage"] is TrainerFn.TESTING
    assert TorchCheckpointIO().load_checkpoint(url, weights_only=False)["stage"] is TrainerFn.TESTING


def test_a_moved_class_among_the_hyperparameters_of_a_checkpoint():
    chosen = ("--model.scheduler=fulmen.cli.ReduceLROnPlateau", "--model.scheduler.monitor=loss")
    checkpoint = torch.load(cli("fit", *chosen, model=Scheduled).trainer.checkpoint_callback.best_model_path)
    spec = checkpoint["hyper_parameters"]["scheduler"]
    assert spec["class_path"] == "fulmen.cli.ReduceLROnPlateau"
    spec["class_path"] = "fulmen.trainer.cli.parser.ReduceLROnPlateau"
    torch.save(checkpoint, "old.ckpt")

    loaded = Scheduled.load_from_checkpoint("old.ckpt")
    restored = cli("test", "--ckpt_path=old.ckpt", model=Scheduled).model
    for model in (loaded, restored):
        scheduler = model.make_scheduler(model.configure_optimizers())
        assert type(scheduler) is ReduceLROnPlateau
        assert scheduler.monitor == "loss"


@pytest.mark.parametrize("options", [{}, {"parser_kwargs": {"parser_mode": "yaml"}}])
def test_an_old_config_runs_and_is_saved_with_public_paths(options):
    Path("old.yaml").write_text(OLD_CONFIG)
    trainer = cli("fit", "--config=old.yaml", **options).trainer
    assert type(trainer.logger) is L.loggers.CSVLogger
    assert type(trainer.strategy.checkpoint_io) is AsyncCheckpointIO
    assert paths_in(Path(trainer.log_dir, "config.yaml").read_text()) == PUBLIC_PATHS


def test_a_printed_config_has_public_paths(capsys):
    Path("old.yaml").write_text(OLD_CONFIG)
    with pytest.raises(SystemExit):
        cli("fit", "--config=old.yaml", "--print_config")
    assert paths_in(capsys.readouterr().out) == PUBLIC_PATHS


def test_a_sections_own_file_is_saved_with_public_paths():
    Path("trainer.yaml").write_text(yaml.safe_dump(yaml.safe_load(OLD_CONFIG)["trainer"]))
    trainer = cli("fit", "--trainer=trainer.yaml", save_config_kwargs={"multifile": True}).trainer
    assert paths_in(Path(trainer.log_dir, "trainer.yaml").read_text()) == PUBLIC_PATHS


def test_a_saved_config_with_inner_paths_is_not_another_config():
    args = ("fit", "--seed_everything=0", "--trainer.logger=false", "--trainer.callbacks+=Timer")
    cli(*args)
    saved = Path("config.yaml").read_text()
    assert paths_in(saved) == {"fulmen.callbacks.Timer"}
    Path("config.yaml").write_text(saved.replace("fulmen.callbacks.Timer", "fulmen.trainer.callbacks.timer.Timer"))
    cli(*args)
    assert Path("config.yaml").read_text() == saved


@pytest.mark.parametrize("module", [L.callbacks, L.loggers, L.strategies, L.plugins, L.accelerators, L.profilers])
def test_every_public_class_is_named_by_a_public_path(module):
    for name in module.__all__:
        kind = getattr(module, name)
        if isinstance(kind, type) and kind.__module__.startswith("fulmen.") and kind.__name__ == name:
            path = with_public_paths(f"class_path: {kind.__module__}.{name}").removeprefix("class_path: ")
            assert path.count(".") == 2
            assert pkgutil.resolve_name(path) is kind
