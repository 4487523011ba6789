"""Fabric: a training loop of your own, on the Trainer's strategies and precision plugins."""

from .fabric import Fabric
from .loader import FabricDataLoader
from .module import FabricModule
from .monitors import SpikeDetection, ThroughputMonitor
from .optimizer import FabricOptimizer

__all__ = ["Fabric", "FabricDataLoader", "FabricModule", "FabricOptimizer", "SpikeDetection", "ThroughputMonitor"]
