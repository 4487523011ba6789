"""Finding, once a run, who listens to each hook."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from lightning_utilities.core.overrides import is_overridden as _differs_from_parent

from ..callbacks.callback import Callback, Checkpoint
from ..callbacks.early_stopping import EarlyStopping
from ..metrics import Metrics
from ..module import LightningModule
from ..profilers.profiler import timed
from ..state.settings import Settings

Listener = Callable[..., Any]


def is_overridden(method_name: str, instance: object, parent: type) -> bool:
    """Whether `instance` has its own version of a method of `parent`."""
    method = getattr(instance, method_name, None)
    if method is None or getattr(method, "__func__", None) is getattr(parent, method_name):
        return False
    if hasattr(method, "__wrapped__"):  # a decorator around the inherited method still has to be called
        return True
    try:
        return _differs_from_parent(method_name, instance, parent) or not hasattr(method, "__code__")
    except AttributeError:  # a callable object
        return True


def is_ours(listener: Listener) -> bool:
    """Whether a listener is a method of one of Fulmen's own callbacks."""
    listener = getattr(listener, "__wrapped__", listener)
    return str(getattr(listener, "func", listener).__module__).startswith("fulmen.")


def positional_range(function: Callable[..., Any]) -> tuple[int, int]:
    """The fewest and the most positional arguments that a function takes."""
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    takes_any = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return sum(each.default is each.empty for each in named), 99 if takes_any else len(named)


class Hook(list[Listener]):
    """The listeners of one hook, in order. It is false when there are none, so that a step can skip it."""

    def __init__(self, name: str, metrics: Metrics, listeners: dict[str, Listener]) -> None:
        super().__init__(listeners.values())
        self._name = name
        self._metrics = metrics
        self._ranges: list[tuple[int, int]] | None = None
        self._entries = [(f"{name} of {owner}", listener) for owner, listener in listeners.items()]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the listeners, and return what the last one returned."""
        metrics = self._metrics
        result = None
        outer = metrics.hook
        metrics.hook = self._name
        for listener in self:
            result = listener(*args, **kwargs)
        metrics.hook = outer
        return result

    def call_for_loader(self, index: int, has_several: bool, *args: Any) -> None:
        """Call a batch hook, with the loader's index for those that need it or, among several loaders, take it."""
        if self._ranges is None:
            self._ranges = [positional_range(listener) for listener in self]
        outer = self._metrics.hook
        self._metrics.hook = self._name
        for listener, (fewest, most) in zip(self, self._ranges, strict=True):
            listener(*args, *[index] * ((most if has_several else fewest) > len(args)))
        self._metrics.hook = outer

    def call_rest(self, notified: list[str], *args: Any) -> None:
        """Call those not in `notified`, adding each first: a checkpoint saved by one then knows who is still due."""
        outer = self._metrics.hook
        self._metrics.hook = self._name
        for entry, listener in self._entries:
            if entry not in notified:
                notified.append(entry)
                listener(*args)
        self._metrics.hook = outer


class Hooks:
    """Every hook as an attribute: the callbacks that override it, then the module if it does."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.trainer: Any = settings
        """What callbacks get as their first argument."""
        self._metrics = metrics
        self._module = settings.strategy.lightning_module
        self._profiler = settings.profiler
        self.callbacks = list(settings.callbacks)
        seen: Counter[str] = Counter()
        self._owners = []
        for callback in self.callbacks:
            seen[callback.state_key] += 1
            self._owners.append(f"{callback.state_key} {seen[callback.state_key]}")

        # Those who save or judge come after the module, so that they see what its hook did and logged.
        savers = [callback for callback in self.callbacks if isinstance(callback, Checkpoint)]
        monitors = [callback for callback in self.callbacks if isinstance(callback, Checkpoint | EarlyStopping)]
        self.on_train_batch_end = self._resolve("on_train_batch_end", without=savers)
        self.save_after_batch = self._resolve("on_train_batch_end", only=savers)
        self.on_train_epoch_end = self._resolve("on_train_epoch_end", without=monitors)
        self.monitor_epoch = self._resolve("on_train_epoch_end", only=monitors)

    def __getattr__(self, name: str) -> Hook:
        if name.startswith("_"):
            raise AttributeError(name)
        hook = self._resolve(name)
        setattr(self, name, hook)  # found directly from now on
        return hook

    def always(self, name: str) -> Hook:
        """A hook of the module whose inherited version does something too."""
        listener = timed(self._profiler, f"[LightningModule]{name}", getattr(self._module, name))
        return Hook(name, self._metrics, {"module": listener})

    def everyone(self, name: str) -> Hook:
        """The same as the attribute `name`."""
        hook: Hook = getattr(self, name)
        return hook

    def only_callbacks(self, name: str) -> Hook:
        """A hook without the module's part."""
        return self._resolve(name, only=self.callbacks)

    def only_module(self, name: str) -> Hook:
        """A hook without the callbacks' part."""
        return self._resolve(name, without=self.callbacks)

    def _resolve(self, name: str, without: Iterable[Callback] = (), only: Iterable[Callback] | None = None) -> Hook:
        trainer = self.trainer
        module = self._module
        chosen = {id(callback) for callback in (self.callbacks if only is None else only)} - set(map(id, without))
        listeners: dict[str, Listener] = {}
        for owner, callback in zip(self._owners, self.callbacks, strict=True):
            if id(callback) in chosen and hasattr(Callback, name) and is_overridden(name, callback, Callback):
                listener = partial(getattr(callback, name), trainer, module)
                listeners[owner] = timed(self._profiler, f"[Callback]{type(callback).__name__}.{name}", listener)
        if only is None and hasattr(LightningModule, name) and is_overridden(name, module, LightningModule):
            listeners["module"] = timed(self._profiler, f"[LightningModule]{name}", getattr(module, name))
        return Hook(name, self._metrics, listeners)
