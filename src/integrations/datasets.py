"""The streams of Hugging Face's `datasets`. Any other data set passes through these unchanged."""

from typing import Any


def forget_saved_position(stream: Any) -> None:
    """A stream would start every later pass of an epoch at the position that it was once given."""
    if getattr(stream, "_starting_state_dict", None):
        stream._starting_state_dict = None


def shares_epoch_with_workers(stream: Any) -> bool:
    """Whether the stream keeps its epoch in shared memory, so that its copies in workers follow `set_epoch`."""
    epoch: Any = getattr(stream, "_epoch", None)
    return hasattr(epoch, "is_shared") and bool(epoch.is_shared())
