"""Reading a DeepSpeed config. Each setting is honoured, refused, or known to change no result."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import MisconfigurationException
from ...utils.messages import nearest

Place = tuple[str, ...]
"""The keys that lead to a setting."""

_ZERO = "zero_optimization"

ARGUMENTS: dict[str, tuple[Place, Any]] = {
    "zero_allow_untested_optimizer": (("zero_allow_untested_optimizer",), True),
    "contiguous_gradients": ((_ZERO, "contiguous_gradients"), True),
    "overlap_comm": ((_ZERO, "overlap_comm"), True),
    "allgather_partitions": ((_ZERO, "allgather_partitions"), True),
    "reduce_scatter": ((_ZERO, "reduce_scatter"), True),
    "allgather_bucket_size": ((_ZERO, "allgather_bucket_size"), 200_000_000),
    "reduce_bucket_size": ((_ZERO, "reduce_bucket_size"), 200_000_000),
    "sub_group_size": ((_ZERO, "sub_group_size"), 10**12),
    "partition_activations": (("activation_checkpointing", "partition_activations"), False),
    "cpu_checkpointing": (("activation_checkpointing", "cpu_checkpointing"), False),
    "contiguous_memory_optimization": (("activation_checkpointing", "contiguous_memory_optimization"), False),
    "synchronize_checkpoint_boundary": (("activation_checkpointing", "synchronize_checkpoint_boundary"), False),
    "block_size": (("aio", "block_size"), 2**20),
    "queue_depth": (("aio", "queue_depth"), 8),
    "single_submit": (("aio", "single_submit"), False),
    "overlap_events": (("aio", "overlap_events"), True),
    "thread_count": (("aio", "thread_count"), 1),
}
"""The strategy's arguments that only tune DeepSpeed, with their places in a config and their defaults."""

# Buffers, overlap, logging and tools for DeepSpeed's own functions. Nothing in them changes an update.
_IDLE = {
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "activation_checkpointing", "aio", "checkpoint"),
    *("steps_per_print", "wall_clock_breakdown", "dump_state", "memory_breakdown", "flops_profiler", "comms_logger"),
    *("tensorboard", "wandb", "comet", "csv_monitor", "timers", "sparse_gradients", "disable_allgather"),
    *("prescale_gradients", "gradient_predivide_factor"),
}
_IDLE_IN_ZERO = {
    *(place[1] for place, _ in ARGUMENTS.values() if place[0] == _ZERO),
    *("round_robin_gradients", "ignore_unused_parameters", "legacy_stage1", "elastic_checkpoint"),
    *(
        "load_from_fp32_weights",
        "memory_efficient_linear",
        "use_multi_rank_bucket_allreduce",
        "zero_hpz_partition_size",
    ),
    *("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold", "max_live_parameters"),
    *("max_reuse_distance", "gather_16bit_weights_on_model_save", "gather_fp16_weights_on_model_save"),
    *("cpu_offload_use_pin_memory", "module_granularity_threshold"),
}
_IDLE_IN_FP16 = {"hysteresis", "consecutive_hysteresis", "min_loss_scale", "auto_cast"}
_BATCH_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu")
_HONOURED = (_ZERO, "fp16", "bf16", "bfloat16", "optimizer", "scheduler", "gradient_clipping")
_HONOURED += ("gradient_accumulation_steps", *_BATCH_SIZES)  # type: ignore[assignment]
_HONOURED_IN_ZERO = ("stage", "offload_optimizer", "offload_param", "cpu_offload", "cpu_offload_params")
_HONOURED_IN_FP16 = ("enabled", "loss_scale", "initial_scale_power", "loss_scale_window")


