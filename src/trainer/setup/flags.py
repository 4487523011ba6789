"""Checking the values of the Trainer's flags."""

import functools
import inspect
import numbers
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ParamSpec

import torch

from ...errors import MisconfigurationException
from ...utils.messages import nearest, unknown_choice
from ..callbacks.timer import as_timedelta
from ..loading import literal

P = ParamSpec("P")

_REPLACED = {
    "gpus": "Use accelerator='gpu' and devices.",
    "num_processes": "Use accelerator='cpu' and devices.",
    "resume_from_checkpoint": "Pass ckpt_path to fit.",
    "checkpoint_callback": "Use enable_checkpointing, and pass a ModelCheckpoint in callbacks.",
    "replace_sampler_ddp": "Use use_distributed_sampler.",
    "model_registry": "Fulmen has no model registry. Give ModelCheckpoint a dirpath, which may be a URL.",
}


def completing_flags(init: Callable[P, None]) -> Callable[P, None]:
    """Take flags that were not passed from `PL_TRAINER_<FLAG>`, and suggest the right keyword for a misspelt one."""
    known = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        if kwargs.get("model_registry") is None:
            kwargs.pop("model_registry", None)
        for name in known:
            if name not in kwargs and (text := os.environ.get(f"PL_TRAINER_{name.upper()}")):
                kwargs[name] = literal(text)
        for name in kwargs.keys() - known:
            advice = f" {_REPLACED[name]}" if name in _REPLACED else nearest(name, known)
            raise _UnknownFlag(f"The Trainer has no flag {name!r}.{advice}")
        init(*args, **kwargs)

    return checked


class _UnknownFlag(MisconfigurationException, TypeError):
    """Also a `TypeError`, as Python itself would raise."""


def whole(flag: str, value: Any, least: int, default: Any = None) -> Any:
    """`value` as an int of at least `least`, or `default` for `None`."""
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= least or value % 1:
        raise MisconfigurationException(f"{flag}={value!r} is not valid. Give a whole number from {least}.")
    return int(float(value))


def switch(flag: str, value: Any, default: Any = None) -> Any:
    """`value` as a bool, or `default` for `None`. A string such as `"false"` would count as true, so it is refused."""
    if value not in (None, True, False):
        raise MisconfigurationException(f"{flag}={value!r} is not valid. Give True or False.")
    return default if value is None else bool(value)


def share_or_count(flag: str, value: Any, default: float = 1.0) -> int | float:
    """A fraction from 0.0 to 1.0, or a number of batches."""
    if value is None:
        return default
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if not isinstance(value, numbers.Integral) and 0 <= float(value) <= 1:
            return float(value)
        if float(value) >= 0 and value % 1 == 0:
            return int(float(value))
    raise MisconfigurationException(
        f"{flag}={value!r} is not valid. Give a fraction from 0.0 to 1.0, or a whole number of batches."
    )


def micro_batch_size(value: Any) -> int | str | None:
    """A number of samples, `"auto"` or `None`."""
    if isinstance(value, str) and value != "auto":
        raise MisconfigurationException(f"micro_batch_size={value!r} is not valid. Give a whole number, or 'auto'.")
    size: int | str | None = value if value == "auto" else whole("micro_batch_size", value, 1)
    return size


def validation_interval(value: Any, every_n_epoch: int | None) -> int | float | timedelta:
    """`val_check_interval` as a fraction of an epoch, a number of batches or a time."""
    if isinstance(value, str | dict | timedelta):
        return as_timedelta("val_check_interval", value)
    interval = share_or_count("val_check_interval", value)
    if not interval:
        raise MisconfigurationException(
            "val_check_interval=0 is not valid. For no validation, use limit_val_batches=0."
        )
    if every_n_epoch is None and isinstance(interval, float) and value is not None:
        raise MisconfigurationException(
            f"With check_val_every_n_epoch=None, val_check_interval counts batches, but it is the fraction {value}. "
            "Give a whole number."
        )
    return interval


def refuse_with_barebones(**flags: Any) -> None:
    """Raise if one of the flags that `barebones=True` turns off was turned on."""
    for flag, value in flags.items():
        if value:
            raise MisconfigurationException(
                f"barebones=True turns off all that slows a step, but {flag}={value!r} asks for some. Remove one."
            )


def set_determinism(deterministic: bool | str | None, benchmark: bool | None) -> None:
    """Set torch's process-wide switches. `None` leaves one as it is."""
    if deterministic not in (None, True, False, "warn"):
        raise unknown_choice("deterministic", deterministic, (True, False, "warn"))
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS needs it to repeat its results
        benchmark = bool(benchmark)
    if deterministic or (deterministic is False and torch.are_deterministic_algorithms_enabled()):
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    if benchmark is not None:
        torch.backends.cudnn.benchmark = benchmark
