"""Accelerators: the kinds of device."""

from .plugins.accelerators import Accelerator, AcceleratorRegistry, CPUAccelerator, CUDAAccelerator, MPSAccelerator
from .trainer.compat.modules import add_deep_paths
from .trainer.helpers import find_usable_cuda_devices

__all__ = [
    "Accelerator",
    "AcceleratorRegistry",
    "CPUAccelerator",
    "CUDAAccelerator",
    "MPSAccelerator",
    "find_usable_cuda_devices",
]

add_deep_paths(__name__)
