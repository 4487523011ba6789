"""Putting new files into a local folder that also holds others, so that a kill leaves a set that belongs together."""

import os
import secrets
import shutil
from collections.abc import Sequence

from ...utils import storage

_SWITCH_PREFIX = ".switch-"


def replace_in_turn(folder: str, staged: str, new: Sequence[str], old: Sequence[str]) -> None:
    """Move the files `new` from `staged` into the folder, one after the other, and then delete the files `old`."""
    for name in new:
        os.replace(os.path.join(staged, name), os.path.join(folder, name))
        storage.sync_folder(folder)
    for name in old:
        storage.remove(os.path.join(folder, name))
    _remove_switches(folder)


def replace_together(folder: str, staged: str, new: Sequence[str], old: Sequence[str]) -> None:
    """The same, but a reader sees all of them change at once.

    For a moment, each name is a symbolic link that leads through one further link, and that one is switched from the
    earlier files to the staged ones.
    """
    switch = os.path.join(folder, _SWITCH_PREFIX + secrets.token_hex(4))
    current = os.path.join(switch, "current")
    earlier = [name for name in (*new, *old) if os.path.exists(os.path.join(folder, name))]
    try:
        os.makedirs(os.path.join(switch, "old"))
        os.symlink("old", current)
        for name in earlier:
            os.link(os.path.realpath(os.path.join(folder, name)), os.path.join(switch, "old", name))
    except OSError:
        # The file system has no links. Without a config, a reader at least fails rather than mix the two models.
        shutil.rmtree(switch, ignore_errors=True)
        configs = [name for name in new if name.endswith("config.json")]
        for name in configs:
            storage.remove(os.path.join(folder, name))
        replace_in_turn(folder, staged, [name for name in new if name not in configs], old)
        replace_in_turn(folder, staged, configs, [])
        return

    os.rename(staged, os.path.join(switch, "new"))
    for name in (*new, *old):
        _link(os.path.join(os.path.basename(switch), "current", name), os.path.join(folder, name), switch)
    storage.sync_folder(folder)
    _link("new", current, switch)
    storage.sync_folder(switch)

    # A file that is moved out of the switch takes the place of the only link that leads to it.
    replace_in_turn(folder, os.path.join(switch, "new"), new, old)


def _link(target: str, path: str, scratch: str) -> None:
    """Make `path` a symbolic link in one step, whatever it was."""
    temporary = os.path.join(scratch, "link")
    os.symlink(target, temporary)
    os.replace(temporary, path)


def _remove_switches(folder: str) -> None:
    """Also those of killed processes, once no file leads into them."""
    names = os.listdir(folder)
    links = [os.path.join(folder, name) for name in names if os.path.islink(os.path.join(folder, name))]
    into_switches = {link: os.readlink(link) for link in links if os.readlink(link).startswith(_SWITCH_PREFIX)}
    needed = {target.partition(os.sep)[0] for link, target in into_switches.items() if os.path.exists(link)}
    for link in into_switches:
        if not os.path.exists(link):
            os.remove(link)
    for name in names:
        if name.startswith(_SWITCH_PREFIX) and name not in needed:
            shutil.rmtree(os.path.join(folder, name), ignore_errors=True)
