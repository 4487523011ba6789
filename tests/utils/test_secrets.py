"""No file that a run writes, and no message, holds a secret."""

import pickle
import traceback
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import fsspec
import pytest
import torch
import yaml
from fsspec.implementations.memory import MemoryFileSystem
from kit import OneWeight, batches, trainer

import fulmen as L
from fulmen.callbacks import ModelCheckpoint
from fulmen.cli import LightningCLI
from fulmen.errors import without_passwords
from fulmen.loggers import CSVLogger, TensorBoardLogger
from fulmen.utils.secrets import is_secret, without_secrets

SECRET = "hunter2hunter2"


def files_with_secret():
    return [path for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "name",
    ["hf_token", "token", "api_key", "apiKey", "OPENAI_API_KEY", "use_auth_token", "db-password", "client_secret"],
)
def test_names_of_secrets(name):
    assert is_secret(name, SECRET)
    assert not any(is_secret(name, value) for value in (True, None, "", 3, "${oc.env:TOKEN}"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pad_token", "<pad>"),
        ("eos_token", "<|endoftext|>"),
        ("token", "[CLS]"),
        ("token", "character"),
        ("bot_token", "<|bot|>"),
        ("tokens", ["Checkpoint1", "Checkpoint2"]),
        ("argv", ["--use_auth_token", "--pad_token=PAD", "--seed", "1"]),
        ("placeholder_token", "my_concept"),
        ("tokenizer", "bert-base-uncased"),
        ("image_key", "jpg"),
        ("key", "input_ids"),
        ("password_file", "/run/password"),
        ("data", "hf://datasets/someone/set@main/train.csv"),
        ("server", "http://localhost:8080/models/a@b"),
        ("dsn", "host=localhost dbname=runs user=me"),
        ("prompt", "Explain why password=1234 is a bad idea"),
        ("webhook_events", "train_end"),
        ("data", "https://example.org/files?key=train&code=en"),
        ("help", "https://example.org/webhooks/intro"),
    ],
)
def test_what_is_no_secret_stays(name, value):
    assert without_secrets(settings := {name: value}) is settings


KEY = "0123456789abcdef" * 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("notify", f"https://hooks.slack.com/services/T01/B02/{KEY}"),
        ("notify", f"https://discord.com/api/webhooks/1234/{KEY}"),
        ("notify", f"https://team.webhook.office.com/webhookb2/a@b/IncomingWebhook/{KEY}/c"),
        ("notify", f"https://api.telegram.org/bot1234:{KEY}/sendMessage"),
        ("notify", [f"https://chat.example.org/v1/spaces/a/messages?key={KEY}&token={KEY}"]),
        ("webhook_url", f"https://chat.example.org/{KEY}"),
        ("dsn", f"https://{KEY}@o1.ingest.example.org/2"),
        ("database", f"host=localhost user=me password={KEY}"),
        ("database", f"Data Source=db;User Id=me;Pwd={KEY};"),
        ("database", f"jdbc:sqlserver://db:1433;user=me;password={KEY}"),
        ("storage", f"DefaultEndpointsProtocol=https;AccountName=me;AccountKey={KEY}=="),
    ],
)
def test_webhooks_and_connection_strings_lose_their_secret(name, value):
    assert KEY not in repr(without_secrets({name: value}))


@dataclass(frozen=True)
class Client:
    api_key: str
    retries: int = 3


def test_secrets_go_at_any_depth_and_the_original_keeps_them():
    given = {
        "clients": [Client(SECRET)],
        "args": Namespace(db=f"postgres://me:{SECRET}@host/db"),
        "x": "hf_" + "a" * 34,
    }
    assert without_secrets(given) == {
        "clients": [Client(None)],
        "args": Namespace(db="postgres://me@host/db"),
        "x": None,
    }
    assert given["clients"][0].api_key == SECRET
    assert without_passwords("s3://id:a/b@c@bucket/x?X-Amz-Signature=12&v=1") == "s3://id@bucket/x?X-Amz-Signature=&v=1"


class Account(NamedTuple):
    password: str


@pytest.mark.parametrize(
    ("given", "left"),
    [
        ({"api_keys": [SECRET, SECRET]}, {"api_keys": None}),
        (Account(SECRET), Account(None)),
        (["--model.hf_token", SECRET, f"--api-key={SECRET}", "x"], ["--model.hf_token", "", "--api-key=", "x"]),
        (f"https://ghp_{3 * SECRET}@example.com/code.git", "https://example.com/code.git"),
    ],
)
def test_secrets_in_other_forms(given, left):
    assert without_secrets(given) == left


def test_secrets_in_a_partial_and_in_pydantics_wrapper():
    from pydantic import SecretStr

    given = {"client": partial(Client, api_key=SECRET, retries=1), "login": SecretStr(SECRET)}
    assert SECRET.encode() not in pickle.dumps(cleaned := without_secrets(given))
    assert cleaned["client"]() == Client(None, 1)


