"""One process on one device."""

import torch

from ..plugins.accelerators import Accelerator
from ..plugins.io.checkpoint_io import CheckpointIO
from ..plugins.precision import Precision
from ..plugins.registry import Registry
from .strategy import Strategy


class SingleDeviceStrategy(Strategy):
    """One process on one device.

    Args:
        device: The device. By default the Trainer's `accelerator` and `devices` choose it.
    """

    strategy_name = "single_device"

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        *,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(accelerator, checkpoint_io, precision_plugin, precision=precision)
        if device is not None:
            device = torch.device(device)
            self.root_device = device if device.type == "cpu" else torch.device(device.type, device.index or 0)

    @classmethod
    def register_strategies(cls, strategy_registry: Registry) -> None:
        strategy_registry.register(cls.strategy_name, cls, "One process on one device")
