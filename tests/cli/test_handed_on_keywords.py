import inspect

import pytest
import yaml
from cli_models import Net
from jsonargparse import lazy_instance
from toolbox_kit import rows

from fulmen import callbacks, loggers, profilers, strategies
from fulmen.cli import LightningArgumentParser, LightningCLI
from fulmen.cli.explanations import arguments_of


class MyDDP(strategies.DDPStrategy):
    def __init__(self, note: str = "", **kwargs):
        super().__init__(**kwargs)


CASES = [
    (strategies.DDPStrategy, {}, {"find_unused_parameters": True, "bucket_cap_mb": 5}, "_ddp_kwargs"),
    (strategies.DDPShardedStrategy, {}, {"static_graph": True}, "_ddp_kwargs"),
    (MyDDP, {"note": "a"}, {"find_unused_parameters": False}, "_ddp_kwargs"),
    (strategies.FSDPStrategy, {}, {"forward_prefetch": True}, "kwargs"),
    (loggers.TensorBoardLogger, {"save_dir": "logs"}, {"comment": "1", "max_queue": 3}, "_kwargs"),
    (loggers.CometLogger, {}, {"name": "a", "tags": ["b"], "log_code": False}, "_config"),
    (profilers.PyTorchProfiler, {}, {"record_shapes": True, "with_stack": True}, "_profiler_kwargs"),
    (callbacks.RichModelSummary, {}, {"header_style": "red"}, "_summarize_kwargs"),
]


def parsed(kind, init_args=None, default=None):
    parser = LightningArgumentParser()
    parser.add_argument("--it", type=kind, default=default)
    spec = {"class_path": f"{kind.__module__}.{kind.__name__}", "init_args": init_args}
    config = parser.parse_object({} if default else {"it": spec})
    return parser.instantiate(parser.parse_object(yaml.safe_load(parser.dump(config, skip_unset=False)))).it


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("COMET_ERROR_TRACKING_ENABLE", "false")
    monkeypatch.setenv("COMET_DISABLE_AUTO_LOGGING", "1")


@pytest.mark.parametrize(("kind", "named", "handed_on", "attribute"), CASES)
def test_just_the_given_keywords_are_handed_on(kind, named, handed_on, attribute):
    if kind is loggers.CometLogger:
        pytest.importorskip("comet_ml")
    assert getattr(parsed(kind, named | handed_on), attribute) == handed_on
    assert getattr(parsed(kind, default=lazy_instance(kind, **named, **handed_on)), attribute) == handed_on
    with pytest.raises(ValueError, match="nonsense"):
        lazy_instance(kind, **named, nonsense=1)


def test_keywords_that_are_functions():
    assert parsed(callbacks.LambdaCallback, {"on_train_end": "toolbox_kit.rows"}).on_train_end is rows
    assert parsed(callbacks.WeightAveraging, {"avg_fn": "toolbox_kit.rows"})._kwargs == {"avg_fn": rows}


def test_the_keywords_of_wandb_keep_its_defaults():
    pytest.importorskip("wandb")
    given = parsed(loggers.WandbLogger, {"entity": "team", "tags": ["a"], "offline": True})._wandb_init
    assert (given["entity"], given["tags"], given["resume"]) == ("team", ["a"], "allow")


@pytest.mark.parametrize(
    ("logger", "module", "name", "own"),
    [
        ("TensorBoardLogger", "torch.utils.tensorboard", "SummaryWriter", {"log_dir"}),
        ("WandbLogger", "wandb", "init", set()),
        ("CometLogger", "comet_ml", "ExperimentConfig", set()),
    ],
)
def test_the_spelt_out_keywords_cover_the_clients(logger, module, name, own):
    taken = inspect.signature(getattr(pytest.importorskip(module), name)).parameters
    assert taken.keys() - own <= set(arguments_of(f"fulmen.loggers.{logger}"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("find_unused_parameter=true", "Did you mean 'find_unused_parameters'?"),
        ("find_unused_parameters=maybe", "bool"),
    ],
)
def test_a_wrong_keyword_is_refused(setting, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        LightningCLI(Net, args=["--trainer.strategy=DDPStrategy", f"--trainer.strategy.{setting}"], run=False)
    assert message in capsys.readouterr().err
