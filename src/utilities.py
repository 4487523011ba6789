"""Helpers for training code."""

from .compat.modules import add_deep_paths
from .data.combined import CombinedLoader
from .errors import MisconfigurationException
from .plugins.transfer import move_data_to_device
from .trainer.hparams import AttributeDict, HyperparametersMixin
from .trainer.optimizers import LightningOptimizer
from .trainer.profilers.summary import summarize
from .utils.helpers import (
    garbage_collection_cuda,
    grad_norm,
    is_oom_error,
    is_picklable,
    recursive_detach,
    suggested_max_num_workers,
)
from .utils.messages import rank_zero_info, rank_zero_only, rank_zero_warn
from .utils.random_state import isolate_rng
from .utils.storage import get_filesystem
from .utils.throughput import Throughput, measure_flops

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
