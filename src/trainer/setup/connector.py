"""The object of Lightning's from which libraries read what hardware the flags have come to."""

from typing import Any

import torch

from ...plugins.accelerators import AcceleratorRegistry
from ...strategies import build_strategy


class AcceleratorConnector:
    """Libraries build one to learn what `accelerator="auto"` and `devices="auto"` come to."""

    def __init__(
        self,
        devices: Any = "auto",
        num_nodes: int = 1,
        accelerator: Any = "auto",
        strategy: Any = "auto",
        plugins: Any = None,
        precision: Any = None,
        sync_batchnorm: bool = False,
    ) -> None:
        self.strategy = build_strategy(accelerator, strategy, devices, num_nodes, precision, plugins, sync_batchnorm)

    @property
    def accelerator(self) -> Any:
        return self.strategy.accelerator

    @property
    def is_distributed(self) -> bool:
        return self.strategy.distributed_sampler_kwargs is not None or len(self._parallel_devices) > 1

    @property
    def _parallel_devices(self) -> list[torch.device]:
        return self.strategy.parallel_devices

    @property
    def _accelerator_flag(self) -> Any:
        names = (name for name, entry in AcceleratorRegistry.items() if entry["accelerator"] is type(self.accelerator))
        return next(names, self.accelerator)

    @property
    def _devices_flag(self) -> Any:
        devices = self._parallel_devices
        if devices[0].index is None:
            return len(devices)
        return [device.index for device in devices]
