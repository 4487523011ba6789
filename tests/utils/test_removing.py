"""Deleting a folder checkpoint is one step, as far as its name goes."""

import multiprocessing
import os
from pathlib import Path

from fulmen.utils import storage


def test_a_kill_while_a_folder_is_removed_leaves_nothing_under_its_name():
    def die_while_removing():
        storage.delete = lambda *_: os._exit(0)
        storage.remove("saved/a.ckpt")

    Path("saved/a.ckpt").mkdir(parents=True)
    Path("saved/a.ckpt/meta.pt").touch()
    (process := multiprocessing.get_context("fork").Process(target=die_while_removing)).start()
    process.join()
    assert not Path("saved/a.ckpt").exists() and os.listdir("saved")
    storage.remove_abandoned_writes("saved")
    assert not os.listdir("saved")
