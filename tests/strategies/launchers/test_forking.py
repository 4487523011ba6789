"""A fork copies the locks that the parent's threads hold, so those must be idle until the last rank is forked."""

import multiprocessing.context
import time
from pathlib import Path

from fulmen.plugins import LightningEnvironment
from fulmen.strategies.launchers.launcher import Launcher
from fulmen.strategies.launchers.spawn import SpawnLauncher


def test_no_rank_begins_before_all_are_forked(monkeypatch):
    start = multiprocessing.context.ForkProcess.start

    def slowly(process):
        Path(f"{process.name}.forked").touch()
        start(process)
        time.sleep(0.2)

    monkeypatch.setattr(multiprocessing.context.ForkProcess, "start", slowly)
    monkeypatch.setattr(Launcher, "spawned_by", Launcher.spawned_by)
    launcher = SpawnLauncher("fork", 3, LightningEnvironment())
    assert launcher.launch(lambda: len(list(Path().glob("*.forked")))) == 3
