"""The writer of `torch.distributed.checkpoint` for any filesystem. That package is imported on demand."""

import functools
from collections.abc import Callable
from typing import Any


def shard_writer(folder: str, token: str, move: Callable[[Any, str, str], None], **options: Any) -> Any:
    """torch's writer for fsspec, with `token` in the name of each file.

    New shards can then lie beside those that they replace.

    Args:
        move: Renames a file, given the filesystem and both paths.
        options: The writer's own arguments.
    """
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

    class Writer(FsspecWriter):
        def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
            plans = super().prepare_global_plan(plans)
            for plan in plans:
                plan.storage_data.prefix += f"{token}_"
            return plans

    writer: Any = Writer(folder, **options)
    # torch's own functions for these take a path for a pattern, and so miss one with brackets.
    filesystem = writer.fs.fs
    writer.fs.rename = functools.partial(move, filesystem)
    writer.fs.rm_file = filesystem.rm_file
    return writer
