"""The checkpoint format's version, and the checks and migrations that every load makes."""

from collections.abc import Mapping
from typing import Any

from ...errors import CheckpointError, DamagedCheckpointError

OWN_KEY = "fulmen"
"""The entry that Fulmen adds to Lightning's top-level keys."""

FORMAT_VERSION = 2

LEFT_OUT_KEY = "left_out"
"""Under `OWN_KEY`: for each entry of hyperparameters, the names of those that could not be pickled."""

STAMP_PREFIX = "fulmen-saved-at:"
"""Comes before the time of saving, so that the time can be found in a file without unpickling it."""


def checked(checkpoint: Any, name: object) -> dict[str, Any]:
    """Return what was read from `name` if it is a checkpoint that this release understands, in the present format."""
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("state_dict"), Mapping):
        raise DamagedCheckpointError(
            f"{name} is not a checkpoint of a Trainer: it has no 'state_dict' entry. If it holds bare weights, load "
            "them with module.load_state_dict(torch.load(path))."
        )
    version = checkpoint.get(OWN_KEY, {}).get("format", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{name} has the checkpoint format version {version}, but this release of Fulmen reads up to version "
            f"{FORMAT_VERSION}. Upgrade to the newer release that wrote it."
        )
    if version == 1:
        own = checkpoint[OWN_KEY]
        own.update({"resume": _migrated_point(own["resume"])} if own.get("resume") else {}, format=2)
    return checkpoint


def _migrated_point(point: dict[str, Any]) -> dict[str, Any]:
    """A resume point of format 1, which had other names for what is due, in format 2."""
    renamed = {
        "_step_plateau": "plateau_after_step",
        "_notify_epoch_end": "end_epoch",
        "_step_epoch_plateau": "plateau_after_epoch",
    }
    due = [renamed.get(task, task.removeprefix("_")) for task in point["progress"]["due"]]
    return point | {
        "progress": point["progress"] | {"due": due, "step_before_batch": point["progress"]["global_step"]},
        "cut": point.get("cut") and _migrated_point(point["cut"]),
    }


def mismatch(name: object, what: str, error: Exception) -> CheckpointError:
    """The error for a checkpoint that was saved from something else than what it is loaded into."""
    return CheckpointError(f"{name} does not match {what}. Build it as it was when the checkpoint was saved.\n{error}")
