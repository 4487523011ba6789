"""All host state that a step can read or change, found from its code and objects without running it."""

from __future__ import annotations

import inspect
import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from ...plugins.metric_objects import is_metric, is_metric_collection
from ...plugins.precision import Precision
from ...plugins.random_state import is_generator
from ...strategies import Strategy
from ..callbacks.callback import Callback
from ..datamodule import LightningDataModule
from ..loggers.logger import Logger
from ..module import LightningModule
from .guards import PLAIN, Guards
from .mentions import Mentions, global_names
from .obstacle import Authors

if TYPE_CHECKING:
    from ..trainer import Trainer

_MOST_ITEMS, _MOST_ELEMENTS = 4096, 65536
"""Of larger lists and arrays of numbers only the size is guarded, as the guards run before every replay."""

_BY_NAME = (LightningModule, LightningDataModule, Callback, Precision, Strategy)
"""These hold much that a step never sees, so only attributes that its code names count. Of other objects, all do."""

_CLOSED = (Dataset, DataLoader, DistributedDataParallel, Logger, logging.Logger)
_MEMBERS = ("_modules", "_parameters", "_buffers")
_IMPLICIT = {"forward", "backward", "training", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks"}
_IMPLICIT |= {"_backward_pre_hooks", *_MEMBERS}
_NOT_IN_A_STEP = {"__init__", "__post_init__", "__repr__", "__str__", "__getstate__", "__setstate__", "__deepcopy__"}
_BOOKKEEPING = (
    *("_state_dict_", "_load_state_dict_", "_non_persistent_", "_forward_hooks_", "_forward_pre_hooks_"),
    *("_is_full_backward_hook", "_per_optimizer_states", "_opt_called"),
)
_PARTS = {
    MethodType: ("__func__", "__self__"),
    BuiltinFunctionType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_BEHIND = {"hparams": "_hparams", "device": "_device", "dtype": "_dtype", "lr_schedulers": "lr_scheduler_configs"}
_OF_TRAINER = {"current_epoch", "optimizers", "lr_scheduler_configs"}
"""What a module reads from its Trainer without naming that."""


class Reach:
    """Guards what can be reached from some functions and objects. It errs towards too much.

    Attributes:
        mentions: The names in the code that was reached.
        guards: The state that was reached.
        generators: The host's random generators among it, by their paths.
        metrics: The torchmetrics objects among it, which are not looked into.
        unguardable: The paths of iterators, files and clocks, whose state cannot be seen.
    """

    def __init__(self, trainer: Trainer, roots: Mapping[str, Any], names: set[str], fed: list[dict[str, Any]]) -> None:
        """`names` are read for sure. The rates of the parameter groups in `fed` reach a graph as tensors."""
        self.mentions, self.guards = Mentions(), Guards()
        self.generators: dict[str, Any] = {}
        self.metrics: list[Any] = []
        self.unguardable: list[str] = []
        self._trainer, self._authors = trainer, Authors(trainer.lightning_module)
        self._device_type = trainer.strategy.root_device.type
        self._fed = {id(group) for group in fed}
        self._queue = deque(roots.items())
        self._seen: dict[int, Any] = {}
        self._namespaces: list[tuple[str, Mapping[str, Any], set[str], bool]] = []
        self._unread_of_trainer = {name for name in dir(trainer) if _is_setting(trainer, name)}
        self.mentions.strings |= names | _IMPLICIT
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            self._follow_names()
        if "param_groups" in self.mentions and "lr" in self.mentions:
            for index, group in enumerate(fed):
                self.guards.item(f"optimizer.param_groups[{index}]['lr']", group, "lr")

    def _follow_names(self) -> None:
        mentions = self.mentions
        mentions.strings |= {behind for name, behind in _BEHIND.items() if name in mentions}
        for path, namespace, unread, is_guarded in self._namespaces:
            for name in sorted(name for name in unread if self._is_read(name)):
                unread.remove(name)
                self._attribute(path, namespace, name, is_guarded)
        knows_trainer = "trainer" in mentions or id(self._trainer) in self._seen
        for name in sorted(self._unread_of_trainer):
            if name in mentions and (knows_trainer or name in _OF_TRAINER):
                self._unread_of_trainer.remove(name)
                self._computed(f"trainer.{name}", partial(_setting, self._trainer, name))

    def _is_read(self, name: str) -> bool:
        if name in self.mentions or (name.startswith("__") and name.endswith("__")):
            return name not in _NOT_IN_A_STEP and name != "_trainer"
        return not hasattr(LightningModule, name) and not hasattr(Callback, name) and self.mentions.may_build(name)

    def _attribute(self, path: str, namespace: Mapping[str, Any], name: str, is_guarded: bool = True) -> None:
        if is_guarded:
            self.guards.item(f"{path}.{name}", namespace, name)
        if name in _MEMBERS and isinstance(members := namespace[name], dict):
            self.guards.size(f"{path}.{name}", members)
            for member in members:
                self._attribute(path, members, member)
        elif is_guarded or hasattr(namespace[name], "__get__"):
            self._queue.append((f"{path}.{name}", namespace[name]))

    def _computed(self, path: str, getter: Any) -> None:
        self.guards.result(path, getter)
        self._queue.append((path, getter()))

    def _by_name(self, path: str, namespace: Mapping[str, Any], is_guarded: bool = True) -> None:
        unread = {name for name in namespace if isinstance(name, str)}
        is_meaningful = {name for name in unread if not name.startswith("__") or callable(namespace[name])}
        self._namespaces.append((path, namespace, is_meaningful, is_guarded))

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, str) and value.isidentifier():
            self.mentions.strings.add(value)
        if isinstance(value, PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor | np.ndarray):
            self._visit_array(path, value)
        elif is_generator(value):
            self.generators[path] = value
        elif is_metric(value) or is_metric_collection(value):
            self.metrics += [each for each in value.modules() if is_metric(each) or is_metric_collection(each)]
        elif value is time or (isinstance(value, Iterator) and not self._is_users(type(value))):
            self.unguardable.append(path)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif type(value) in _PARTS:
            self._queue += [(path, getattr(value, part)) for part in _PARTS[type(value)]]
        elif isinstance(value, ModuleType):
            if self._is_users(value):
                self._by_name(value.__name__, vars(value))
        elif isinstance(value, type):
            self._visit_class(value)
        elif value is not self._trainer and not isinstance(value, _CLOSED):
            self._visit_items(path, value)
            self._visit_attributes(path, value)

    def _is_users(self, owner: type | ModuleType) -> bool:
        return self._authors.is_user(self._authors.file_of(owner))

    def _visit_array(self, path: str, array: Any) -> None:
        if isinstance(array, Tensor):
            if type(array) not in (Tensor, nn.Parameter) or array.layout != torch.strided or array.is_nested:
                return
            self.guards.tensor(path, array)
            for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks") if array.requires_grad else ():
                self.guards.attribute(f"{path}.{hooks}", array, hooks)
                self._queue.append((f"{path}.{hooks}", getattr(array, hooks)))
            if array.device.type == self._device_type:
                return
        if np.prod(array.shape) <= _MOST_ELEMENTS and (isinstance(array, np.ndarray) or array.device.type == "cpu"):
            self.guards.result(path, partial(_contents, array))

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        self._queue.append((function.__name__, getattr(function, "__wrapped__", None)))
        if self._authors.is_framework(code.co_filename):
            return
        is_users = self._authors.is_user(code.co_filename)
        self.mentions.add(code, is_users)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if is_users:
                self._computed(name, partial(_cell_contents, cell))
            elif inspect.isroutine(_cell_contents(cell)):  # what a decorator wraps
                self._queue.append((name, cell.cell_contents))
        if is_users:
            for name in sorted(global_names(code)):
                self._computed(name, partial(function.__globals__.get, name))
            held = (function.__defaults__, function.__kwdefaults__, vars(function) or None)
            self._queue += [(function.__name__, each) for each in held]

    def _visit_class(self, kind: type) -> None:
        self._queue += [(base.__name__, base) for base in kind.__bases__]
        if not self._authors.is_framework(self._authors.file_of(kind)):
            self._by_name(kind.__name__, vars(kind), is_guarded=self._is_users(kind))
            if not issubclass(kind, (nn.Module, *_BY_NAME)):  # the step may build one
                self._queue.append((kind.__name__, vars(kind).get("__init__")))

    def _visit_items(self, path: str, container: Any) -> None:
        if not isinstance(container, dict | list | tuple | set | frozenset | deque):
            return
        is_mutable = not isinstance(container, tuple | frozenset)
        if is_mutable:
            self.guards.size(path, container)
        items = list(container.items() if isinstance(container, dict) else enumerate(container))
        if len(items) > _MOST_ITEMS and isinstance(items[0][1], PLAIN):
            return
        if isinstance(container, set):
            self.guards.result(path, partial(tuple, container))
        for key, item in items:
            if id(container) in self._fed and key == "lr":
                continue
            inner = f"{path}[{key!r}]" if isinstance(key, PLAIN) else f"{path}[...]"
            if is_mutable and not isinstance(container, set):
                self.guards.item(inner, container, key)
            self._queue.append((inner, item))

    def _visit_attributes(self, path: str, owner: Any) -> None:
        kind = type(owner)
        self._queue += [(kind.__name__, kind), (path, inspect.getattr_static(owner, "__wrapped__", None))]
        package, _, inner = kind.__module__.partition(".")
        is_internal = package == "fulmen" or (package == "torch" and inner.startswith("_"))
        if is_internal and not isinstance(owner, (nn.Module, *_BY_NAME)) and not hasattr(owner, "scheduler"):
            return
        for base in kind.__mro__:
            for name in (name for name, held in vars(base).items() if inspect.ismemberdescriptor(held)):
                if "__slots__" in vars(base):
                    self._computed(f"{path}.{name}", partial(getattr, owner, name, None))
        attributes = getattr(owner, "__dict__", None)
        if not isinstance(attributes, dict):
            return
        self.guards.size(f"the set of attributes of {path}", attributes)
        if isinstance(owner, _BY_NAME):
            self._by_name(path, attributes)
            return
        for name in attributes:
            if not name.startswith(_BOOKKEEPING):
                self._attribute(path, attributes, name)


def _is_setting(trainer: Trainer, name: str) -> bool:
    return not name.startswith("_") and (name in vars(trainer) or isinstance(getattr(type(trainer), name), property))


def _setting(trainer: Trainer, name: str) -> Any:
    value = getattr(trainer, name)
    return tuple(value) if isinstance(value, list) else value  # some make a new list each time


def _cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not set yet
        return None


def _contents(array: Any) -> bytes:
    flat = array.detach().flatten().contiguous().view(torch.uint8).numpy() if isinstance(array, Tensor) else array
    return bytes(flat.tobytes())
