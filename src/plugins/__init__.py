"""Precision, checkpoint I/O and cluster environments: the parts that `Trainer(plugins=...)` takes."""

from .checkpoint_io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from .environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment
from .fsdp_precision import FSDPPrecision, ShardedScaler
from .precision import DoublePrecision, HalfPrecision, MixedPrecision, Precision, register_precision

__all__ = [
    "AsyncCheckpointIO",
    "CheckpointIO",
    "ClusterEnvironment",
    "DoublePrecision",
    "FSDPPrecision",
    "HalfPrecision",
    "LightningEnvironment",
    "MixedPrecision",
    "Precision",
    "SLURMEnvironment",
    "ShardedScaler",
    "TorchCheckpointIO",
    "TorchElasticEnvironment",
    "register_precision",
]
