"""Precision, checkpoint I/O and cluster environments: the parts that `Trainer(plugins=...)` takes."""

from .checkpoint_io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from .environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from .precision import DoublePrecision, HalfPrecision, MixedPrecision, Precision, register_precision

__all__ = [
    "AsyncCheckpointIO",
    "CheckpointIO",
    "ClusterEnvironment",
    "DoublePrecision",
    "HalfPrecision",
    "LightningEnvironment",
    "MixedPrecision",
    "Precision",
    "SLURMEnvironment",
    "TorchCheckpointIO",
    "TorchElasticEnvironment",
    "register_precision",
]
