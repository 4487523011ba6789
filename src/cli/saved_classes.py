"""The classes that a checkpoint names for its module and data module."""

import pkgutil
from typing import Any

from ..trainer.state.format import OWN_KEY
from ..utils.instantiation import imported_already


def saved_class_path(checkpoint: dict[str, Any], hparams_key: str) -> str | None:
    """The class that a config chose for the owner of these hyperparameters. Lightning keeps it among them."""
    own = checkpoint.get(OWN_KEY, {}).get("classes", {}).get(hparams_key)
    path = own or (checkpoint.get(hparams_key) or {}).get("_class_path")
    return None if path is None else str(path)


def unusable(path: str, base: type, trusted: bool) -> str | None:
    """Why the class cannot be built, as the end of a sentence. Only a trusted checkpoint may cause an import."""
    try:
        found = pkgutil.resolve_name(path) if trusted else imported_already(path)
    except (ImportError, AttributeError, ValueError) as error:
        return f"which cannot be imported ({error})."
    if found is None:
        return "which is not imported, and only --weights_only=false lets a checkpoint import code."
    if isinstance(found, type) and issubclass(found, base):
        return None
    return f"which is no {base.__name__}."
