"""Accelerators: the kinds of device."""

from .compat.modules import add_deep_paths
from .plugins.accelerators import Accelerator, AcceleratorRegistry, CPUAccelerator, CUDAAccelerator, MPSAccelerator
from .utils.helpers import find_usable_cuda_devices

__all__ = [
    "Accelerator",
    "AcceleratorRegistry",
    "CPUAccelerator",
    "CUDAAccelerator",
    "MPSAccelerator",
    "find_usable_cuda_devices",
]

add_deep_paths(__name__)
