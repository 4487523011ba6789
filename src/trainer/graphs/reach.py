"""All host state that a step can read or change, found from its code and objects without running it."""

from __future__ import annotations

import array
import contextlib
import ctypes
import inspect
import logging
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from types import BuiltinFunctionType, CellType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from ...data.source import length_of
from ...integrations.torchmetrics.metric import is_metric, is_metric_collection
from ...loggers.logger import Logger
from ...plugins.precision import Precision
from ...strategies import Strategy
from ...utils.random_state import is_generator
from ..callbacks.callback import Callback
from ..datamodule import LightningDataModule
from ..module import LightningModule
from ..optimizers import LRSchedulerConfig
from .guards import PLAIN, Guards, is_wrapper
from .mentions import Mentions
from .obstacle import Authors
from .oversized import Oversized
from .source import operands

if TYPE_CHECKING:
    from ..trainer import Trainer

_MOST_OBJECTS = 4096
_MOST_VALUES = 65536
_MOST_BYTES = 1 << 20
"""The largest container of objects, container of plain values and host array to compare before every replay."""

_ARRAYS = (np.ndarray, array.array, bytearray, memoryview, ctypes.Array, ctypes._SimpleCData)
_DATA = (Dataset, DataLoader)
_BY_NAME = (LightningModule, LightningDataModule, Callback, Precision, Strategy, *_DATA)
"""These hold much that a step never sees, so only attributes that its code names count. Of other objects, all do."""

_CLOSED = (DistributedDataParallel, Logger, logging.Logger)
_MEMBERS = ("_modules", "_parameters", "_buffers")
_IMPLIED = {
    *("forward", "backward", "log", "clip_gradients", "training", *_MEMBERS),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
}
_NOT_IN_A_STEP = {"__init__", "__post_init__", "__repr__", "__str__", "__getstate__", "__setstate__", "__deepcopy__"}
_NEVER_READ = {"_trainer", "train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader"}
"""Code that names these means the Trainer's attributes."""

