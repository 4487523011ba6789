"""Where checkpoints go by default, and what their files are called."""

import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from ...errors import MisconfigurationException
from ...utils import storage
from ..state.settings import Settings

NON_FINITE = "non-finite"
"""The name of the file for weights that have become NaN or infinite. `"last"` passes over it."""


def default_folder(trainer: Settings) -> str:
    """`checkpoints` in the first logger's folder for this run, or else in `default_root_dir`."""
    if not trainer.loggers:
        return storage.absolute(os.path.join(trainer.default_root_dir, "checkpoints"))
    logger = trainer.loggers[0]
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    root = trainer.default_root_dir if logger.save_dir is None else logger.save_dir
    return storage.absolute(os.path.join(root, str(logger.name or ""), version, "checkpoints"))


def folder_and_depth(dirpath: str, template: str) -> tuple[str, int]:
    """Where a template's files are: below which folder, and by how many levels at most."""
    fixed = template.partition("{")[0].rpartition("/")[0]
    return without_detours(os.path.join(dirpath, fixed)) if fixed else dirpath, template[len(fixed) + 1 :].count("/")


def without_detours(path: str) -> str:
    """A path or URL without `..`, which leads through a folder that need not exist."""
    protocol, separator, rest = path.rpartition("://")
    if ".." in rest.split("/"):
        return protocol + separator + posixpath.normpath(rest)
    return path


def requeue_checkpoints(trainer: Settings) -> list[str]:
    """What SLURM jobs without a `ModelCheckpoint` saved before they were requeued. The names are Lightning's."""
    names = storage.names_in(root := trainer.default_root_dir)
    return [os.path.join(root, name) for name in names if re.fullmatch(r"hpc_ckpt_\d+\.ckpt", name)]


def fill_in(template: str, metrics: Mapping[str, Any], equals: str | None) -> str:
    """Replace each `{name:format}` by the metric's value, or 0, after `name` and `equals` if that is given."""

    def value_of(field: re.Match[str]) -> str:
        name = field[1]
        style = field[2] or ""
        try:
            return ("" if equals is None else name + equals) + format(metrics.get(name, 0), style)
        except ValueError as error:
            raise MisconfigurationException(
                f"ModelCheckpoint: {field[0]} in filename={template!r} cannot show {metrics.get(name, 0)}: {error}. "
                f"Use a format such as {{{name}:.3f}}."
            ) from error

    return re.sub(r"\{([^{}:]+)(?::([^{}]*))?\}", value_of, template)


def link(path: str, target: str) -> None:
    """Make `path` a relative link to `target`, in one step."""
    partial = storage.partial_path(path)
    os.symlink(os.path.relpath(target, os.path.dirname(path)), partial)
    if os.path.isdir(path) and not os.path.islink(path):
        storage.remove(path)
    os.replace(partial, path)
