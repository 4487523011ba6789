"""Turning `accelerator`, `devices`, `strategy`, `precision` and `plugins` into one configured strategy."""

from typing import Any

import torch

from ..errors import MisconfigurationException
from ..plugins.accelerators import Accelerator, AcceleratorRegistry
from ..plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment, detect_environment
from ..plugins.io.checkpoint_io import CheckpointIO
from ..plugins.precision import Precision, full_precision_name
from ..utils.messages import is_interactive, unknown_choice
from .registry import StrategyRegistry
from .strategy import Strategy


def build_strategy(
    accelerator: Any = "auto",
    strategy: Any = "auto",
    devices: Any = "auto",
    num_nodes: int = 1,
    precision: Any = None,
    plugins: Any = None,
    sync_batchnorm: bool = False,
) -> Strategy:
    """The strategy that these flags of the Trainer describe, with its devices and plugins in place."""
    plugins = list(plugins) if isinstance(plugins, list | tuple) else [] if plugins is None else [plugins]
    if isinstance(precision, Precision):
        plugins, precision = [*plugins, precision], None
    for plugin in plugins:
        if not isinstance(plugin, Precision | CheckpointIO | ClusterEnvironment):
            raise MisconfigurationException(
                f"plugins holds {plugin!r}, but takes only objects of Precision, CheckpointIO and ClusterEnvironment."
            )
    chosen = _named_strategy(strategy)
    own_devices = chosen.parallel_devices if chosen else []
    accelerator = _accelerator(accelerator, chosen, own_devices)
    environment = _only(ClusterEnvironment, plugins, chosen and chosen.cluster_environment)
    detected = environment or detect_environment()
    found, num_nodes = _devices(accelerator, devices, num_nodes, own_devices, detected)
    if environment is None and isinstance(detected, SLURMEnvironment) and detected.world_size() == 1 < len(found):
        detected = LightningEnvironment()  # one task that owns several devices starts its ranks itself

    if chosen is None:
        is_single = len(found) == 1 and num_nodes == 1
        chosen = StrategyRegistry.get("single_device" if is_single else "ddp_fork" if is_interactive() else "ddp")
    chosen.accelerator, chosen.sync_batchnorm = accelerator, sync_batchnorm
    chosen.configure(found, num_nodes, detected)
    own_io = chosen.checkpoint_io if chosen.has_own_checkpoint_io else None
    chosen.checkpoint_io = _only(CheckpointIO, plugins, own_io) or chosen.checkpoint_io
    chosen.check_checkpoint_io()
    chosen.precision_plugin = _precision(precision, plugins, chosen)
    chosen.check_precision(chosen.precision_plugin)
    return chosen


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
    return None if strategy == "auto" else StrategyRegistry.get(strategy.lower())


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
    layout = environment.layout()
    if given == "auto" and own:
        return own, num_nodes
    if given == "auto" and layout is not None:
        given, num_nodes = layout[0], layout[1] if num_nodes == 1 else num_nodes
    elif given == "auto":
        given = 1 if is_interactive() else accelerator.auto_device_count()
    found = accelerator.get_parallel_devices(accelerator.parse_devices(given))
    if own and (len(own), own[0].type) != (len(found), found[0].type):
        raise MisconfigurationException(
            f"The strategy has the devices {own}, but the Trainer's flags ask for {found}. Choose them in one place."
        )
    return own or found, num_nodes


def _precision(given: Any, plugins: list[Any], strategy: Strategy) -> Precision:
    plugin: Precision | None = _only(Precision, plugins, strategy.has_own_precision and strategy.precision_plugin)
    if plugin is None:
        return strategy.precision_named(full_precision_name(32 if given is None else given))
    if given is not None and full_precision_name(given) != plugin.precision:
        raise MisconfigurationException(
            f"precision={given!r} contradicts the plugin {type(plugin).__name__}, which is {plugin.precision!r}. "
            "Remove the flag."
        )
    return plugin
