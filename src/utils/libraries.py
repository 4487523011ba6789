"""The oldest versions of other libraries whose models Fulmen can split, load and export."""

import sys

from packaging.version import Version
from torch import nn

from ..errors import MisconfigurationException

OLDEST = {"transformers": "5.3", "peft": "0.18"}


def require_libraries(module: nn.Module, feature: str) -> None:
    """Raise if the module holds a model of a library that is too old for the feature."""
    for name, oldest in OLDEST.items():
        version = _version_of(name)
        if version is not None and version.release < Version(oldest).release and holds_model_of(name, module):
            raise MisconfigurationException(
                f"{feature} needs {name} {oldest} or newer, but {version} is installed. Run "
                f"`pip install --upgrade {name}`."
            )


def check_built_empty(module: nn.Module) -> None:
    """Raise for transformers 5.0, the one version that leaves tied weights apart on the meta device."""
    version = _version_of("transformers")
    if version is not None and version.release[:2] == (5, 0) and any(each.is_meta for each in module.parameters()):
        require_libraries(module, "Building a model empty")


def _version_of(name: str) -> Version | None:
    """That of the library, if the program has imported it."""
    version = getattr(sys.modules.get(name), "__version__", None)
    return None if version is None else Version(version)


def holds_model_of(name: str, root: nn.Module) -> bool:
    """Whether the module, or a part of it, is of a class of that library or of a subclass."""
    kinds = {type(each) for each in root.modules()}
    return any(base.__module__.partition(".")[0] == name for kind in kinds for base in kind.__mro__)
