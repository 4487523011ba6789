import os
import shutil
import subprocess
import sys
from pathlib import Path

import cli_models
import pytest
import toolbox_kit
import torch
import yaml
from cli_models import Composed, Data, Head, Injected, Labelled, Net
from jsonargparse import lazy_instance
from toolbox_kit import assert_same_weights

from fulmen.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from fulmen.cli import LightningCLI, instantiate_class
from fulmen.errors import MisconfigurationException

DEFAULTS = {"max_epochs": 1, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def cli(*args, config=None, classes=(Net, Data), kind=LightningCLI, **options):
    if config is not None:
        Path("run.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
        args = (args[0], "--config=run.yaml", *args[1:])
    return kind(*classes, args=list(args), trainer_defaults=DEFAULTS, **options)


LIGHTNINGS = """
trainer:
  max_epochs: 2
  logger: {class_path: pytorch_lightning.loggers.CSVLogger, init_args: {save_dir: logs}}
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {save_last: true}
model:
  class_path: cli_models.Net
  init_args: {activation: torch.nn.Tanh}
data: {class_path: cli_models.Data}
optimizer: {class_path: torch.optim.Adam, init_args: {lr: 1e-2}}
lr_scheduler: {class_path: lightning.pytorch.cli.ReduceLROnPlateau, init_args: {monitor: loss, factor: 0.5}}
"""


def test_a_config_of_lightnings_runs_and_the_saved_one_reproduces_it():
    monitor = "--trainer.callbacks+=lightning.pytorch.callbacks.LearningRateMonitor"
    first = cli("fit", monitor, config=LIGHTNINGS, classes=())
    assert {ModelCheckpoint, LearningRateMonitor} <= set(map(type, first.trainer.callbacks))
    (schedule,) = first.trainer.lr_scheduler_configs
    assert (schedule.monitor, schedule.scheduler.factor, schedule.scheduler.optimizer.defaults["lr"]) == (
        "loss",
        0.5,
        0.01,
    )

    del os.environ["PL_GLOBAL_SEED"]
    again = cli("fit", "-c", "logs/lightning_logs/version_0/config.yaml", classes=())
    assert_same_weights(again.model, first.model)
    loaded = Net.load_from_checkpoint(first.trainer.checkpoint_callback.last_model_path)
    assert_same_weights(loaded, first.model)
    assert isinstance(loaded.net[1], torch.nn.Tanh)


@pytest.mark.parametrize("names_class", [False, True])
def test_the_command_line_wins_over_files_and_files_over_a_checkpoint(names_class):
    classes, start = ((None, Data), "--model.init_args.") if names_class else ((Net, Data), "--model.")
    choice = ["--model=cli_models.Net"] * names_class
    trained = cli(
        "fit",
        *choice,
        f"{start}width=7",
        f"{start}lr=0.3",
        f"{start}note=saved",
        "--data.batch_size=2",
        classes=classes,
    )
    for name, settings in (("a", {"lr": 0.4, "note": "a"}), ("b", {"lr": 0.5, "note": "b"})):
        Path(f"{name}.yaml").write_text(yaml.dump({"model": {"init_args": settings} if names_class else settings}))
    path = trained.trainer.checkpoint_callback.best_model_path
    tested = cli(
        "test", *choice, f"--ckpt_path={path}", "-c", "a.yaml", "-c", "b.yaml", f"{start}note=typed", classes=classes
    )
    assert dict(tested.model.hparams) == {"width": 7, "lr": 0.5, "note": "typed", "activation": None}
    assert tested.datamodule.hparams.batch_size == 2
    assert_same_weights(tested.model, trained.model)


def test_an_optimizer_as_an_argument_survives_a_checkpoint():
    optimizer = ("--model.optimizer=torch.optim.Adam", "--model.optimizer.lr=0.2")
    path = cli(
        "fit", "--model.width=2", *optimizer, classes=(Injected, Data)
    ).trainer.checkpoint_callback.best_model_path
    built = Injected.load_from_checkpoint(path).configure_optimizers()
    assert (type(built), built.defaults["lr"]) == (torch.optim.Adam, 0.2)
    assert cli("test", f"--ckpt_path={path}", classes=(Injected, Data)).model.hparams.width == 2

    checkpoint = torch.load(path)
    checkpoint["hyper_parameters"]["optimizer"] = {"class_path": "collections.Counter"}
    torch.save(checkpoint, "other.ckpt")
    with pytest.raises(MisconfigurationException, match="weights_only=False"):
        Injected.load_from_checkpoint("other.ckpt")


def test_a_subclass_adds_and_links_arguments():
    class Takes(Net):
        def __init__(self, width: int, optimizer_init: dict):
            super().__init__(width)
            self.configure_optimizers = lambda: instantiate_class(self.parameters(), optimizer_init)

    class Mine(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("data.batch_size", "model.width")
            parser.add_optimizer_args(torch.optim.RMSprop, link_to="model.optimizer_init")
            parser.add_lightning_class_args(EarlyStopping, "stopping")
            parser.set_defaults({"stopping.monitor": "loss"})

        def after_fit(self):
            self.steps = self.trainer.global_step

    run = cli(
        "fit", "--data.batch_size=2", "--optimizer.lr=0.03", "--stopping.patience=9", kind=Mine, classes=(Takes, Data)
    )
    assert (run.steps, run.model.net[0].out_features, run.trainer.early_stopping_callback.patience) == (4, 2, 9)
    assert (type(run.trainer.optimizers[0]), run.trainer.optimizers[0].defaults["lr"]) == (torch.optim.RMSprop, 0.03)


def test_building_without_running_and_printing_the_config(capsys):
    built = LightningCLI(Net, args={"model": {"width": 5}, "seed_everything": 3}, run=False)
    assert (built.model.hparams.width, built.trainer.global_step, torch.initial_seed()) == (5, 0, 3)
    with pytest.raises(SystemExit, match="0"):
        cli("fit", "--model.lr=1e-3", "--print_config")
    assert yaml.safe_load(capsys.readouterr().out)["model"]["lr"] == 0.001


def test_another_runs_config_is_not_overwritten():
    cli("fit", "--trainer.logger=false", "--seed_everything=1")
    with pytest.raises(MisconfigurationException, match="holds another config"):
        cli("fit", "--trainer.logger=false", "--seed_everything=2")


def test_yaml_as_people_save_it():
    clean = "seed_everything: 1000\ntrainer: {precision: 64, inference_mode: true, max_epochs: 2}\n"
    clean += "model: {lr: 0.001, width: 2, note: grüße}\n"
    typed = (
        "\ufeffseed_everything: 1_000\r\ntrainer:\r\n  precision: 64\r\n  inference_mode: yes\r\n  max_epochs: &n 2\r\n"
    )
    typed += "model:\r\n  lr: '1e-3'\r\n  width: *n\r\n  note: grüße\r\n"
    one, other = (cli("fit", config=text).model for text in (clean, typed))
    assert one.hparams == other.hparams and other.hparams.note == "grüße"
    assert_same_weights(one, other)
    assert cli("fit", config="# nothing yet\n").trainer.global_step == 2


LAUGHS = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))
STOPPING = "trainer: {callbacks: [{class_path: EarlyStopping, init_args: {monitor: a, %s}}]}"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("trainer: {max_epoch: 3}", "'trainer.max_epoch' is no setting. Did you mean 'trainer.max_epochs'?"),
        (STOPPING % "patence: 1", "of EarlyStopping in trainer.callbacks. Did you mean 'patience'?"),
        (STOPPING % "patience: many", "patience"),
        ("model: {width: wide}", "model.width: Expected a int. Got value: wide"),
        ("trainer: {logger: 3}", "trainer.logger: 3 is none of: Logger,"),
        ("model: {activation: {class_path: torch.nn.Relu}}", "Did you mean 'ReLU'?"),
        ("model:\n  lr: 1\n  lr: 2", "Line 3: the key 'lr' is given twice"),
        ("model:\n\tlr: 1", "Line 2: a tab"),
        ("- 1", "is a mapping"),
        (b"model: {note: \xfc}", "not UTF-8"),
        ("trainer: {strategy: {class_path: lightning.pytorch.strategies.XLAStrategy}}", "strategy='ddp' or 'fsdp'"),
        pytest.param(LAUGHS, "100,000 values", id="aliases"),
        pytest.param("[" * 5000, "50 levels", id="nesting"),
        pytest.param("#" * 1_000_001, "1,000,000 bytes", id="size"),
    ],
)
def test_a_wrong_file_gets_one_line(config, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli("fit", config=config)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: run.yaml: ") and message in line


def test_a_wrong_argument_does_not_blame_the_file(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli("fit", "--model.widht=3", config="model: {width: 2}")
    assert capsys.readouterr().err == "error: 'model.widht' is no setting. Did you mean 'model.width'?\n"


@pytest.mark.long
def test_spawned_ranks_with_classes_from_the_current_folder():
    for module in (cli_models, toolbox_kit):
        shutil.copy(module.__file__, ".")
    Path("run.yaml").write_text(LIGHTNINGS)
    Path("bin").mkdir()
    Path("bin/main.py").write_text(
        "import lightning.pytorch.cli\nif __name__ == '__main__': lightning.pytorch.cli.LightningCLI()"
    )
    ranks = ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.strategy=ddp_spawn"]
    run = "import sys, fulmen.compat; fulmen.compat.run(sys.argv[1:])"
    subprocess.run([sys.executable, "-c", run, "bin/main.py", "fit", "-c", "run.yaml", *ranks], check=True)
    assert torch.load("logs/lightning_logs/version_0/checkpoints/last.ckpt")["global_step"] == 2
    assert "ddp_spawn" in Path("logs/lightning_logs/version_0/config.yaml").read_text()


@pytest.mark.parametrize("subcommand", ["fit", "validate", "test", "predict"])
def test_a_subclass_runs_a_subcommand_its_own_way(subcommand):
    calls = []
    methods = {
        f"before_{subcommand}": lambda self: calls.append("before"),
        subcommand: lambda self, **arguments: calls.append(arguments),
        f"after_{subcommand}": lambda self: calls.append("after"),
    }
    run = cli(subcommand, kind=type("Mine", (LightningCLI,), methods))
    before, arguments, after = calls
    assert (before, after, run.trainer.global_step) == ("before", "after", 0)
    assert (arguments["model"], arguments["datamodule"], arguments["ckpt_path"]) == (run.model, run.datamodule, None)


def test_trainer_defaults_as_configs(capsys):
    stopping = {"class_path": "lightning.pytorch.callbacks.EarlyStopping", "init_args": {"monitor": "loss"}}
    logger = {"class_path": "pytorch_lightning.loggers.CSVLogger", "init_args": {"save_dir": "logs"}}
    defaults = DEFAULTS | {"logger": logger, "callbacks": [stopping, "LearningRateMonitor", ModelCheckpoint()]}
    for args in (["fit"], ["fit", "-c", "logs/lightning_logs/version_0/config.yaml"]):
        defaults["callbacks"][2] = ModelCheckpoint()
        kinds = list(map(type, LightningCLI(Net, Data, trainer_defaults=defaults, args=args).trainer.callbacks))
        assert [kinds.count(kind) for kind in (EarlyStopping, LearningRateMonitor, ModelCheckpoint)] == [1, 1, 1]
    alone = LightningCLI(Net, trainer_defaults={"callbacks": stopping}, args=[], run=False)
    assert alone.trainer.early_stopping_callback.monitor == "loss"

    stopping["init_args"]["patence"] = 1
    with pytest.raises(SystemExit, match="2"):
        LightningCLI(Net, trainer_defaults={"callbacks": [stopping]}, args=[], run=False)
    assert "in trainer_defaults.callbacks. Did you mean 'patience'?" in capsys.readouterr().err


def test_a_lazy_callback_among_the_trainer_defaults():
    defaults = DEFAULTS | {"callbacks": [lazy_instance(ModelCheckpoint, save_last=True)]}
    assert LightningCLI(Net, Data, trainer_defaults=defaults, args=["fit"]).trainer.checkpoint_callback.last_model_path


def linking(*links):
    class Linking(LightningCLI):
        def add_arguments_to_parser(self, parser):
            for link in links:
                parser.link_arguments(*link, apply_on="instantiate")

    return Linking


def saved_by(run):
    return run.trainer.checkpoint_callback.best_model_path


@pytest.mark.parametrize("names_class", [False, True])
@pytest.mark.filterwarnings("error:The hyperparameter .* is a module")
def test_links_on_instantiation_survive_a_checkpoint(names_class):
    start = "model.init_args." if names_class else "model."
    kind = linking(
        ("data.classes", f"{start}head.init_args.classes"),
        ("data.scale", f"{start}head.init_args.scale"),
        ("data.classes", f"{start}lr", lambda classes: 1 / classes),
    )
    options = {"kind": kind, "classes": (None if names_class else Composed, Labelled)}
    trained = cli("fit", *["--model=cli_models.Composed"] * names_class, f"--{start}head=cli_models.Head", **options)
    path = saved_by(trained)
    for model in (Composed.load_from_checkpoint(path), cli("test", f"--ckpt_path={path}", **options).model):
        assert (model.head.out_features, model.hparams.lr) == (5, 0.2)
        assert torch.equal(model.head.scale, Labelled.scale)
        assert_same_weights(model, trained.model)


@pytest.mark.parametrize("names_class", [False, True])
def test_a_link_between_two_arguments_survives_a_checkpoint(names_class):
    start = "model.init_args." if names_class else "model."
    kind = linking(("model.head.out_features", f"{start}tail.init_args.classes", lambda width: 2 * width))
    parts = [f"--{start}head=cli_models.Head", f"--{start}head.classes=3", f"--{start}tail=cli_models.Head"]
    classes = (None if names_class else Composed, Data)
    trained = cli("fit", *["--model=cli_models.Composed"] * names_class, *parts, kind=kind, classes=classes)
    assert Composed.load_from_checkpoint(saved_by(trained)).tail.out_features == 6


def test_a_linked_value_that_cannot_be_saved_is_asked_for():
    options = {"kind": linking(("data", "model.head.init_args.source")), "classes": (Composed, Data)}
    trained = cli("fit", "--model.head=cli_models.Head", **options)
    with pytest.raises(MisconfigurationException, match=r"Pass head=\.\.\. to load_from_checkpoint"):
        Composed.load_from_checkpoint(saved_by(trained))
    assert_same_weights(Composed.load_from_checkpoint(saved_by(trained), head=Head()), trained.model)
    assert_same_weights(cli("test", f"--ckpt_path={saved_by(trained)}", **options).model, trained.model)


SUBCLASSES = {"subclass_mode_model": True, "subclass_mode_data": True}


@pytest.fixture
def of_subclasses():
    choices = ["--model=cli_models.Injected", "--model.width=2", "--data=cli_models.Labelled", "--data.batch_size=8"]
    return saved_by(cli("fit", *choices, **SUBCLASSES))


@pytest.mark.long
def test_a_checkpoint_restores_its_subclasses(of_subclasses, capsys):
    def resumed(*args, **options):
        return cli("test", f"--ckpt_path={of_subclasses}", *args, **SUBCLASSES, **options)

    run = resumed()
    assert (type(run.model), run.model.hparams.width) == (Injected, 2)
    assert (type(run.datamodule), run.datamodule.hparams.batch_size) == (Labelled, 8)
    adam = "torch.optim.Adam"  # an argument that the base class lacks
    for run in (resumed("--model.optimizer", adam), resumed(config=f"model: {{init_args: {{optimizer: {adam}}}}}")):
        assert (type(run.model.configure_optimizers()), run.model.hparams.width) == (torch.optim.Adam, 2)
    other = resumed("--model=cli_models.Sibling").model
    assert (type(other), other.hparams.width) == (cli_models.Sibling, 2)

    class WithDefault(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.set_defaults({"model": {"class_path": "cli_models.Net", "init_args": {"note": "default"}}})

    assert type(resumed(kind=WithDefault).model) is Injected
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        resumed("--print_config")
    assert yaml.safe_load(capsys.readouterr().out)["model"]["class_path"] == "cli_models.Injected"


@pytest.mark.parametrize("how", ["argument", "config", "file"])
def test_the_saved_subclass_stands_in_for_a_parent_that_is_named(how):
    trained = cli("fit", "--model=cli_models.Sibling", "--model.extra=7", "--model.width=2", classes=(None, Data))
    section = "{class_path: cli_models.Net, init_args: {lr: 0.7}}"
    Path("model.yaml").write_text(section)
    Path("whole.yaml").write_text(f"model: {section}")
    args = {
        "argument": ["--model=cli_models.Net", "--model.lr=0.7"],
        "config": ["-c=whole.yaml"],
        "file": ["--model=model.yaml"],
    }
    run = cli("test", *args[how], f"--ckpt_path={saved_by(trained)}", classes=(None, Data))
    assert type(run.model) is cli_models.Sibling
    assert (run.model.hparams.extra, run.model.hparams.width, run.model.hparams.lr) == (7, 2, 0.7)


def test_a_link_from_a_section_that_names_its_class():
    class Linking(LightningCLI):
        def add_arguments_to_parser(self, parser):
            parser.link_arguments("model.init_args.width", "data.batch_size", lambda width: 2 * width)

    options = {"kind": Linking, "classes": (None, Data)}
    path = saved_by(cli("fit", "--model=cli_models.Net", "--model.width=1", **options))
    assert cli("test", f"--ckpt_path={path}", **options).datamodule.hparams.batch_size == 2


def naming(path, class_path):
    """A copy of the checkpoint that names its module's class as Lightning's do."""
    checkpoint = torch.load(path)
    del checkpoint["fulmen"]["classes"]["hyper_parameters"]
    checkpoint["hyper_parameters"]["_class_path"] = class_path
    torch.save(checkpoint, "other.ckpt")
    return "--ckpt_path=other.ckpt"


def test_only_a_trusted_checkpoint_imports_its_class(of_subclasses, capsys, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("not_imported.py").write_text("import cli_models\nclass Late(cli_models.Injected): pass")
    other = naming(of_subclasses, "not_imported.Late")
    with pytest.raises(SystemExit, match="2"):
        cli("test", other, **SUBCLASSES)
    assert "--weights_only=false" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="This run has cli_models.Net"):
        cli("test", other, "--model=cli_models.Net", **SUBCLASSES)
    assert "not_imported" not in sys.modules
    assert type(cli("test", other, "--weights_only=false", **SUBCLASSES).model).__name__ == "Late"
    del sys.modules["not_imported"]


@pytest.mark.parametrize(("name", "message"), [("cli_models.Head", "is no Net"), ("gone.Net", "cannot be imported")])
def test_a_saved_class_must_be_a_subclass(of_subclasses, name, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli("test", naming(of_subclasses, name), "--weights_only=false", **SUBCLASSES)
    assert message in capsys.readouterr().err
