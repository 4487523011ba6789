"""Helpers for training code."""

from .errors import MisconfigurationException
from .messages import rank_zero_info, rank_zero_only, rank_zero_warn
from .plugins.random_state import isolate_rng
from .plugins.storage import get_filesystem
from .strategies.transfer import move_data_to_device
from .trainer.compat.modules import add_deep_paths
from .trainer.data.combined import CombinedLoader
from .trainer.helpers import (
    garbage_collection_cuda,
    grad_norm,
    is_oom_error,
    is_picklable,
    recursive_detach,
    suggested_max_num_workers,
)
from .trainer.hparams import AttributeDict, HyperparametersMixin
from .trainer.optimizers import LightningOptimizer
from .trainer.summary import summarize
from .trainer.throughput import Throughput, measure_flops

__all__ = [
    "AttributeDict",
    "CombinedLoader",
    "HyperparametersMixin",
    "LightningOptimizer",
    "MisconfigurationException",
    "Throughput",
    "garbage_collection_cuda",
    "get_filesystem",
    "grad_norm",
    "is_oom_error",
    "is_picklable",
    "isolate_rng",
    "measure_flops",
    "move_data_to_device",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
    "recursive_detach",
    "suggested_max_num_workers",
    "summarize",
]

add_deep_paths(__name__)
