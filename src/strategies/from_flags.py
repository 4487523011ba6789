"""Turning `accelerator`, `devices`, `strategy`, `precision` and `plugins` into one configured strategy."""

import os
from typing import Any

import torch

from ..errors import MisconfigurationException
from ..integrations.torch_internals import require
from ..parallel.fsdp.units import check_policy
from ..parallel.plan import LanguageModelPlan
from ..plugins.accelerators import Accelerator, AcceleratorRegistry, CUDAAccelerator
from ..plugins.environments import ClusterEnvironment, detect_environment
from ..plugins.io.checkpoint_io import CheckpointIO
from ..plugins.precision import Precision, full_precision_name
from ..utils.messages import is_interactive, unknown_choice
from .plugin_rules import adapt_precision, check_checkpoint_io, precision_named
from .registry import StrategyRegistry
from .single_device import SingleDeviceStrategy
from .strategy import Strategy


def build_strategy(
    accelerator: str | Accelerator = "auto",
    strategy: str | Strategy = "auto",
    devices: Any = "auto",
    num_nodes: int = 1,
    precision: str | int | Precision | None = None,
    plugins: Any = None,
    sync_batchnorm: bool = False,
    activation_checkpointing: Any = None,
) -> Strategy:
    """The strategy that these flags of the Trainer describe, with its devices and plugins in place."""
    require("Training")
    if isinstance(plugins, list | tuple):
        plugins = list(plugins)
    elif plugins is None:
        plugins = []
    else:
        plugins = [plugins]
    if isinstance(precision, Precision):
        plugins = [*plugins, precision]
        precision = None
    for plugin in plugins:
        if not isinstance(plugin, Precision | CheckpointIO | ClusterEnvironment):
            raise MisconfigurationException(
                f"plugins holds {plugin!r}, but takes only objects of Precision, CheckpointIO and ClusterEnvironment."
            )
    chosen = _named_strategy(strategy)
    own_devices = chosen.parallel_devices if chosen else []
    accelerator = _accelerator(accelerator, chosen, own_devices)
    environment = _only(ClusterEnvironment, plugins, chosen and chosen.cluster_environment) or detect_environment()
    if devices == "auto" and isinstance(chosen, SingleDeviceStrategy) and not own_devices and not environment.layout():
        devices = 1
    found, num_nodes = _devices(accelerator, devices, num_nodes, own_devices, environment)

    if chosen is None:
        is_single = len(found) == 1 and num_nodes == 1
        chosen = StrategyRegistry.get("single_device" if is_single else "ddp_fork" if is_interactive() else "ddp")
    chosen.accelerator = accelerator
    chosen.sync_batchnorm = sync_batchnorm
    if activation_checkpointing is not None and activation_checkpointing is not False:
        _set_recomputing(chosen, activation_checkpointing)
    chosen.configure(found, num_nodes, environment)
    own_io = chosen.checkpoint_io if chosen.has_own_checkpoint_io else None
    chosen.checkpoint_io = _only(CheckpointIO, plugins, own_io) or chosen.checkpoint_io
    check_checkpoint_io(chosen)
    chosen.precision_plugin = _precision(precision, plugins, chosen)
    adapt_precision(chosen)
    return chosen


def set_language_model_flags(
    strategy: Strategy, fused_loss: Any, skip_padding: Any, fixed_shapes: bool = False
) -> None:
    """Those of the Trainer and of Fabric."""
    for name, value in (("fused_loss", fused_loss), ("skip_padding", skip_padding)):
        if not isinstance(value, bool):
            raise unknown_choice(name, value, (True, False))
    if fused_loss or skip_padding:
        require("fused_loss or skip_padding")
    strategy.language_model_plan = LanguageModelPlan(fused_loss, skip_padding, fixed_shapes)


def _set_recomputing(strategy: Strategy, policy: Any) -> None:
    if policy is not True:
        check_policy("activation_checkpointing", policy)
    if strategy.activation_checkpointing_policy not in (None, policy):
        raise MisconfigurationException(
            f"activation_checkpointing={policy!r} is given, but {type(strategy).__name__} has a policy of its own. "
            "Set it in one place."
        )
    strategy.activation_checkpointing_policy = policy


