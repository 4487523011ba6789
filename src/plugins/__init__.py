"""Precision, checkpoint I/O and cluster environments: the parts that `Trainer(plugins=...)` takes."""

from ..integrations.grad_scaler import ShardedScaler
from .environments import (
    ClusterEnvironment,
    KubeflowEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from .io.checkpoint_io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from .precision import DoublePrecision, HalfPrecision, MixedPrecision, Precision, register_precision
from .precision.fsdp import FSDPPrecision

__all__ = [
    "AsyncCheckpointIO",
    "CheckpointIO",
    "ClusterEnvironment",
    "DoublePrecision",
    "FSDPPrecision",
    "HalfPrecision",
    "KubeflowEnvironment",
    "LightningEnvironment",
    "MixedPrecision",
    "Precision",
    "SLURMEnvironment",
    "ShardedScaler",
    "TorchCheckpointIO",
    "TorchElasticEnvironment",
    "register_precision",
]
