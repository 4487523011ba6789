"""`metrics.csv` survives foreign bytes, and new columns do not cost a rewrite each."""

import csv
import shutil
from pathlib import Path

import pytest
from kit import OneWeight, batches, trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fulmen.callbacks import ModelCheckpoint
from fulmen.loggers import CSVLogger, TensorBoardLogger
from fulmen.utils import storage

FILE = Path("logs/version_0/metrics.csv")


class NewKeys(OneWeight):
    def training_step(self, batch, batch_idx):
        self.log(f"key{self.global_step}", self.global_step + 1.0)
        return super().training_step(batch, batch_idx)


def rows():
    with FILE.open(errors="replace") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("place", [2, 3])
def test_a_line_that_is_not_utf8_does_not_stop_a_resume(place):
    def run(epochs):
        logger, saver = CSVLogger(".", "logs", version=0), ModelCheckpoint("saved")
        result = trainer(max_epochs=epochs, logger=logger, callbacks=[saver], log_every_n_steps=1)
        result.fit(NewKeys(), batches(1, 1), ckpt_path="last")

    run(1)
    lines = FILE.read_bytes().splitlines(keepends=True)
    FILE.write_bytes(b"".join([*lines[:place], b"caf\xe9\r\n", *lines[place:]]))
    run(2)
    assert [row["step"] for row in rows() if row["step"]] == ["0", "1", "2", "3"]


def test_an_attempt_that_ended_before_its_first_checkpoint_leaves_no_rows():
    class Failing(NewKeys):
        def on_train_epoch_end(self):
            raise ArithmeticError

    def run(model):
        loggers = [kind(".", "logs", version=0) for kind in (CSVLogger, TensorBoardLogger)]
        result = trainer(logger=loggers, callbacks=[ModelCheckpoint("saved")], log_every_n_steps=1)
        result.fit(model, batches(1, 1), ckpt_path="last")

    with pytest.raises(ArithmeticError):
        run(Failing())
    run(NewKeys())
    assert [row["step"] for row in rows()] == ["0", "1"]
    assert [event.step for event in EventAccumulator(str(FILE.parent)).Reload().Scalars("key0")] == [0, 1]

    shutil.rmtree("saved")  # rows that a checkpoint has covered are not an attempt's
    run(NewKeys())
    assert [row["step"] for row in rows()] == ["0", "1", "0", "1"]
    assert not list(FILE.parent.glob(".*"))


def test_a_new_key_at_each_step_is_one_rewrite_for_each_flush(monkeypatch):
    written, write = [], storage.atomic_write
    monkeypatch.setattr(storage, "atomic_write", lambda path: written.append(Path(path).name) or write(path))
    logger = CSVLogger(".", "logs", flush_logs_every_n_steps=20)
    trainer(logger=logger, log_every_n_steps=1).fit(NewKeys(), batches(*[1] * 64))

    assert written.count(FILE.name) == 4 + 3  # the first few are written at once
    assert [float(row[f"key{step}"]) for step, row in enumerate(rows())] == list(range(1, 65))
