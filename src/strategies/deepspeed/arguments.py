"""The config that `DeepSpeedStrategy`'s arguments stand for."""

import logging
from collections.abc import Mapping
from typing import Any

from .config import ARGUMENTS

DEFAULTS: dict[str, Any] = {
    "offload_params_device": "cpu",
    "offload_optimizer_device": "cpu",
    "pin_memory": False,
    "loss_scale": 0,
    "initial_scale_power": 16,
    "loss_scale_window": 1000,
    **{name: default for name, (_, default) in ARGUMENTS.items()},
}
"""Those of the keywords that go into the config."""

IDLE_DEFAULTS: dict[str, Any] = {
    "nvme_path": "/local_nvme",
    "params_buffer_count": 5,
    "params_buffer_size": 100_000_000,
    "max_in_cpu": 1_000_000_000,
    "optimizer_buffer_count": 4,
    "logging_batch_size_per_gpu": "auto",
    "logging_level": logging.WARNING,
    "hysteresis": 2,
    "min_loss_scale": 1,
}
"""Those of the keywords that have no effect."""


def config_from(
    stage: int | None, offloads_optimizer: bool, offloads_parameters: bool, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """A stage of `None` leaves ZeRO out."""
    options = DEFAULTS | dict(keywords)
    config: dict[str, Any] = {}
    for name, (place, _) in ARGUMENTS.items():
        holder = config if len(place) == 1 else config.setdefault(place[0], {})
        holder[place[-1]] = options[name]
    scaling = {
        name: keywords[name] for name in ("loss_scale", "initial_scale_power", "loss_scale_window") if name in keywords
    }
    if scaling:
        config["fp16"] = scaling

    if stage is None:
        del config["zero_optimization"]
        return config
    zero = config["zero_optimization"]
    zero["stage"] = stage
    if offloads_optimizer:
        zero["offload_optimizer"] = {"device": options["offload_optimizer_device"], "pin_memory": options["pin_memory"]}
    if offloads_parameters:
        zero["offload_param"] = {"device": options["offload_params_device"], "pin_memory": options["pin_memory"]}
    return config


def is_default(config: Mapping[str, Any], name: str) -> bool:
    """Whether the setting of this dotted name is only there because an argument has a default."""
    for place, default in ARGUMENTS.values():
        if ".".join(place) == name:
            holder = config if len(place) == 1 else config[place[0]]
            return bool(holder[place[-1]] == default)
    return False
