"""OmegaConf's configs, of which each part knows its parent."""

from typing import Any


def root_config(config: Any) -> Any:
    """The outermost config that this one is a part of, or else itself."""
    return config._get_root()
