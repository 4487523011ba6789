"""What scripts for DeepSpeed call to turn a checkpoint into one file of weights."""

from typing import Any

from torch import Tensor

from ...errors import CheckpointError, MisconfigurationException
from ...plugins.io import serialization
from ...plugins.io.checkpoint_io import TorchCheckpointIO
from ...utils import storage
from ...utils.storage import Path
from ..state.format import OWN_KEY, checked

_OF_TRAINING = ("optimizer_states", "lr_schedulers")


def ds_checkpoint_dir(checkpoint_dir: Path, tag: str | None = None) -> str:
    """The path itself: Fulmen's checkpoints have no folder for a tag."""
    path = storage.absolute(checkpoint_dir)
    if storage.exists(f"{path}/latest"):
        raise CheckpointError(f"{path} was written by DeepSpeed itself. Convert it with the zero_to_fp32.py in it.")
    if tag not in (None, "checkpoint"):
        raise MisconfigurationException(f"tag={tag!r} names nothing in {path}, which holds one checkpoint. Remove it.")
    return path


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Path, output_file: Path, tag: str | None = None
) -> dict[str, Any]:
    """Write a checkpoint as one file, with float32 weights and no optimizers, and return what that holds."""
    path = ds_checkpoint_dir(checkpoint_dir, tag)
    if storage.absolute(output_file) == path:
        raise MisconfigurationException(f"The new file would replace {path} and its optimizers. Name another.")
    checkpoint = checked(serialization.load(path, "cpu", None), path)
    converted = {key: value for key, value in checkpoint.items() if key not in _OF_TRAINING}
    if OWN_KEY in converted:
        converted[OWN_KEY] = {key: value for key, value in converted[OWN_KEY].items() if key != "resume"}
    for name, value in converted["state_dict"].items():
        if isinstance(value, Tensor) and value.is_floating_point() and value.element_size() < 4:
            converted["state_dict"][name] = value.float()
    TorchCheckpointIO().save_checkpoint(converted, output_file)
    return converted
