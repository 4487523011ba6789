"""Hyperparameters: remembering the arguments that an object was built with."""

import copy
import dataclasses
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

from torch import nn

from ..errors import MisconfigurationException, PossibleUserWarning
from ..utils.messages import nearest, rank_zero_warn

_is_from_config = ContextVar("is_from_config", default=False)


class AttributeDict(dict[str, Any]):
    """A dict whose items are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no hyperparameter {name!r}.{nearest(name, self)}")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {self[name]}" for name in sorted(self, key=str))


@contextmanager
def building_from_config() -> Iterator[None]:
    """Modules among the hyperparameters are no mistake here, as they are saved as their configs."""
    token = _is_from_config.set(True)
    try:
        yield
    finally:
        _is_from_config.reset(token)


class HyperparametersMixin:
    """Gives a class `save_hyperparameters` and `hparams`."""

    __jit_unused_properties__: Sequence[str] = ["hparams", "hparams_initial"]

    _hparams: MutableMapping[str, Any]
    _hparams_initial: MutableMapping[str, Any]
    _hparams_name: str | None = None
    _log_hyperparams = False
    _class_path: str | None = None  # set if a config chose the class

    @property
    def hparams(self) -> Any:
        """The saved hyperparameters, as items and as attributes. Changes to them go into checkpoints."""
        return vars(self).setdefault("_hparams", AttributeDict())

    @property
    def hparams_initial(self) -> Any:
        """A copy of the hyperparameters as they were when they were saved."""
        return copy.deepcopy(vars(self).get("_hparams_initial", AttributeDict()))

    def save_hyperparameters(
        self, *args: Any, ignore: Sequence[str] | str | None = None, frame: FrameType | None = None, logger: bool = True
    ) -> None:
        """Keep the arguments of `__init__` in `hparams` and in checkpoints, for `load_from_checkpoint`.

        Args:
            args: The names of the arguments to keep (by default all), or one dict or namespace that holds them.
            ignore: The names of arguments to leave out.
            frame: The frame of `__init__`, when this is not called from there.
            logger: Whether loggers get the hyperparameters.
        """
        self._log_hyperparams = logger
        given = self._init_arguments(frame or sys._getframe(1))
        ignored = [ignore] if isinstance(ignore, str) else list(ignore or ())
        containers = [arg for arg in args if not isinstance(arg, str)]
        if containers:
            self._hparams_name = _name_of(containers[0], given)
            self._set_hparams({} if containers[0] is None else containers[0])
        else:
            for name in set(args) - given.keys():
                raise MisconfigurationException(
                    f"save_hyperparameters got {name!r}, which is no argument of __init__.{nearest(name, given)}"
                )
            self._hparams_name = "kwargs"
            self._set_hparams({name: given[name] for name in args or given})
        self.remove_ignored_hparams(ignored)
        if isinstance(self.hparams, dict) and not _is_from_config.get():
            for name, value in self.hparams.items():
                if isinstance(value, nn.Module) and any(each.requires_grad for each in value.parameters()):
                    rank_zero_warn(
                        f"The hyperparameter {name!r} is a module, so checkpoints hold its weights twice and load only "
                        f"with weights_only=False. Call save_hyperparameters(ignore=[{name!r}]).",
                        PossibleUserWarning,
                    )
        self._hparams_initial = _copy_if_possible(self.hparams)

    def remove_ignored_hparams(self, ignore_list: Iterable[str]) -> None:
        """Drop these names from `hparams`."""
        for name in ignore_list:
            if name in self.hparams:
                del self.hparams[name]

    def _set_hparams(self, given: Any) -> None:
        if isinstance(given, Namespace):
            given = vars(given)
        elif dataclasses.is_dataclass(given):
            given = {self._hparams_name or "config": given}
            self._hparams_name = "kwargs"
        if not isinstance(given, MutableMapping):
            raise MisconfigurationException(
                "save_hyperparameters takes argument names, or one dict or namespace, but got a "
                f"{type(given).__name__}."
            )
        if isinstance(given, dict) and isinstance(self.hparams, dict):
            self.hparams.update(given)
        else:  # such as an OmegaConf config, which has attribute access of its own
            self._hparams = given

    def _init_arguments(self, start: FrameType) -> dict[str, Any]:
        """The arguments of every `__init__` now running on this object. A subclass's win over its parents'."""
        if dataclasses.is_dataclass(self):
            return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}
        arguments: dict[str, Any] = {}
        frame: FrameType | None = start
        while frame is not None:
            names, _, keywords, values = inspect.getargvalues(frame)
            if frame.f_code.co_name == "__init__" and names and values.get(names[0]) is self:
                arguments.update({name: values[name] for name in names[1:] if name in values})
                arguments.update(values.get(keywords or "", {}))
            frame = frame.f_back
        return arguments


def _name_of(container: Any, arguments: dict[str, Any]) -> str | None:
    """The argument that is `container`, or that it was made from, perhaps with defaults added."""
    same = [name for name, value in arguments.items() if value is container]
    items = vars(container) if isinstance(container, Namespace) else container
    mappings = {name: value for name, value in arguments.items() if isinstance(value, Mapping)}
    if isinstance(items, Mapping):
        same += [name for name, value in mappings.items() if value.keys() == items.keys()]
        same += [name for name, value in mappings.items() if value and name not in items and _is_part(value, items)]
    return next(iter(same), None)


def _is_part(part: Mapping[Any, Any], whole: Mapping[Any, Any]) -> bool:
    def is_kept(key: Any, value: Any) -> bool:
        return key in whole and (whole[key] is value or isinstance(value, Mapping) or repr(whole[key]) == repr(value))

    return all(is_kept(key, value) for key, value in part.items())


def _copy_if_possible(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # such as a lock, or a tensor in the middle of a graph
        return copy.copy(value)
