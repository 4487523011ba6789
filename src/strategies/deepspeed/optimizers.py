"""The optimizer and the scheduler of a DeepSpeed config, as torch's."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from torch import nn, optim
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .config import refusal, section

_OPTIMIZERS = {"adam": optim.Adam, "adamw": optim.AdamW, "sgd": optim.SGD, "adagrad": optim.Adagrad}
_IN_THE_MODULE = "Remove it, and build the {} in configure_optimizers."

# The arguments of each schedule with their defaults. `...` has none.
_WARM_UP = {"warmup_num_steps": 1000, "warmup_type": "log", "last_batch_iteration": -1}
_SCHEDULES: dict[str, dict[str, Any]] = {
    "WarmupLR": {**_WARM_UP, "warmup_min_lr": 0.0, "warmup_max_lr": None},
    "WarmupDecayLR": {**_WARM_UP, "warmup_min_lr": 0.0, "warmup_max_lr": 0.001, "total_num_steps": ...},
    "WarmupCosineLR": {**_WARM_UP, "warmup_min_ratio": 0.0, "cos_min_ratio": 0.0001, "total_num_steps": ...},
}


def build_optimizer(settings: Mapping[str, Any], module: nn.Module) -> Optimizer:
    """For the parameters that are trained."""
    name = str(settings.get("type")).lower()
    if name not in _OPTIMIZERS:
        raise refusal(f"optimizer.type={settings.get('type')!r}", _IN_THE_MODULE.format("optimizer"))
    kind = _OPTIMIZERS[name]
    options = _parameters_of("optimizer", settings)
    if name.startswith("adam"):
        # DeepSpeed's Adam decays weights as AdamW does, and by default not at all.
        is_decoupled = options.pop("adam_w_mode", True) or name == "adamw"
        kind = optim.AdamW if is_decoupled else optim.Adam
        if not options.pop("torch_adam", False):
            options.setdefault("weight_decay", 0.0)
        if options.get("bias_correction"):
            del options["bias_correction"]
        options["betas"] = tuple(options.get("betas", (0.9, 0.999)))
    for unknown in options.keys() - inspect.signature(kind).parameters.keys():
        raise refusal(f"optimizer.params.{unknown}", _IN_THE_MODULE.format("optimizer"))
    optimizer: Optimizer = kind([each for each in module.parameters() if each.requires_grad], **options)
    return optimizer


def build_scheduler(settings: Mapping[str, Any], optimizer: Optimizer) -> LRScheduler:
    """It is stepped after each update."""
    name = settings.get("type")
    if name not in _SCHEDULES:
        raise refusal(f"scheduler.type={name!r}", _IN_THE_MODULE.format("scheduler"))
    options = _SCHEDULES[name] | _parameters_of("scheduler", settings)
    for key, value in options.items():
        if key == "warmup_type":
            is_valid = value in ("log", "linear")
        elif key == "last_batch_iteration":
            is_valid = value == -1
        else:
            is_valid = key in _SCHEDULES[name] and (
                type(value) in (int, float) or (value, key) == (None, "warmup_max_lr")
            )
        if value is ...:
            raise refusal(f"scheduler.type={name!r} without {key}", "Add that to its params.")
        if not is_valid:
            raise refusal(f"scheduler.params.{key}={value!r}", _IN_THE_MODULE.format("scheduler"))
    return WarmupSchedule(optimizer, name, options)


def _parameters_of(name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    parameters = section(settings, "params")
    for key in (settings.get("params") or {}).keys() - parameters.keys():
        raise refusal(f"{name}.params.{key}='auto'", "Only transformers' Trainer fills that in. Give a number.")
    return parameters


class WarmupSchedule(LRScheduler):
    """The rates that DeepSpeed's schedule of this name gives. It is one update behind its own count of steps."""

    def __init__(self, optimizer: Optimizer, name: str, options: dict[str, Any]) -> None:
        self.name = name
        self.options = options
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [self._rate(self.last_epoch - 1, base) for base in self.base_lrs]

    def _rate(self, step: int, base: Any) -> Any:
        options = self.options
        if self.name == "WarmupCosineLR":
            lowest = base * options["warmup_min_ratio"] if step >= 0 else 0.0
            highest = base
        else:
            lowest = options["warmup_min_lr"]
            highest = base if options["warmup_max_lr"] is None else options["warmup_max_lr"]

        warm_up = max(options["warmup_num_steps"], 2)
        if step < 0:
            share = 0.0
        elif step < warm_up:
            share = math.log(step + 1, warm_up) if options["warmup_type"] == "log" else step / warm_up
        elif self.name == "WarmupLR":
            share = 1.0
        elif self.name == "WarmupDecayLR":
            share = max(options["total_num_steps"] - step, 0) / max(options["total_num_steps"] - warm_up, 1)
        else:
            lowest = base * options["cos_min_ratio"]
            progress = min((step - warm_up + 1) / max(options["total_num_steps"] - warm_up, 1), 1)
            share = (1 + math.cos(math.pi * progress)) / 2
        return lowest + (highest - lowest) * share
