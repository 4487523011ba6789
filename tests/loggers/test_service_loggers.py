"""W&B, MLflow and Comet, with their real clients writing to local files."""

import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from toolbox_kit import Model, csv_rows, trainer, two_ranks

from fulmen.callbacks import ModelCheckpoint
from fulmen.errors import MisconfigurationException
from fulmen.loggers import CSVLogger, MLFlowLogger, WandbLogger


@pytest.fixture(autouse=True)
def _offline(tmp_path):
    os.environ.update(
        dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path)),
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_CONSOLE="off",
        WANDB_X_DISABLE_STATS="true",
        WANDB_X_DISABLE_META="true",
        WANDB_BASE_URL="http://127.0.0.1:9",
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_ALLOW_FILE_STORE="true",
        COMET_URL_OVERRIDE="http://127.0.0.1:9/",
        COMET_ERROR_TRACKING_ENABLE="false",
        DO_NOT_TRACK="1",
    )


def fit(logger, **flags):
    """Train, and return the steps and losses that the logger has to hold."""
    table, saver = CSVLogger("table"), ModelCheckpoint("saved", monitor="step", mode="max")
    trainer(logger=[logger, table], log_every_n_steps=2, callbacks=[saver], **flags).fit(Model())
    return [(int(row["step"]), float(row["loss"])) for row in csv_rows(table.log_dir) if "loss" in row]


def wandb_records():
    """The records of the one run here. The file is LevelDB's log format, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = Path("wandb").glob("offline-run-*/*.wandb")
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.parametrize("flags", [dict, two_ranks])
def test_wandb(flags):
    import wandb

    logger = WandbLogger("first", project="tests", prefix="run", log_model=True, tags=["a"])
    try:
        expected = fit(logger, **flags())
        version = pickle.loads(pickle.dumps(logger)).version
        if flags is dict:
            logger.log_text("words", columns=["word"], data=[["one"]], step=8)
            logger.log_image("pictures", [np.zeros((4, 4), np.uint8)], caption=["dark"])
    finally:
        wandb.finish()
        wandb.teardown()
    records = list(wandb_records())
    (run,) = [record.run for record in records if record.HasField("run")]
    assert (run.run_id, run.display_name, run.project, list(run.tags)) == (version, "first", "tests", ["a"])
    history = [values(record.history.item) for record in records]
    assert [(row["trainer/global_step"], row["run-loss"]) for row in history if "run-loss" in row] == expected
    assert any(values(record.config.update).get("lr") == 0.05 for record in records)
    (model,) = [record.artifact for record in records if record.artifact.type == "model"]
    assert model.name == f"model-{version}" and "best" in model.aliases
    assert flags is two_ranks or all(name in str(history) for name in ("run-words", "run-pictures", "dark"))


def test_wandb_cannot_upload_offline():
    with pytest.raises(MisconfigurationException, match="offline=True"):
        WandbLogger(offline=True, log_model=True)


@pytest.mark.parametrize(("flags", "log_model", "models"), [(dict, "all", 2), (two_ranks, True, 1)])
def test_mlflow(flags, log_model, models):
    logger = MLFlowLogger("tests", "first", tags={"a": 1}, log_model=log_model)
    expected = fit(logger, **flags())
    client = pickle.loads(pickle.dumps(logger)).experiment
    (run,) = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
    assert (run.info.run_id, run.info.run_name, run.info.status) == (logger.version, "first", "FINISHED")
    assert run.data.params["lr"] == "0.05" and run.data.tags["a"] == "1"
    assert [(each.step, each.value) for each in client.get_metric_history(logger.run_id, "loss")] == expected
    assert len(client.list_artifacts(logger.run_id)) == models


def test_mlflow_continues_a_run_and_notes_a_failure():
    run_id = MLFlowLogger().run_id
    logger = MLFlowLogger(run_id=run_id, prefix="again", synchronous=False)
    with pytest.warns(UserWarning, match="becomes 'again-top5'"):
        logger.log_metrics({"top@5": 0.5}, 3)
    logger.finalize("failed")
    run = logger.experiment.get_run(run_id)
    assert (run.data.metrics, run.info.status) == ({"again-top5": 0.5}, "FAILED")


@pytest.mark.long
def test_comet():
    # In a process of its own, as the client takes over the streams and the exception hook.
    program = """
import json, pickle
from test_service_loggers import fit
from fulmen.loggers import CometLogger

logger = CometLogger(project_name="tests", offline=True, save_dir="comet", prefix="run", log_env_details=False)
json.dump([fit(logger), pickle.loads(pickle.dumps(logger)).version], open("expected.json", "w"))
"""
    paths = os.pathsep.join([str(Path(__file__).parent), os.environ["PYTHONPATH"]])
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": paths}, check=True)
    expected, key = json.loads(Path("expected.json").read_text())
    (path,) = Path("comet").glob("*.zip")
    with zipfile.ZipFile(path) as archive:
        about, messages = json.loads(archive.read("experiment.json")), archive.read("messages.json").decode()
    assert (about["project_name"], about["offline_id"]) == ("tests", key)
    metrics = [json.loads(line)["payload"].get("metric") or {} for line in messages.splitlines()]
    assert [[each["step"], each["metricValue"]] for each in metrics if each.get("metricName") == "run_loss"] == expected
    assert '"batch_size"' in messages
