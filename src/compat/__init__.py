"""Running code that imports Lightning on Fulmen."""

from .finder import install
from .script import run

__all__ = ["install", "run"]
