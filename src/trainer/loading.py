"""`load_from_checkpoint`: building a module or data module from a checkpoint's hyperparameters."""

import ast
import csv
import inspect
import io
import os
from functools import wraps
from typing import IO, TYPE_CHECKING, Any, TypeVar, cast

import torch

from ..errors import MisconfigurationException
from ..plugins.io import serialization
from ..utils.instantiation import check_harmless, class_paths, instantiate_module
from ..utils.messages import nearest, rank_zero_warn
from ..utils.moved_classes import migrate_config
from ..utils.secrets import without_secrets
from ..utils.storage import Path, get_filesystem
from ..weights.state_dicts import load_clean_state_dict
from .hparams import building_from_config
from .state import trained_only
from .state.format import LEFT_OUT_KEY, OWN_KEY, checked, mismatch

Source = Path | IO[bytes]
T = TypeVar("T")


if TYPE_CHECKING:
    from builtins import classmethod as classmethod_only
else:

    class classmethod_only(classmethod):
        """Refuses a call on an instance, which would seem to load into it and leave it as it was."""

        def __get__(self, instance: object, owner: type | None = None) -> Any:
            method = super().__get__(instance, owner)

            @wraps(method)
            def refuse(*args: Any, **kwargs: Any) -> None:
                raise TypeError(
                    f"{method.__name__} builds a new object and would leave this one as it is. Call it on the class "
                    f"and use the result: loaded = {type(instance).__name__}.{method.__name__}(...)."
                )

            return method if instance is None else refuse


__all__ = ["classmethod_only", "load_datamodule", "load_module", "read_hparams_file"]


def load_module(
    cls: type[T],
    source: Source,
    map_location: Any,
    hparams_file: Path | None,
    strict: bool | None,
    weights_only: bool | None,
    kwargs: dict[str, Any],
) -> T:
    """See `LightningModule.load_from_checkpoint`."""
    checkpoint = _read(source, map_location, weights_only)
    module = _build(cls, checkpoint, hparams_file, kwargs, weights_only is False)
    if strict is not None and vars(module).get("strict_loading") not in (None, strict):
        raise MisconfigurationException(
            f"strict={strict} contradicts the module's strict_loading. Set only one of them."
        )
    module.configure_model()
    trained_only.complete(module, checkpoint, source, lambda own: [own])
    module.on_load_checkpoint(checkpoint)
    state = checkpoint["state_dict"]
    try:
        keys = load_clean_state_dict(module, state, module._loads_strictly if strict is None else strict)
    except RuntimeError as error:
        raise mismatch(source, f"this {cls.__name__}", error) from error
    if getattr(keys, "missing_keys", None):
        rank_zero_warn(f"{source} has no values for {keys.missing_keys}, so these stay as they were built.")
    if getattr(keys, "unexpected_keys", None):
        rank_zero_warn(f"{cls.__name__} has no place for {keys.unexpected_keys} of {source}, so these are left out.")
    device = next((value.device for value in state.values() if isinstance(value, torch.Tensor)), "cpu")
    if map_location is None and (saved_from := checkpoint.get(OWN_KEY, {}).get("device")):
        device = _on_saved_device_if_present(torch.UntypedStorage(1), saved_from).device
    module.to(device)
    return cast(T, module)


def load_datamodule(
    cls: type[T],
    source: Source,
    map_location: Any,
    hparams_file: Path | None,
    weights_only: bool | None,
    kwargs: dict[str, Any],
) -> T:
    """See `LightningDataModule.load_from_checkpoint`."""
    checkpoint = _read(source, map_location, weights_only)
    datamodule = _build(cls, checkpoint, hparams_file, kwargs, weights_only is False)
    if cls.__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[cls.__qualname__])
    return cast(T, datamodule)


def _read(source: Source, map_location: Any, weights_only: bool | None) -> dict[str, Any]:
    map_location = _on_saved_device_if_present if map_location is None else map_location
    if isinstance(source, str | os.PathLike):
        return checked(serialization.load(source, map_location, weights_only), source)
    return checked(serialization.load_stream(source, repr(source), map_location, weights_only), source)


def _on_saved_device_if_present(storage: Any, location: str) -> Any:
    try:
        return torch.serialization.default_restore_location(storage, location)
    except RuntimeError:
        return storage


