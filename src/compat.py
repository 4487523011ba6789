"""Running code that imports Lightning on Fulmen."""

from .trainer.compat.finder import install
from .trainer.compat.script import run

__all__ = ["install", "run"]
