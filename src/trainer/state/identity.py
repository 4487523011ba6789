"""What tells one run's checkpoints from another's."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

_PREFIX = "fulmen-run:"


@dataclass(frozen=True)
class Identity:
    """Which run a call of `fit` is. Each checkpoint holds one, near its start.

    Attributes:
        token: Random, so that a Trainer knows the files of its own latest `fit`.
        fold: How many like runs this script has finished in the same place, before it asked for `"last"` again.
        task: The index in a SLURM job array.
        job: The SLURM job, which keeps its number when it is requeued.
        requeues: How often that has happened.
        command: A digest of the command line, as a job can run several.
        fit: How many calls of `fit` that command has made before.
        awaits_requeue: Whether the checkpoint was saved in order to requeue the job.
        experiment: A digest of the module's class and the hyperparameters, as they were when `fit` was called.
    """

    token: str = ""
    fold: int = 0
    task: str | None = None
    job: int | None = None
    requeues: int = 0
    command: str = ""
    fit: int = 0
    awaits_requeue: bool = False
    experiment: str = ""

    def as_text(self) -> str:
        """In a form that `found_in` can find in a pickle, without loading it."""
        return _PREFIX + json.dumps(asdict(self))

    @classmethod
    def found_in(cls, content: bytes) -> "Identity":
        """That of a checkpoint which starts with these bytes. Older checkpoints have the blank one."""
        found = re.search(_PREFIX.encode() + rb"(\{.*?\})", content)
        saved = json.loads(found[1]) if found else {}
        return cls(**{field.name: saved[field.name] for field in fields(cls) if field.name in saved})


def is_any_raised(before: Sequence[int | None], now: Sequence[int | None]) -> bool:
    """Whether one of some limits, such as `max_epochs`, is higher than it was. `None` and -1 are the highest."""
    heights = ([math.inf if limit in (None, -1) else limit or 0 for limit in limits] for limits in (before, now))
    return any(new > old for old, new in zip(*heights, strict=True))