def _only(kind: type, plugins: list[Any], of_strategy: Any) -> Any:
    given = list({id(each): each for each in (*plugins, of_strategy) if isinstance(each, kind)}.values())
    if len(given) > 1:
        names = " and ".join(type(each).__name__ for each in given)
        raise MisconfigurationException(
            f"A run has one {kind.__name__}, but {names} were given. Pass one, in one place."
        )
    return given[0] if given else None


def _named_strategy(strategy: Any) -> Strategy | None:
    if isinstance(strategy, Strategy):
        return strategy
    if not isinstance(strategy, str):
        raise MisconfigurationException(
            f"strategy={strategy!r} is not valid. Give a name such as 'auto' or 'ddp', or an object of a Strategy "
            "class."
        )
    if strategy == "auto":
        return None
    named: Strategy = StrategyRegistry.get(strategy.lower())
    return named


def _accelerator(given: Any, strategy: Strategy | None, own_devices: list[torch.device]) -> Accelerator:
    if given == "auto" and strategy is not None and strategy.accelerator is not None:
        given = strategy.accelerator
    elif given == "auto" and own_devices:
        given = own_devices[0].type
    if isinstance(given, Accelerator):
        return given
    names = {"auto": ["cuda", "mps", "cpu"], "gpu": ["cuda", "mps"]}.get(name := str(given).lower(), [name])
    if names[0] not in AcceleratorRegistry and names[0] not in AcceleratorRegistry.names():
        raise unknown_choice("accelerator", given, ["auto", "gpu", *AcceleratorRegistry.names()])
    for accelerator in map(AcceleratorRegistry.get, names):
        if accelerator.is_available():
            return accelerator  # type: ignore[no-any-return]
    raise MisconfigurationException(
        f"accelerator={given!r}, but torch {torch.__version__} finds no such device here. Use accelerator='auto'."
    )


def _devices(
    accelerator: Accelerator, given: Any, num_nodes: int, own: list[torch.device], environment: ClusterEnvironment
) -> tuple[list[torch.device], int]:
    """This node's devices, and the number of nodes."""
    if given == "auto" and own:
        return own, num_nodes
    given, num_nodes = environment.fitted(given, num_nodes)
    if given == "auto":
        given = 1 if is_interactive() else accelerator.auto_device_count()
    ranks_here = (environment.layout() or (1,))[0]
    is_one_each = ranks_here > 1 and given in (ranks_here, str(ranks_here), -1)
    if is_one_each and isinstance(accelerator, CUDAAccelerator) and _sees_only_own_gpu():
        return own or [torch.device("cuda", 0)] * ranks_here, num_nodes
    found = accelerator.get_parallel_devices(accelerator.parse_devices(given))
    if own and (len(own), own[0].type) != (len(found), found[0].type):
        raise MisconfigurationException(
            f"The strategy has the devices {own}, but the Trainer's flags ask for {found}. Choose them in one place."
        )
    return own or found, num_nodes


def _sees_only_own_gpu() -> bool:
    """As under `srun --gpus-per-task=1`, or a wrapper script. Not so where the node's tasks have one GPU in all."""
    is_per_task = "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    is_narrowed = "CUDA_VISIBLE_DEVICES" in os.environ and os.environ.get("SLURM_GPUS_ON_NODE") != "1"
    return torch.cuda.device_count() == 1 and (is_per_task or is_narrowed)


def _precision(given: Any, plugins: list[Any], strategy: Strategy) -> Precision:
    plugin: Precision | None = _only(Precision, plugins, strategy.has_own_precision and strategy.precision_plugin)
    if plugin is None:
        return precision_named(full_precision_name(32 if given is None else given), strategy)
    if given is not None and full_precision_name(given) != plugin.precision:
        raise MisconfigurationException(
            f"precision={given!r} contradicts the plugin {type(plugin).__name__}, which is {plugin.precision!r}. "
            "Remove the flag."
        )
    return plugin
