"""The oldest versions of other libraries whose models Fulmen can split, load and export."""

import sys

from packaging.version import Version
from torch import nn

from ..errors import MisconfigurationException

OLDEST = {"transformers": "5.0", "peft": "0.18"}


def require_library(name: str, feature: str) -> None:
    """Raise if the program has imported a version of the library that is too old for the feature."""
    version = getattr(sys.modules.get(name), "__version__", None)
    if version is not None and Version(version).release < Version(OLDEST[name]).release:
        raise MisconfigurationException(
            f"{feature} needs {name} {OLDEST[name]} or newer, but {version} is installed. Run "
            f"`pip install --upgrade {name}`."
        )


def holds_model_of(name: str, root: nn.Module) -> bool:
    """Whether the module, or a part of it, is of a class of that library or of a subclass."""
    kinds = {type(each) for each in root.modules()}
    return any(base.__module__.partition(".")[0] == name for kind in kinds for base in kind.__mro__)
