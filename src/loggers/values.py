"""Bringing metrics and hyperparameters into the shapes that log files and clients take."""

import dataclasses
import inspect
import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import MisconfigurationException
from ..utils.secrets import without_secrets
from ..utils.storage import Path, atomic_write


def prefixed(metrics: Mapping[str, Any], prefix: str, separator: str = "-") -> Mapping[str, Any]:
    """The metrics with a prefix before each name."""
    if prefix:
        return {f"{prefix}{separator}{name}": value for name, value in metrics.items()}
    return metrics


def number(name: str, value: Any) -> float:
    """A metric as a Python number."""
    if type(value) is float or type(value) is int:
        return value
    try:
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return value.item()
        return float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MisconfigurationException(
            f"The metric {name!r} is {value!r}, which is not one number. Reduce it first, for example with .mean()."
        ) from error


def as_dict(params: Any) -> dict[str, Any]:
    """Hyperparameters as a dict, whichever container they came in."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(params):
        return dict(omegaconf.OmegaConf.to_container(params, resolve=True))
    if dataclasses.is_dataclass(params):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    return dict(vars(params) if isinstance(params, Namespace) else params or {})


def plain(value: Any) -> Any:
    """A value made of dicts, lists, numbers and text only, without secrets. Other objects become their name or text."""
    # Twice, as an object's text hides the names of its attributes, and a config may fill in values only when read.
    return without_secrets(_plain(without_secrets(value)))


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic) or (isinstance(value, Tensor) and not value.ndim):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping | Namespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        return {str(key): _plain(each) for key, each in as_dict(value).items()}
    if isinstance(value, list | tuple) or type(value).__name__ == "ListConfig":
        return [_plain(each) for each in value]
    if inspect.isclass(value) or inspect.isroutine(value):
        return getattr(value, "__name__", str(value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value)


def flat(params: Mapping[Any, Any], separator: str = "/") -> dict[str, Any]:
    """Nested dicts as one, with joined keys."""
    result: dict[str, Any] = {}
    for key, value in params.items():
        if isinstance(value, Mapping) and value:
            result |= {f"{key}{separator}{name}": each for name, each in flat(value, separator).items()}
        else:
            result[str(key)] = value
    return result


def save_hparams_to_yaml(config_yaml: Path, hparams: Any) -> None:
    """Write hyperparameters to a YAML file that any safe loader reads."""
    import yaml

    with atomic_write(config_yaml) as file:
        file.write(yaml.safe_dump(plain(as_dict(hparams)), sort_keys=False, allow_unicode=True).encode())
