import os
import pickle
import signal
from argparse import Namespace
from multiprocessing import get_context
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer
from toolbox_kit import Model, SaveEachStepAndEpoch, csv_rows, rows, trainer, two_ranks

from fulmen.errors import MisconfigurationException
from fulmen.loggers import CSVLogger, TensorBoardLogger

BOTH = pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger])


def scalars(folder):
    reader = EventAccumulator(str(folder)).Reload()
    return {tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def read(kind, folder):
    if "://" in folder:
        fsspec.filesystem("memory").get(folder + "/", local := f"download{len(os.listdir())}/", recursive=True)
        folder = local
    return (csv_rows if kind is CSVLogger else scalars)(folder)


def test_several_loggers_get_the_same_rows_and_hyperparameters():
    table, board = CSVLogger("a"), TensorBoardLogger("b", prefix="run", sub_dir="sub")
    trainer(logger=[table, board], log_every_n_steps=2).fit(Model())
    expected = [(int(row["step"]), np.float32(row["loss"])) for row in csv_rows(table.log_dir) if "loss" in row]
    assert [step for step, _ in expected] == [1, 3, 5, 7]
    assert scalars("b/lightning_logs/version_0/sub")["run-loss"] == expected
    for logger in (table, board):
        assert yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text()) == dict(Model().hparams)
    assert EventAccumulator(board.log_dir).Reload().PluginTagToContent("hparams")


@pytest.mark.parametrize("is_new_logger", [False, True])
def test_event_files_from_one_second_are_read_in_order(is_new_logger, monkeypatch):
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(9))
    logger = TensorBoardLogger("logs", version=0)
    for step in range(3):
        logger = TensorBoardLogger("logs", version=0) if is_new_logger else logger
        logger.log_metrics({"a": 1.0}, step)
        logger.finalize("success")
    assert [step for step, _ in scalars(logger.log_dir)["a"]] == [0, 1, 2]


@BOTH
def test_versions_count_up_and_loggers_pickle(kind):
    for version in range(2):
        logger = kind("logs")
        logger.log_metrics({"a": 1.0}, 0)
        logger.finalize("success")
        assert pickle.loads(pickle.dumps(logger)).log_dir == f"logs/lightning_logs/version_{version}"
    assert kind("logs", name=None, version="mine").log_dir == "logs/mine"


@BOTH
@pytest.mark.parametrize("is_url", [False, True])
def test_logs_after_a_resume_are_those_of_an_unbroken_run(kind, is_url, tmp_path):
    def run(callbacks, ckpt_path=None):
        logger = kind(f"memory://{tmp_path.name}" if is_url else "logs", version=0)
        trainer(logger=logger, log_every_n_steps=1, callbacks=callbacks).fit(Model(), ckpt_path=ckpt_path)
        return read(kind, logger.log_dir)

    expected = run([SaveEachStepAndEpoch()])
    assert len(expected if kind is CSVLogger else expected["loss"]) >= 8
    for point in ("step7", "epoch0", "step2"):
        assert run([], f"points/{point}.ckpt") == expected


@BOTH
def test_another_folder_is_rewound_only_when_asked(kind):
    first = kind("logs")
    first.log_metrics({"a": 1.0}, 0)
    bookmark, kept = first.bookmark(), read(kind, first.log_dir)
    first.log_metrics({"a": 2.0}, 1)
    first.finalize("failed")
    for foreign in (None, 3, {"format": "other"}):
        first.rewind(foreign, also_elsewhere=True)
    kind("logs").rewind(bookmark)
    assert read(kind, first.log_dir) != kept
    kind("logs").rewind(bookmark, also_elsewhere=True)
    assert read(kind, first.log_dir) == kept


def test_rewinding_spares_the_event_files_of_other_writers():
    from torch.utils.tensorboard import SummaryWriter

    logger = TensorBoardLogger("logs")
    bookmark = logger.bookmark()
    with SummaryWriter(logger.log_dir) as writer:
        writer.add_scalar("theirs", 1.0, 0)
    logger.rewind(bookmark)
    assert scalars(logger.log_dir) == {"theirs": [(0, 1.0)]}


@BOTH
def test_only_rank_zero_writes_and_the_parent_can_go_on(kind):
    logger = kind("logs")
    logger.log_metrics({"before": 1.0}, 0)
    logger.save()
    trainer(logger=logger, log_every_n_steps=1, **two_ranks()).fit(Model())
    logger.log_metrics({"before": 2.0}, 9)
    logger.finalize("success")
    logs = read(kind, logger.log_dir)
    if kind is CSVLogger:
        logs = {
            name: [(int(row["step"]), float(row[name])) for row in logs if name in row] for name in ("loss", "before")
        }
    assert [step for step, _ in logs["loss"]] == [0, 1, 2, 3]
    assert logs["before"] == [(0, 1.0), (9, 2.0)]
    assert os.listdir("logs/lightning_logs") == ["version_0"]


def log_and_die():
    logger = CSVLogger("logs", version=0)
    for step, row in enumerate([{"a": 1}, {"a": 2, "b": 3}, {"b": 4}]):
        logger.log_metrics(row, step)
        logger.save()
    os.kill(os.getpid(), signal.SIGKILL)


def test_csv_survives_a_kill_new_columns_and_half_a_row():
    process = get_context("fork").Process(target=log_and_die)
    process.start()
    process.join()
    logger = CSVLogger("logs", version=0)
    with open(f"{logger.log_dir}/metrics.csv", "a") as file:
        file.write("9,")
    logger.log_metrics({"c": torch.tensor(0.5)})
    logger.save()
    assert csv_rows(logger.log_dir) == [
        {"a": "1", "step": "0"},
        {"a": "2", "b": "3", "step": "1"},
        {"b": "4", "step": "2"},
        {"c": "0.5", "step": "3"},
    ]


def test_text_in_a_csv_stays_text():
    logger = CSVLogger("logs", flush_logs_every_n_steps=1)
    logger.log_metrics({"=sum": -1.5, "note": '=1+1,"é"\nmore'}, 0)
    logger.log_metrics({"=sum": 2, "new": "@x"}, 1)
    assert csv_rows(logger.log_dir) == [
        {"'=sum": "-1.5", "note": '\'=1+1,"é"\nmore', "step": "0"},
        {"'=sum": "2", "new": "'@x", "step": "1"},
    ]


@BOTH
def test_any_hyperparameter_is_written_and_a_vector_metric_is_refused(kind):
    logger = kind("logs")
    logger.log_hyperparams(Namespace(layer=torch.nn.ReLU, path=Path("a"), nested={"sizes": (1, np.int64(2))}))
    saved = yaml.safe_load(Path(logger.log_dir, "hparams.yaml").read_text())
    assert saved == {"layer": "ReLU", "path": "a", "nested": {"sizes": [1, 2]}}
    with pytest.raises(MisconfigurationException, match=r"'a' .* not one number"):
        logger.log_metrics({"a": torch.ones(2)})
    logger.finalize("failed")


def test_the_graph_is_logged_without_changing_the_run():
    def run(log_graph):
        model, logger = Model(batch_norm=True), TensorBoardLogger("logs", log_graph=log_graph, default_hp_metric=False)
        model.example_input_array = rows(2)
        trainer(logger=logger).fit(model)
        return EventAccumulator(logger.log_dir).Reload().Tags()["graph"], scalars(logger.log_dir)

    (without, expected), (has_graph, logs) = run(False), run(True)
    assert has_graph and not without
    assert logs == expected and "hp_metric" not in logs