def load_config(given: Any) -> dict[str, Any]:
    """A dict itself, so that later changes to it count, or what a JSON file holds."""
    if isinstance(given, dict):
        return given
    if isinstance(given, Mapping):  # such as OmegaConf's
        return {key: load_config(value) if isinstance(value, Mapping) else value for key, value in given.items()}
    if not isinstance(given, str | os.PathLike):
        raise MisconfigurationException(f"config={given!r} is not valid. Give a dict, or the path of a JSON file.")
    try:
        config = json.loads(Path(given).read_bytes())
    except OSError as error:
        raise MisconfigurationException(f"The DeepSpeed config {given} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise MisconfigurationException(f"The DeepSpeed config {given} is not valid JSON: {error}.") from error
    if not isinstance(config, dict):
        raise MisconfigurationException(f"The DeepSpeed config {given} has to hold one JSON object.")
    return config


@dataclass(frozen=True)
class Settings:
    """What a config asks for. `None` leaves a setting to the Trainer.

    Attributes:
        idle: The names of the settings that have no effect.
    """

    stage: int
    offloads: bool
    pins_memory: bool
    precision: str | None
    refused_precisions: tuple[str, ...]
    fp16: Mapping[str, Any]
    optimizer: Mapping[str, Any] | None
    scheduler: Mapping[str, Any] | None
    clipping: float | None
    accumulation: int | None
    idle: tuple[str, ...]


def read_config(config: Mapping[str, Any], world_size: int) -> Settings:
    """Raise for a setting that cannot be honoured."""
    given_zero = config.get(_ZERO)
    zero = {"stage": int(given_zero)} if isinstance(given_zero, bool) else section(config, _ZERO)
    fp16 = section(config, "fp16")
    bf16 = section(config, "bf16") or section(config, "bfloat16")
    idle = [
        *_idle_in(config, "", _HONOURED, _IDLE),
        *_idle_in(zero, f"{_ZERO}.", _HONOURED_IN_ZERO, _IDLE_IN_ZERO),
        *_idle_in(fp16, "fp16.", _HONOURED_IN_FP16, _IDLE_IN_FP16),
        *_idle_in(bf16, "bf16.", ("enabled",), {"immediate_grad_update", "check_grad_overflow"}),
    ]
    stage = zero.get("stage", 0)
    if type(stage) is not int or not 0 <= stage <= 3:
        raise MisconfigurationException(f"{_ZERO}.stage={stage!r} is not valid. Give 0, 1, 2 or 3.")

    offloads = bool(zero.get("cpu_offload")) or (stage == 3 and bool(zero.get("cpu_offload_params")))
    pins_memory = False
    for name in ("offload_optimizer", "offload_param"):
        offload = section(zero, name)
        device = offload.get("device", "none")
        if device not in ("cpu", "none"):
            raise refusal(f"{_ZERO}.{name}.device={device!r}", "Offload to 'cpu', or use more devices.")
        if device == "cpu" and (stage == 3 or (stage > 0 and name == "offload_optimizer")):
            offloads = True
            pins_memory |= bool(offload.get("pin_memory"))
            idle += [f"{_ZERO}.{name}.{key}" for key in offload if key not in ("device", "pin_memory")]
        elif device == "cpu":
            idle.append(f"{_ZERO}.{name}")

    halves = {"16": fp16.get("enabled"), "bf16": bf16.get("enabled")}
    if all(halves.values()):
        raise MisconfigurationException("The DeepSpeed config enables both fp16 and bf16. Choose one.")
    accumulation = _accumulation(config, world_size)
    if not all(number(config, name) for name in _BATCH_SIZES):
        idle += [name for name in _BATCH_SIZES if number(config, name)]
    return Settings(
        stage=stage,
        offloads=offloads and stage > 0,
        pins_memory=pins_memory,
        precision=next((name for name, is_on in halves.items() if is_on), None),
        refused_precisions=tuple(name for name, is_on in halves.items() if is_on is False),
        fp16=fp16,
        optimizer=section(config, "optimizer") or None,
        scheduler=section(config, "scheduler") or None,
        clipping=number(config, "gradient_clipping"),
        accumulation=accumulation,
        idle=tuple(idle),
    )


def section(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Without the values `"auto"`, which leave a setting to the framework."""
    given = config.get(name) or {}
    if not isinstance(given, Mapping):
        raise MisconfigurationException(f"In the DeepSpeed config, {name}={given!r} is not valid. Give a dict.")
    return {key: value for key, value in given.items() if value != "auto"}


def number(config: Mapping[str, Any], name: str) -> Any:
    """It is `None` if the setting is left out."""
    value = config.get(name)
    if value is None or value == "auto":
        return None
    if type(value) not in (int, float) or not value >= 0:
        raise MisconfigurationException(
            f"In the DeepSpeed config, {name}={value!r} is not valid. Give a number from 0."
        )
    return value


def refusal(setting: str, advice: str) -> MisconfigurationException:
    """The error for a setting that would change the result, or that the run could not do without."""
    return MisconfigurationException(f"Fulmen cannot honour the DeepSpeed setting {setting}. {advice}")


def _idle_in(settings: Mapping[str, Any], prefix: str, honoured: tuple[str, ...], idle: set[str]) -> Iterator[str]:
    for key, value in settings.items():
        name = str(key).removeprefix("stage3_")
        is_off = not value or (isinstance(value, Mapping) and value.get("enabled") is False)
        if name in idle and isinstance(value, Mapping):
            yield from (f"{prefix}{key}.{inner}" for inner in value)
        elif name in idle:
            yield f"{prefix}{key}"
        elif name not in honoured and not is_off:
            raise refusal(f"{prefix}{key}", f"Remove it.{nearest(key, [*honoured, *idle])}")


def _accumulation(config: Mapping[str, Any], world_size: int) -> int | None:
    given = number(config, "gradient_accumulation_steps")
    total, of_rank = (number(config, name) for name in _BATCH_SIZES)
    steps = given
    if total and of_rank:
        steps = total / (of_rank * world_size)
    if steps is not None and (steps < 1 or steps != int(steps) or given not in (None, steps)):
        raise MisconfigurationException(
            "In the DeepSpeed config, gradient_accumulation_steps has to be a whole number from 1, and "
            f"train_batch_size its product with train_micro_batch_size_per_gpu and the {world_size} rank(s)."
        )
    return None if steps is None else int(steps)