def test_a_part_of_a_config_does_not_take_the_secrets_of_the_rest_along():
    omegaconf = pytest.importorskip("omegaconf")
    config = omegaconf.OmegaConf.create({"api_key": SECRET, "width": 3, "model": {"width": "${width}"}})
    assert SECRET.encode() not in pickle.dumps(cleaned := without_secrets(config.model))
    assert cleaned.width == 3


class Gated(OneWeight):
    def __init__(self, hf_token: str, pad_token: str = "<pad>", options: dict | None = None, api_key: str = "none"):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return batches(1)


def test_hyperparameters_are_saved_and_logged_without_secrets():
    def run(token, epochs):
        loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
        result = trainer(max_epochs=epochs, logger=loggers, callbacks=[ModelCheckpoint("saved", "one")])
        result.fit(model := Gated(token, options={"api_key": token, "size": 2}, api_key=token), ckpt_path="last")
        return model

    assert run(SECRET, 1).hparams.hf_token == SECRET
    assert not files_with_secret()
    assert yaml.safe_load(Path("csv/lightning_logs/version_0/hparams.yaml").read_text())["pad_token"] == "<pad>"
    with pytest.raises(TypeError, match=r"needs the arguments \['hf_token'\]"):
        Gated.load_from_checkpoint("saved/one.ckpt")
    loaded = Gated.load_from_checkpoint("saved/one.ckpt", hf_token="new")
    assert (loaded.hparams.options, loaded.hparams.api_key) == ({"api_key": None, "size": 2}, "none")
    assert run("a renewed token", 2).applied == 2


@pytest.mark.parametrize("multifile", [False, True])
def test_the_saved_config_has_no_secrets_and_runs_again(multifile, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    flags = {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    options = {"trainer_defaults": flags, "save_config_kwargs": {"multifile": multifile}}
    arguments = [f"--model.hf_token={SECRET}", "--model.pad_token=[PAD]", f"--model.options={{api_key: {SECRET}}}"]
    LightningCLI(Gated, args=["fit", *arguments], **options)
    assert not files_with_secret()
    config = "lightning_logs/version_0/config.yaml"
    again = LightningCLI(Gated, args=["fit", "--config", config, "--model.hf_token=new"], **options)
    assert (again.model.hparams.pad_token, again.model.applied) == ("[PAD]", 1)


class Locked(MemoryFileSystem):
    """A server that wants its password in each URL, and repeats the URL in its errors."""

    protocol = "locked"

    @classmethod
    def _strip_protocol(cls, path):
        if "://" in path and not path.startswith(f"locked://me:{SECRET}@"):
            raise PermissionError(f"No password in {path}")
        if "forbidden" in path:
            raise PermissionError(13, "Denied", path)
        return super()._strip_protocol(path.rpartition("@")[2])


def test_a_password_in_a_url_is_in_no_checkpoint_and_no_message(tmp_path, caplog):
    fsspec.register_implementation("locked", Locked, clobber=True)
    root = f"locked://me:{SECRET}@{tmp_path.name}"

    def build(epochs):
        saver = ModelCheckpoint(f"{root}/saved", "{epoch}", save_last=True)
        return trainer(max_epochs=epochs, logger=CSVLogger(root, version=0), callbacks=[saver])

    for epochs in (1, 2):
        build(epochs).fit(model := OneWeight(), batches(1), ckpt_path="last")
    build(2).predict(OneWeight(), batches(1), ckpt_path="best")
    filesystem = fsspec.filesystem("memory")
    files = filesystem.cat(filesystem.find(tmp_path.name))
    assert sorted(Path(name).name for name in files if name.endswith(".ckpt")) == ["epoch=1.ckpt", "last.ckpt"]
    assert model.applied == 2
    assert not any(SECRET.encode() in content for content in files.values())
    assert "locked://me@" in caplog.text and SECRET not in caplog.text

    filesystem.pipe_file(f"{tmp_path.name}/damaged.ckpt", b"")
    for fail in (
        lambda: OneWeight.load_from_checkpoint(f"{root}/absent.ckpt"),
        lambda: build(1).fit(OneWeight(), batches(1), ckpt_path=f"{root}/damaged.ckpt"),
        lambda: trainer(callbacks=[ModelCheckpoint(f"{root}/saved", "forbidden")]).fit(OneWeight(), batches(1)),
        lambda: L.Fabric(accelerator="cpu").save(f"{root}/forbidden.ckpt", {"w": torch.ones(1)}),
    ):
        with pytest.raises(Exception, match="locked://me@") as raised:
            fail()
        assert SECRET not in "".join(traceback.format_exception(raised.value))