def _build(
    cls: Any, checkpoint: dict[str, Any], hparams_file: Path | None, given: dict[str, Any], trusted: bool
) -> Any:
    if hparams_file is not None:
        checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY] = read_hparams_file(hparams_file)
    saved = checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
    parameters = dict(list(inspect.signature(cls.__init__).parameters.items())[1:])
    named = [name for name, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    left_out = checkpoint.get(OWN_KEY, {}).get(LEFT_OUT_KEY, {}).get(cls.CHECKPOINT_HYPER_PARAMS_KEY, [])
    unknown = sorted(given.keys() - {*named, *saved, *left_out})
    if unknown and not takes_any:
        raise _WrongArguments(
            f"{cls.__name__} has no argument {unknown[0]!r}.{nearest(unknown[0], named)} Correct it or leave it out."
        )
    saved.update(given)
    saved.pop("_class_path", None)  # Lightning's command line adds it
    is_from_cli = saved.pop("_instantiator", None) is not None
    arguments = {name: value for name, value in saved.items() if takes_any or name in named}
    container = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME)
    if container in named and container not in given:  # `save_hyperparameters(config)` kept the items of one argument
        kind = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_TYPE)
        arguments = {name: value for name, value in arguments.items() if name in named or name in given}
        arguments[container] = kind(saved) if callable(kind) else saved
    takes_all = takes_any or container in named
    lost = [name for name in left_out if name not in saved and container not in given and (takes_all or name in named)]
    if lost:
        raise _WrongArguments(
            f"{cls.__name__} was trained with {lost}, which could not be pickled, so the checkpoint does not hold "
            f"them. Pass them to load_from_checkpoint, as in {lost[0]}=..."
        )
    missing = [name for name in named if name not in arguments and parameters[name].default is inspect.Parameter.empty]
    if missing:
        raise _WrongArguments(
            f"{cls.__name__} needs the arguments {missing}, which the checkpoint does not hold. Pass them to "
            "load_from_checkpoint. To have them saved, call self.save_hyperparameters() in __init__. Secrets such as "
            "tokens are never saved."
        )
    if is_from_cli and any(class_paths(arguments)):
        arguments = migrate_config(arguments)
        if not trusted:
            check_harmless(arguments)
        with building_from_config():
            return instantiate_module(cls, arguments)
    expected = {name: value for name, value in saved.items() if name not in arguments}
    built = cls(**arguments)
    if unfilled := [name for name in named if name not in arguments]:
        _check_nothing_is_lost(built, expected, unfilled)
    return built


def _check_nothing_is_lost(built: Any, saved: dict[str, Any], unfilled: list[str]) -> None:
    """`__init__` can make hyperparameters from an argument in a way that cannot be undone."""
    plain = {name: value for name, value in saved.items() if isinstance(value, int | float | str | None)}
    hparams = without_secrets(built.hparams)
    now = {name: hparams[name] for name in plain if name in hparams}
    if lost := [f"{name}={now[name]!r} for {plain[name]!r}" for name in now if repr(now[name]) != repr(plain[name])]:
        raise _WrongArguments(
            f"{type(built).__name__} was built with other hyperparameters than were saved ({', '.join(lost)}), as the "
            f"checkpoint does not hold the arguments {unfilled}. Pass them to load_from_checkpoint."
        )


class _WrongArguments(MisconfigurationException, TypeError):
    """Also a `TypeError`, as the call itself would raise."""


def read_hparams_file(path: Path) -> dict[str, Any]:
    """The hyperparameters in a YAML file, or in a CSV file of names and values."""
    import yaml

    name = os.fspath(path)
    if not name.lower().endswith((".yaml", ".yml", ".csv")):
        raise MisconfigurationException(f"hparams_file={name!r} must be a .yaml, .yml or .csv file.")
    text = get_filesystem(name).cat_file(name).decode("utf-8-sig")
    if name.lower().endswith(".csv"):
        return {key: literal(value) for key, value in list(csv.reader(io.StringIO(text)))[1:]}
    return dict(yaml.full_load(text) or {})


def literal(text: str) -> Any:
    """The Python value that `text` spells, or else the text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
