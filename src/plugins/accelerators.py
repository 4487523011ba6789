"""Accelerators: which kinds of device exist, and what `devices=` means for each."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from ..errors import MisconfigurationException
from ..utils.messages import import_extra
from .cuda_graphs import CudaGraphs
from .registry import Registry

Devices = list[int] | str | int


class Accelerator(ABC):
    """A kind of device."""

    @staticmethod
    @abstractmethod
    def is_available() -> bool:
        """Whether this machine has such a device."""

    @staticmethod
    @abstractmethod
    def auto_device_count() -> int:
        """How many devices `devices="auto"` stands for."""

    @staticmethod
    @abstractmethod
    def parse_devices(devices: Devices) -> Any:
        """Check the value of `devices=`, and return it in the form that `get_parallel_devices` takes."""

    @staticmethod
    @abstractmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        """One device for each process on this machine."""

    def setup_device(self, device: torch.device) -> None:
        """Make `device` this process's own."""

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        """Figures on the device's state, such as memory in use."""
        return {}

    def graphs(self, device: torch.device) -> CudaGraphs | None:
        """What captures and replays work on this device, if anything can."""
        return None

    def teardown(self) -> None:
        """Called when a run ends."""


def _count_or_indices(devices: object) -> int | list[int]:
    """Read `2`, `"2"`, `-1`, `"0,1"`, `"1,"` and `[0, 1]`."""
    parsed = devices
    try:
        if isinstance(devices, str):
            text = devices.strip("[] ")
            is_list = "," in text or "[" in devices
            parsed = [int(part) for part in text.split(",") if part.strip()] if is_list else int(text)
        elif hasattr(devices, "__iter__"):
            parsed = list(devices)
    except ValueError:
        pass
    if isinstance(parsed, list):
        if parsed and all(type(index) is int and index >= 0 for index in parsed) and len(set(parsed)) == len(parsed):
            return parsed
    elif type(parsed) is int and (parsed > 0 or parsed == -1):
        return parsed
    raise MisconfigurationException(
        f"devices={devices!r} is not valid. Give a count such as 2, distinct indices such as [0, 1] or '0,1', "
        "-1 for all devices, or 'auto'."
    )


def _indices(devices: Devices, present: int, kind: str) -> list[int]:
    parsed = _count_or_indices(devices)
    if isinstance(parsed, list):
        indices = parsed
    else:
        indices = list(range(present if parsed == -1 else parsed))
    if not indices or max(indices) >= present:
        raise MisconfigurationException(
            f"devices={devices!r} asks for more than the {present} {kind} device(s) that this process sees. "
            "Ask for fewer, or use devices='auto'."
        )
    return indices


def get_cpu_stats() -> dict[str, float]:
    """How much of the host's memory, processors and swap is in use, in percent."""
    psutil = import_extra("psutil", "psutil")
    return {
        "cpu_vm_percent": psutil.virtual_memory().percent,
        "cpu_percent": psutil.cpu_percent(),
        "cpu_swap_percent": psutil.swap_memory().percent,
    }


class CPUAccelerator(Accelerator):
    """The CPU. Each "device" is one process, and the processes share the cores."""

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def parse_devices(devices: Devices) -> int:
        parsed = _count_or_indices(devices)
        if isinstance(parsed, list):
            return len(parsed)
        return max(parsed, 1)

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("cpu")] * devices

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        return get_cpu_stats()


class CUDAAccelerator(Accelerator):
    """NVIDIA GPUs."""

    @staticmethod
    def is_available() -> bool:
        return torch.cuda.device_count() > 0  # unlike `torch.cuda.is_available`, this leaves forking possible

    @staticmethod
    def auto_device_count() -> int:
        return torch.cuda.device_count()

    @staticmethod
    def parse_devices(devices: Devices) -> list[int]:
        return _indices(devices, torch.cuda.device_count(), "CUDA")

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("cuda", index) for index in devices]

    def setup_device(self, device: torch.device) -> None:
        torch.cuda.set_device(device)

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        return torch.cuda.memory_stats(device)

    def graphs(self, device: torch.device) -> CudaGraphs:
        return CudaGraphs(device)

    def teardown(self) -> None:
        torch.cuda.empty_cache()


class MPSAccelerator(Accelerator):
    """The GPU of Apple silicon."""

    @staticmethod
    def is_available() -> bool:
        return torch.backends.mps.is_available()

    @staticmethod
    def auto_device_count() -> int:
        return 1

    @staticmethod
    def parse_devices(devices: Devices) -> list[int]:
        return _indices(devices, 1, "MPS")

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("mps", index) for index in devices]


class _AcceleratorRegistry(Registry):
    def available_accelerators(self) -> set[str]:
        """Every registered name."""
        return set(self.names())


AcceleratorRegistry = _AcceleratorRegistry("accelerator", "fulmen.accelerators", "register_accelerators")
AcceleratorRegistry.register("cpu", CPUAccelerator, "The CPU")
AcceleratorRegistry.register("cuda", CUDAAccelerator, "NVIDIA GPUs")
AcceleratorRegistry.register("mps", MPSAccelerator, "The GPU of Apple silicon")
