"""How much of each matrix runs. `make test` takes a part that has every behaviour, and `make test-long` all of it."""

import os

IS_FULL = bool(os.environ.get("FULMEN_FULL_MATRIX"))


def breadth(short, full):
    """The one for this run."""
    return full if IS_FULL else short