_FETCHING = {"__getitem__", "__getitems__", "__iter__"}
_BOOKKEEPING = (
    *("_state_dict_", "_load_state_dict_", "_non_persistent_", "_forward_hooks_", "_forward_pre_hooks_"),
    *("_is_full_backward_hook", "_per_optimizer_states", "_opt_called", "_optimizer_state_", "_optimizer_load_"),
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


@dataclass
class _Namespace:
    """Attributes that count once the code names them."""

    path: str
    entries: Mapping[str, Any]
    unread: set[str]
    is_guarded: bool
    may_be_any: bool
    """Whether `getattr` with an unforeseen name may take any of them."""


class Reach:
    """Guards what can be reached from some functions and objects. It errs towards too much.

    Args:
        trainer: The Trainer, whose attributes count where the code names them.
        roots: Paths and values. What several reach gets its path from the first.
        names: Attributes that are read for sure.
        fed: The parameter groups whose learning rate reaches a graph as a tensor.

    Attributes:
        mentions: The names in the code that was reached.
        guards: The state that was reached.
        generators: The host's random generators among it, by their paths.
        metrics: The torchmetrics objects among it, which are not looked into.
        unguardable: The paths of iterators, files and clocks, whose state cannot be seen.
        too_large: The paths of host data that the code may read, but whose contents are not guarded.
    """

    def __init__(
        self, trainer: Trainer, roots: Iterable[tuple[str, Any]], names: set[str], fed: list[dict[str, Any]]
    ) -> None:
        self.mentions = Mentions()
        self.guards = Guards()
        self.generators: dict[str, Any] = {}
        self.metrics: list[Any] = []
        self.unguardable: list[str] = []
        self._trainer = trainer
        self._authors = Authors(trainer.lightning_module)
        self._device_type = trainer.strategy.root_device.type
        self._fed = {id(group) for group in fed}
        self._queue: deque[tuple[str, Any]] = deque()
        self._seen: dict[int, Any] = {}
        self._namespaces: list[_Namespace] = []
        self._oversized = Oversized()
        self._unread_of_trainer = {name for name in dir(trainer) if _is_setting(trainer, name)}
        self.mentions.implied |= names | _IMPLIED
        for root in roots:
            self._queue.append(root)
            while self._queue:
                while self._queue:
                    self._visit(*self._queue.popleft())
                self._follow_names()
        self.too_large = self._oversized.read_by(self.mentions)
        if "param_groups" in self.mentions and "lr" in self.mentions.strings:
            for index, group in enumerate(fed):
                self.guards.item(f"optimizer.param_groups[{index}]['lr']", group, "lr")

    # Names

    def _follow_names(self) -> None:
        mentions = self.mentions
        mentions.implied |= {behind for name, behind in _BEHIND.items() if name in mentions}
        for space in self._namespaces:
            takes_all = space.may_be_any and mentions.is_open
            for name in sorted(name for name in space.unread if takes_all or name in mentions):
                space.unread.remove(name)
                self._attribute(space.path, space.entries, name, space.is_guarded)
        knows_trainer = "trainer" in mentions or id(self._trainer) in self._seen
        for name in sorted(self._unread_of_trainer):
            if name in mentions and (knows_trainer or name in _OF_TRAINER):
                self._unread_of_trainer.remove(name)
                self._computed(f"trainer.{name}", partial(_setting, self._trainer, name))

    def _by_name(
        self, path: str, entries: Mapping[str, Any], is_guarded: bool = True, may_be_any: bool = False
    ) -> None:
        unread = {name for name in entries if isinstance(name, str) and not name.startswith("__")} - _NEVER_READ
        self._namespaces.append(_Namespace(path, entries, unread, is_guarded, may_be_any))
        if is_guarded:
            self.guards.size(f"the set of attributes of {path}", entries)

    def _attribute(self, path: str, entries: Mapping[str, Any], name: str, is_guarded: bool = True) -> None:
        if is_guarded:
            self.guards.item(f"{path}.{name}", entries, name)
        if name in _MEMBERS and isinstance(members := entries[name], dict):
            self.guards.size(f"{path}.{name}", members)
            for member in members:
                self._attribute(path, members, member)
        elif is_guarded or hasattr(entries[name], "__get__"):  # of a library's class, only the code counts
            self._queue.append((f"{path}.{name}", entries[name]))

    def _computed(self, path: str, getter: Callable[[], Any]) -> None:
        self.guards.result(path, getter)
        self._queue.append((path, getter()))

    # Values

    def _visit(self, path: str, value: Any) -> None:
        value = _referent(value)
        if isinstance(value, str):
            self.mentions.strings.add(value)
        if isinstance(value, PLAIN) or id(value) in self._seen:
            self._oversized.meet_again(path, value)
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._visit_tensor(path, value)
        elif isinstance(value, _ARRAYS):
            self._guard_contents(path, value)
        elif is_generator(value):
            self.generators[path] = value
        elif is_metric(value) or is_metric_collection(value):
            self.metrics += [each for each in value.modules() if is_metric(each) or is_metric_collection(each)]
        elif isinstance(value, torch.jit.ScriptModule):
            self._visit_scripted(path, value)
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
            self._visit_attributes(type(value).__name__ if isinstance(value, Callback) else path, value)

    def _is_users(self, owner: type | ModuleType) -> bool:
        return self._authors.is_user(self._authors.file_of(owner))

    def _visit_tensor(self, path: str, tensor: Tensor) -> None:
        self.guards.tensor(path, tensor)
        if tensor.requires_grad:
            for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                self.guards.attribute(f"{path}.{hooks}", tensor, hooks)
                self._queue.append((f"{path}.{hooks}", getattr(tensor, hooks)))
        if type(tensor) in (Tensor, nn.Parameter):
            for name in (name for name in vars(tensor) if not name.startswith("_")):
                self._attribute(path, vars(tensor), name)
        else:  # its code runs in each operation, on settings and inner tensors of its own
            self._visit_attributes(path, tensor)
        if tensor.device.type == "cpu" != self._device_type and not is_wrapper(type(tensor)):
            self._guard_contents(path, tensor)

    def _guard_contents(self, path: str, data: Any) -> None:
        is_shaped = isinstance(data, Tensor | np.ndarray)
        is_dense = not isinstance(data, Tensor) or (data.layout == torch.strided and not data.is_nested)
        if is_dense:
            self.guards.result(path, partial(getattr, data, "shape") if is_shaped else partial(_byte_count, data))
        if not is_dense or (data.nbytes if is_shaped else _byte_count(data)) > _MOST_BYTES:
            self._oversized.add(path, data)
            return
        self.guards.result(path, partial(_contents, data))
        if isinstance(data, np.ndarray) and data.dtype == object:  # its bytes are only the objects' addresses
            self._queue.append((f"{path}[...]", tuple(data.flat)))

    def _visit_scripted(self, path: str, module: nn.Module) -> None:
        """Its attributes are kept in C++."""
        for name, part in module.named_modules(prefix=path):
            self.guards.attribute(f"{name}.training", part, "training")
        self._queue += [*module.named_parameters(path), *module.named_buffers(path)]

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
            for name in operands(code, "_GLOBAL"):
                self._computed(name, partial(function.__globals__.get, name))
                self.unguardable += [name] * (name == "open")
            for name in operands(code, "IMPORT_NAME"):
                spellings = (name, name.partition(".")[0], f"{function.__globals__.get('__package__')}.{name}")
                for spelling in spellings:
                    self._computed(name, partial(sys.modules.get, spelling.rstrip(".")))
            held = (function.__defaults__, function.__kwdefaults__, vars(function) or None)
            self._queue += [(function.__name__, each) for each in held]

    def _visit_class(self, kind: type) -> None:
        self._queue += [(base.__name__, base) for base in kind.__bases__]
        if self._authors.is_framework(self._authors.file_of(kind)):
            return
        self._by_name(kind.__name__, vars(kind), is_guarded=self._is_users(kind))
        # Python calls special methods, and torch the overrides of its own, without the step naming them.
        unnamed = {name for name in vars(kind) if name.startswith("__")} - _NOT_IN_A_STEP
        if issubclass(kind, _BY_NAME):
            unnamed -= _FETCHING
        else:
            of_torch = [base for base in kind.__mro__ if base.__module__.startswith("torch.") and base is not nn.Module]
            unnamed |= {name for base in of_torch for name in vars(base) if not name.startswith("__")}
            unnamed |= set() if issubclass(kind, nn.Module) else {"__init__"}  # the step may build one
        methods = [vars(kind).get(name) for name in sorted(unnamed)]
        self._queue += [(kind.__name__, each) for each in methods if isinstance(each, FunctionType)]
        self._queue += [(kind.__name__, vars(kind).get(name)) for name in ("__torch_function__", "__torch_dispatch__")]

    def _visit_items(self, path: str, container: Any) -> None:
        is_mapping = isinstance(container, dict | MappingProxyType)
        if not (is_mapping or isinstance(container, list | tuple | set | frozenset | deque)):
            return
        is_mutable = not isinstance(container, tuple | frozenset)
        if is_mutable:
            self.guards.size(path, container)
        if len(container) > _MOST_OBJECTS and not _holds_parts_of_a_model(container):
            self._guard_as_a_whole(path, container, is_mutable)
            return
        if isinstance(container, set):
            self.guards.result(path, partial(tuple, container))
        for key, item in container.items() if is_mapping else enumerate(container):
            if id(container) in self._fed and key == "lr":
                continue
            inner = f"{path}[{key!r}]" if isinstance(key, PLAIN) else f"{path}[...]"
            if is_mutable and not isinstance(container, set):
                self.guards.item(inner, container, key)
            self._queue.append((inner, item))

    def _guard_as_a_whole(self, path: str, container: Any, is_mutable: bool) -> None:
        if (is_mutable and len(container) > _MOST_VALUES) or not _is_plain(_items(container)):
            self._oversized.add(path, container)
        elif is_mutable:
            self.guards.result(path, partial(_items, container))

    def _visit_attributes(self, path: str, owner: Any) -> None:
        kind = type(owner)
        self._queue += [(kind.__name__, kind), (path, inspect.getattr_static(owner, "__wrapped__", None))]
        is_internal = kind.__module__.startswith(("fulmen.", "torch._"))
        if is_internal and not isinstance(owner, (nn.Module, LRSchedulerConfig, *_BY_NAME)):
            return
        for base in (base for base in kind.__mro__ if "__slots__" in vars(base)):
            for name in (name for name, held in vars(base).items() if inspect.ismemberdescriptor(held)):
                self._computed(f"{path}.{name}", partial(getattr, owner, name, None))
        if isinstance(owner, _DATA):
            self.guards.result(f"len({path})", partial(length_of, owner))
        attributes = getattr(owner, "__dict__", None)
        if isinstance(owner, _BY_NAME):
            self._by_name(
                path, vars(owner), may_be_any=isinstance(owner, LightningModule | LightningDataModule | Callback)
            )
        elif isinstance(attributes, dict):
            self._oversized.owners[path] = kind
            self.guards.size(f"the set of attributes of {path}", attributes)
            for name in (name for name in attributes if not name.startswith(_BOOKKEEPING)):
                self._attribute(path, attributes, name)


def _is_setting(trainer: Trainer, name: str) -> bool:
    return not name.startswith("_") and (name in vars(trainer) or isinstance(getattr(type(trainer), name), property))


def _setting(trainer: Trainer, name: str) -> Any:
    value = getattr(trainer, name)
    return tuple(value) if isinstance(value, list) else value  # some make a new list each time


def _referent(value: Any) -> Any:
    """What a weak reference or proxy stands for, or else the value itself."""
    if type(value) not in weakref.ProxyTypes:
        return value() if type(value) is weakref.ref else value
    with contextlib.suppress(ReferenceError, AttributeError):
        return value.__repr__.__self__
    return None


def _cell_contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):  # it is not set yet
        return cell.cell_contents


def _items(container: Any) -> tuple[Any, ...]:
    if isinstance(container, Mapping):
        return (*container, *container.values())
    return tuple(container)


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return isinstance(value, PLAIN)


def _holds_parts_of_a_model(container: Any) -> bool:
    if isinstance(container, Mapping):
        first = list(next(iter(container.items())))
    else:
        first = [next(iter(container))]
    return any(isinstance(each, nn.Parameter | nn.Module) for each in first)


def _byte_count(buffer: Any) -> int:
    return memoryview(buffer).nbytes


def _contents(data: Any) -> bytes:
    if isinstance(data, Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            data = data.detach().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(data, np.ndarray):
        return data.tobytes()
    return bytes(data)
