"""One logged name: what the arguments of `self.log` mean, and the values so far."""

import numbers
import operator
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import MisconfigurationException
from ...utils.messages import unknown_choice
from ...utils.placeholder import Placeholder

LOADER_SUFFIX = "/dataloader_idx_{}"

ARGUMENT_NAMES = (
    *("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist", "sync_dist_group"),
    *("add_dataloader_idx", "metric_attribute", "rank_zero_only"),
)

_TRAINING_STEP_HOOKS = {
    *("training_step", "on_train_batch_start", "on_train_batch_end", "on_before_zero_grad", "optimizer_zero_grad"),
    *("on_before_backward", "backward", "on_after_backward", "on_before_optimizer_step", "optimizer_step"),
    *("configure_gradient_clipping", "lr_scheduler_step"),
}
_EVALUATION_STEP_HOOKS = {
    *("validation_step", "on_validation_batch_start", "on_validation_batch_end"),
    *("test_step", "on_test_batch_start", "on_test_batch_end"),
}
_EPOCH_HOOKS = {
    f"on_{stage}_{moment}"
    for stage in ("train", "validation", "test")
    for moment in ("start", "epoch_start", "epoch_end")
}


def _extreme(of_tensors: Any, of_numbers: Any) -> Any:
    def choose(one: Any, other: Any) -> Any:
        if isinstance(one, Tensor) or isinstance(other, Tensor):
            return of_tensors(torch.as_tensor(one), torch.as_tensor(other))
        return float(of_numbers(one, other))  # NumPy's keep a NaN, where Python's depend on the order

    return choose


COMBINE = {
    "mean": operator.add,
    "sum": operator.add,
    "max": _extreme(torch.maximum, np.maximum),
    "min": _extreme(torch.minimum, np.minimum),
}


@dataclass(slots=True)
class Series:
    """The values of one name, logged from one hook for one loader.

    A value is a Python float if it came from the host, and otherwise a tensor that stays on its device.
    """

    name: str
    suffix: str
    dataloader_idx: int | None
    on_step: bool
    on_epoch: bool
    reduction: str
    prog_bar: bool
    logger: bool
    keeps_graph: bool
    syncs_steps: bool
    stays_local: bool
    ranks: list[int] | None
    dtype: torch.dtype
    metric_path: str | None = None

    latest: Any = None
    latest_weight: Any = 1
    total: Any = None
    weight: Any = 0
    is_new: bool = False
    """Whether something was logged since the values were last published."""
    is_unsynced: bool = False
    metric: Any = None
    arguments: tuple[Any, ...] | None = None

    def label(self, level: str) -> str:
        """The name that loggers see at the `"step"` or `"epoch"` level."""
        if self.on_step and self.on_epoch:
            return f"{self.name}_{level}{self.suffix}"
        return self.name + self.suffix

    def absorb(self, total: Any, weight: Any) -> None:
        """Add to the epoch's value."""
        self.total = total if self.total is None else COMBINE[self.reduction](self.total, total)
        self.weight = self.weight + weight

    def epoch_value(self) -> Any:
        """The epoch's value so far."""
        if self.reduction != "mean":
            return self.total
        if isinstance(self.weight, Tensor) or self.weight:
            return self.total / self.weight
        return float("nan")

    def state_dict(self) -> dict[str, Any]:
        """The settings and values on the host, for other ranks and for checkpoints."""
        state = {
            field.name: getattr(self, field.name) for field in fields(self) if field.name not in ("metric", "arguments")
        }
        return {name: value.item() if isinstance(value, Tensor) else value for name, value in state.items()}

    def latest_state(self) -> dict[str, Any]:
        """As `state_dict`, with only the latest value, which stays where it is."""
        settings = replace(self, latest=None, latest_weight=1, total=None, weight=0).state_dict()
        return settings | {"latest": self.latest, "latest_weight": self.latest_weight}


