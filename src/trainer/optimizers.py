"""Reading what `configure_optimizers` returns, and the optimizer wrapper that user code steps."""

import difflib
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from typing import Any

from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..errors import MisconfigurationException
from ..utils.messages import nearest, rank_zero_warn, unknown_choice


@dataclass
class LRSchedulerConfig:
    """A scheduler, and when the Trainer steps it."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True

    _has_default_interval = False


_SCHEDULER_SETTINGS = tuple(field.name for field in fields(LRSchedulerConfig) if field.name != "scheduler")


class LightningOptimizer:
    """Stands for an optimizer in user code. Its `step` goes through the Trainer, which unscales and counts."""

    _optimizer: Optimizer
    _OWN_ATTRIBUTES = ("_optimizer", "_owner", "_on_before_step", "_on_after_step")

    def __init__(self, optimizer: Optimizer, owner: Any = None) -> None:
        self._optimizer = optimizer
        self._owner = owner
        # Users replace these to keep an optimizer's steps out of `global_step`.
        self._on_before_step: Callable[[], None] = _do_nothing
        self._on_after_step: Callable[[], None] = _do_nothing

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer itself."""
        return self._optimizer

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Update the weights. `closure`, if given, computes the loss and its gradients."""
        self._on_before_step()
        if self._owner is None:
            result = self._optimizer.step(closure, **kwargs)
        else:
            result = self._owner.update(self._optimizer, closure, **kwargs)
        self._on_after_step()
        return result

    @contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        """Freeze other optimizers' parameters inside the block. With `sync_grad=False`, gradients stay in this rank."""
        syncing = nullcontext() if sync_grad else self._owner.strategy.block_backward_sync()
        with syncing, self._owner.module.toggled_optimizer(self._optimizer):
            yield

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._optimizer)  # so that `isinstance(wrapper, Adam)` holds

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN_ATTRIBUTES:
            object.__setattr__(self, name, value)
        else:
            setattr(self._optimizer, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return LightningOptimizer, (self._optimizer,)

    def __repr__(self) -> str:
        return f"Lightning{self._optimizer!r}"


def _do_nothing() -> None:
    pass


class JointOptimizer(Optimizer):
    """Several optimizers over separate parameters, as the one that automatic optimization steps and hooks are given.

    So their gradients are clipped by one norm, and an overflow anywhere skips the step of all.

    Attributes:
        optimizers: The optimizers themselves, which keep their own groups and state.
    """

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self._checked_groups = 0
        for optimizer in optimizers:
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            if isinstance(optimizer, LBFGS) or (closure is not None and closure.default is closure.empty):
                raise MisconfigurationException(
                    f"{type(optimizer).__name__} evaluates the loss itself, so it cannot share one backward pass with "
                    f"other optimizers. {_STEP_THEM_YOURSELF}"
                )
        self._check_are_separate()

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The groups of all optimizers, in order."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> Mapping[Any, Any]:  # type: ignore[override]
        """The state of each parameter that has one."""
        return ChainMap(*(dict(optimizer.state) for optimizer in self.optimizers))

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(*args, **kwargs)

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        self._check_are_separate()
        for optimizer in self.optimizers:
            optimizer.step()
        return loss

    def _for_one_optimizer(self, *_: Any, **__: Any) -> Any:
        raise MisconfigurationException("This stands for several optimizers. Call that on one of its `optimizers`.")

    state_dict = load_state_dict = add_param_group = _for_one_optimizer

    def __reduce_ex__(self, protocol: Any) -> Any:
        return JointOptimizer, (self.optimizers,)

    def __repr__(self) -> str:
        return f"JointOptimizer({self.optimizers})"

    def _check_are_separate(self) -> None:
        if (count := len(self.param_groups)) == self._checked_groups:  # fine-tuning adds groups on the way
            return
        owners: dict[Any, int] = {}
        for index, optimizer in enumerate(self.optimizers):
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                if (first := owners.setdefault(parameter, index)) != index:
                    raise MisconfigurationException(
                        f"A parameter of shape {tuple(parameter.shape)} is in both optimizer {first} "
                        f"({type(self.optimizers[first]).__name__}) and optimizer {index} "
                        f"({type(optimizer).__name__}), so each step would update it twice. Give each parameter to "
                        f"one of them. {_STEP_THEM_YOURSELF}"
                    )
        self._checked_groups = count


_STEP_THEM_YOURSELF = "To step them yourself, set `self.automatic_optimization = False` in __init__."


class _NoOptimizer(Optimizer):
    """For a module that trains without one, so that steps are still taken and counted."""

    def __init__(self) -> None:
        super().__init__([{"params": []}], {})

    def step(self, closure: Any = None) -> Any:
        return closure() if closure else None


def check_clipping(value: object, algorithm: object) -> None:
    """Raise unless these are valid settings for gradient clipping."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0):
        raise MisconfigurationException(
            f"gradient_clip_val={value!r} is not valid. Give a number of at least 0, or None."
        )
    if algorithm not in (None, "norm", "value"):
        raise unknown_choice("gradient_clip_algorithm", algorithm, ("norm", "value"))


def read_optimizers(
    returned: Any, automatic: bool, steps_own_schedulers: bool
) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
    """Check what `configure_optimizers` returned, and bring it into one form."""
    if returned is None:
        rank_zero_warn("configure_optimizers returned None, so no weights will be updated.")
        return [_NoOptimizer()], []
    items = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(items) == 2 and isinstance(items[0], list | tuple):
        optimizers = list(items[0])
        schedulers = list(items[1]) if isinstance(items[1], list | tuple) else [items[1]]
        configs = [_read_scheduler(scheduler, {}) for scheduler in schedulers if scheduler is not None]
    else:
        optimizers = []
        configs = []
        for item in items:
            if isinstance(item, Mapping):
                _check_keys(item, "optimizer", ("optimizer", "lr_scheduler", *_SCHEDULER_SETTINGS))
                if item.get("lr_scheduler") is not None:
                    configs.append(_read_scheduler(item["lr_scheduler"], item))
            optimizers.append(item["optimizer"] if isinstance(item, Mapping) else item)

    if not optimizers or not all(hasattr(item, "step") and hasattr(item, "param_groups") for item in optimizers):
        raise MisconfigurationException(
            f"configure_optimizers returned {[type(item).__name__ for item in optimizers]} where optimizers belong. "
            "Return "
            "an optimizer, ([optimizers], [schedulers]), {'optimizer': ..., 'lr_scheduler': ...}, or a list of either."
        )
    for config in configs:
        _check_scheduler(config, optimizers, automatic, steps_own_schedulers)
    return optimizers, configs


def _check_keys(given: Mapping[str, Any], required: str, known: tuple[str, ...]) -> None:
    if required not in given:
        raise MisconfigurationException(
            f"A dict from configure_optimizers has the keys {list(given)}, but needs the key {required!r}."
        )
    for key in given.keys() - set(known):
        message = f"The key {key!r} in a dict from configure_optimizers has no effect."
        advice = f"{nearest(key, known)} The keys at that level are {list(known)}."
        missing = [name for name in known if name not in given]
        is_misspelt = bool(difflib.get_close_matches(str(key).lower(), missing, cutoff=0.8))
        if is_misspelt or ("lr_scheduler" in missing and _holds_scheduler(given[key])):
            raise MisconfigurationException(message + advice)
        rank_zero_warn(message + advice, RuntimeWarning)  # working Lightning code has keys of its own


def _holds_scheduler(value: Any) -> bool:
    return isinstance(value.get("scheduler") if isinstance(value, Mapping) else value, LRScheduler)


def _read_scheduler(given: Any, outer: Mapping[str, Any]) -> LRSchedulerConfig:
    """`outer` is the dict around it, whose settings can only be meant for this scheduler."""
    own = given if isinstance(given, Mapping) else {"scheduler": given}
    _check_keys(own, "scheduler", ("scheduler", *_SCHEDULER_SETTINGS))
    settings: dict[str, Any] = {"reduce_on_plateau": isinstance(own["scheduler"], ReduceLROnPlateau)}
    for level in (outer, own):
        settings.update({key: level[key] for key in _SCHEDULER_SETTINGS if key in level})
    config = LRSchedulerConfig(own["scheduler"], **settings)
    config._has_default_interval = "interval" not in settings
    return config


def _check_scheduler(config: LRSchedulerConfig, optimizers: list[Optimizer], automatic: bool, steps_own: bool) -> None:
    name = type(config.scheduler).__name__
    needed = ["state_dict", "load_state_dict", *(["step"] if automatic and not steps_own else [])]
    for method in needed:
        if not hasattr(config.scheduler, method):
            raise MisconfigurationException(
                f"The scheduler {name} from configure_optimizers needs a {method}() method."
            )
    if not any(getattr(config.scheduler, "optimizer", optimizer) is optimizer for optimizer in optimizers):
        raise MisconfigurationException(
            f"The scheduler {name} belongs to an optimizer that configure_optimizers did not return. Return that one."
        )
    if not automatic:
        if (config.interval, config.frequency, config.monitor) != ("epoch", 1, None):
            rank_zero_warn(
                f"Under manual optimization the Trainer does not step {name}, so its interval, frequency and monitor "
                "have no effect. Call self.lr_schedulers().step() yourself."
            )
        return
    if config.interval not in ("step", "epoch"):
        raise unknown_choice(f"{name}: interval", config.interval, ("step", "epoch"))
    if not isinstance(config.frequency, int) or config.frequency < 1:
        raise MisconfigurationException(
            f"{name}: frequency={config.frequency!r} is not valid. Give a whole number from 1."
        )
    if config.reduce_on_plateau and config.monitor is None:
        raise MisconfigurationException(
            f"{name} needs a metric to monitor. Return "
            "{'optimizer': ..., 'lr_scheduler': {'scheduler': ..., 'monitor': 'val_loss'}} from configure_optimizers."
        )
    if not config.reduce_on_plateau and not steps_own and not isinstance(config.scheduler, LRScheduler):
        raise MisconfigurationException(
            f"{name} is not one of torch's schedulers, so its step() may need arguments. Override "
            "lr_scheduler_step(scheduler, metric) in the module to call it."
        )
