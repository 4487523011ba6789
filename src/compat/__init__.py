"""Running code that imports Lightning on Fulmen, and opening pickles whose classes have moved."""

from ..utils.moved_classes import Unpickler
from .finder import install
from .script import run

__all__ = ["Unpickler", "install", "run"]