def new_series(name: str, value: Any, hook: str, dataloader_idx: int | None, arguments: tuple[Any, ...]) -> Series:
    """Check the first call of `self.log` for a name, and fill in the defaults of its hook."""
    given = dict(zip(ARGUMENT_NAMES, arguments, strict=True))
    if not isinstance(name, str):
        raise MisconfigurationException(
            f"self.log needs a string as the name, but got {name!r}. For a dict, use log_dict."
        )
    if hook not in _TRAINING_STEP_HOOKS | _EVALUATION_STEP_HOOKS | _EPOCH_HOOKS:
        raise MisconfigurationException(
            f"self.log({name!r}) was called in {hook}, where no step or epoch collects it. Log in a training, "
            "validation or test step or in a hook around one, or call self.logger.log_metrics directly."
        )
    in_training_step = hook in _TRAINING_STEP_HOOKS
    on_step = in_training_step if given["on_step"] is None else bool(given["on_step"])
    on_epoch = not in_training_step if given["on_epoch"] is None else bool(given["on_epoch"])
    if on_step and hook in _EPOCH_HOOKS:
        raise MisconfigurationException(f"self.log({name!r}) in {hook} belongs to no step. Remove on_step=True.")
    if not on_step and not on_epoch:
        raise MisconfigurationException(
            f"self.log({name!r}) with on_step=False and on_epoch=False records nothing. Set one."
        )
    reduction = str(getattr(given["reduce_fx"], "__name__", given["reduce_fx"])).lower().replace("avg", "mean")
    if reduction not in COMBINE:
        raise unknown_choice(f"self.log({name!r}): reduce_fx", reduction, COMBINE)
    is_double = getattr(value, "dtype", None) is torch.float64 or torch.get_default_dtype() is torch.float64
    is_double |= isinstance(value, Tensor) and value.is_cuda and not value.is_floating_point()  # a count, of any size
    return Series(
        name=name,
        suffix=""
        if dataloader_idx is None or not given["add_dataloader_idx"]
        else LOADER_SUFFIX.format(dataloader_idx),
        dataloader_idx=dataloader_idx,
        on_step=on_step,
        on_epoch=on_epoch,
        reduction=reduction,
        prog_bar=bool(given["prog_bar"]),
        logger=given["logger"] is None or bool(given["logger"]),
        keeps_graph=bool(given["enable_graph"]),
        syncs_steps=on_step and given["sync_dist"] and not given["rank_zero_only"],
        stays_local=bool(given["rank_zero_only"]),
        ranks=None if given["sync_dist_group"] is None else dist.get_process_group_ranks(given["sync_dist_group"]),
        dtype=torch.float64 if is_double else torch.float32,
        metric_path=given["metric_attribute"],
        arguments=arguments,
    )


def scalar(name: str, value: Any, keeps_graph: bool = False) -> Any:
    """A logged value as a float or, on a device, as a 0-dim tensor of its own."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        if isinstance(value, Placeholder):  # or the rank that writes the logs would find out alone, and later
            raise value.refusal()
        if hasattr(value, "full_tensor"):  # a sharded tensor knows only its part
            value = value.full_tensor()
        if value.is_cpu and not keeps_graph:
            return float(value.item())
        widest = torch.float32 if value.is_mps else torch.float64
        return (value if keeps_graph else value.detach()).reshape(()).to(widest, copy=True)
    if isinstance(value, numbers.Real | np.bool_) or (isinstance(value, np.ndarray) and value.size == 1):
        return float(np.asarray(value).item())
    if hasattr(value, "shape"):
        found = f"has the shape {tuple(value.shape)}"
    else:
        found = f"is a {type(value).__name__}"
    if isinstance(value, Mapping):
        advice = "Use self.log_dict."
    else:
        advice = "Reduce it first, for example with .mean()."
    raise MisconfigurationException(f"self.log({name!r}) needs a scalar, but the value {found}. {advice}")


def weighted(value: Any, weight: Any) -> Any:
    """Their product, and zero for a weight of zero: the mean over nothing may be NaN. It reads no tensor."""
    if isinstance(weight, Tensor):
        return torch.where(weight == 0, 0.0, value * weight)
    return value * weight if weight else 0.0
