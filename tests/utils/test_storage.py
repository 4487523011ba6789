"""Paths are never patterns, and one run's clearing up leaves another's files alone."""

import os
import subprocess
import time
from pathlib import Path

import fsspec
import pytest
from kit import OneWeight, Regression, batches, trainer

from fulmen.callbacks import ModelCheckpoint
from fulmen.loggers import CSVLogger
from fulmen.strategies import FSDPStrategy
from fulmen.utils import storage


@pytest.mark.parametrize("name", ["lr=[1]", "lr=*", "lr=?"])
@pytest.mark.parametrize("protocol", ["memory://", ""])
def test_a_folder_that_looks_like_a_pattern_saves_prunes_and_resumes(protocol, name, tmp_path):
    def run(folder, epochs):
        folder = f"{protocol}{tmp_path}/{folder}"
        result = trainer(max_epochs=epochs, callbacks=[ModelCheckpoint(folder)], logger=CSVLogger(folder, "logs"))
        result.logger.log_metrics({"epochs": epochs})
        result.fit(OneWeight(), batches(epochs), ckpt_path="last")
        return result.lightning_module.applied, storage.names_in(folder)

    run("lr=1", 1)
    run(name, 2)
    assert run(name, 3) == (7, ["epoch=2-step=3.ckpt", "logs"])
    assert storage.names_in(f"{protocol}{tmp_path}/lr=1") == ["epoch=0-step=1.ckpt", "logs"]


def test_so_does_a_sharded_checkpoint(tmp_path):
    class Listing(Regression):
        def on_train_end(self):
            self.names = storage.names_in("memory://b/lr=[1]")
            self.step = self.trainer.strategy.load_checkpoint(f"memory://b/lr=[1]/{self.names[0]}")["global_step"]

    strategy = FSDPStrategy(state_dict_type="sharded", start_method="fork")
    trainer(max_epochs=2, strategy=strategy, callbacks=[ModelCheckpoint("memory://b/lr=[1]")]).fit(model := Listing())
    assert (model.names, model.step) == (["epoch=1-step=8.ckpt"], 8)


@pytest.mark.parametrize("protocol", ["memory://", ""])
def test_a_name_has_one_claimant(protocol, tmp_path):
    path = f"{protocol}{tmp_path}/new/a.ckpt"
    assert [storage.claim(path), storage.claim(path)] == [True, False]
    storage.release(path)
    assert storage.claim(path)
    with fsspec.open(path, "wb") as file:
        file.write(b"1")
    storage.release(path)
    assert not storage.claim(path)
    assert storage.names_in(os.path.dirname(path)) == ["a.ckpt"]


def test_only_what_dead_processes_left_is_cleared_away(monkeypatch):
    def begin_to_write(name, host, pid):
        with monkeypatch.context() as patch:
            patch.setattr("socket.gethostname", lambda: host)
            patch.setattr(os, "getpid", lambda: pid)
            storage.claim(os.path.abspath(name))
            Path(storage.partial_path(name)).touch()

    (ended := subprocess.Popen(["true"])).wait()
    begin_to_write("alive", "here", os.getpid())
    begin_to_write("dead", "here", ended.pid)
    begin_to_write("far", "there", ended.pid)
    begin_to_write("old", "there", ended.pid)
    for path in Path().glob(".old.*"):
        os.utime(path, (time.time() - 3 * 24 * 3600,) * 2)
    monkeypatch.setattr("socket.gethostname", lambda: "here")
    storage.remove_abandoned_writes(".")
    assert sorted(name.split(".")[1] for name in os.listdir()) == ["alive", "alive", "far", "far"]


@pytest.mark.parametrize("protocol", ["memory://", ""])
def test_a_logger_clears_away_the_write_that_a_kill_cut_short(protocol, tmp_path, monkeypatch):
    logger = CSVLogger(f"{protocol}{tmp_path}", version=0)
    (ended := subprocess.Popen(["true"])).wait()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: ended.pid)
        left = storage.partial_path(f"{logger.log_dir}/metrics.csv")
    for path in (left, f"{logger.log_dir}/.insurance.claim"):
        with fsspec.open(path, "wb", auto_mkdir=True) as file:
            file.write(b"half")
    logger.log_metrics({"loss": 1.0})
    logger.finalize("success")
    assert [name for name in storage.names_in(logger.log_dir) if name[0] == "."] == [".insurance.claim"]
