"""The event file behind torch's `SummaryWriter`."""

from typing import Any


def is_writer_closed(writer: Any) -> bool:
    """Whether `close` was called, and nothing has been written since."""
    return getattr(writer, "all_writers", ()) is None


def open_file_writer(writer: Any) -> Any:
    """What appends summaries to the event file. A writer that was closed starts a new file."""
    return writer._get_file_writer()
