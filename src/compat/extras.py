"""What Lightning's deep paths have and Fulmen's own code has no use for."""

import contextlib
import functools
import inspect
import math
import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from types import FrameType
from typing import Any, Literal

import torch
from lightning_utilities.core import rank_zero
from lightning_utilities.core.apply_func import apply_to_collection
from lightning_utilities.core.enums import StrEnum
from torch.torch_version import TorchVersion
from torch.utils.data import IterableDataset

from ..data.source import length_of
from ..errors import MisconfigurationException, NotInFulmenError, PossibleUserWarning
from ..plugins.io import serialization
from ..trainer import loading
from ..trainer.callbacks.callback import Callback
from ..trainer.datamodule import LightningDataModule
from ..trainer.metrics.batch_size import batch_lengths
from ..trainer.module import LightningModule
from ..trainer.run import hooks
from ..tuner.trial import holders_of
from ..utils import storage
from ..utils.messages import log, process_rank, rank_zero_only, rank_zero_warn
from ..utils.random_state import seed_all, seed_everything
from ..utils.storage import Path
from .table import ABSENT

LightningEnum = StrEnum
WarningCache = rank_zero.WarningCache
rank_prefixed_message = rank_zero.rank_prefixed_message
num_cuda_devices = torch.cuda.device_count
sized_len = length_of
rank_zero_debug = rank_zero_only(log.debug)
pl_legacy_patch = contextlib.nullcontext  # the old module names in pickles are served anyway
_PRECISION_INPUT = str | int
_LITERAL_WARN = Literal["warn"]


@functools.cache
def absent(name: str) -> type:
    """A class that can be imported, subclassed and asked for in `isinstance`, but not called."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotInFulmenError(f"Fulmen has no {name}. {ABSENT[name]}")

    is_not_here = staticmethod(lambda: False)
    members = {"__new__": refuse, "is_available": is_not_here, "detect": is_not_here}
    return type(name, (), {"__doc__": f"Not in Fulmen. {ABSENT[name]}", "__module__": __name__, **members})


class GradClipAlgorithmType(StrEnum):
    """The values of `gradient_clip_algorithm`."""

    VALUE = "value"
    NORM = "norm"


class LightningDeprecationWarning(DeprecationWarning):
    """The category of `rank_zero_deprecation`."""


def disable_possible_user_warnings(module: str = "") -> None:
    """Hide the warnings of the category `PossibleUserWarning`."""
    warnings.filterwarnings("ignore", category=PossibleUserWarning, module=module)


def rank_zero_deprecation(message: str, stacklevel: int | None = None) -> None:
    """Warn on rank zero that something is deprecated."""
    rank_zero_warn(message, LightningDeprecationWarning, stacklevel)


def is_cuda_available() -> bool:
    """Whether there is a GPU."""
    return num_cuda_devices() > 0


def convert_inf(x: float | None) -> float | None:
    """A bar's length as tqdm takes it."""
    return x if x is not None and math.isfinite(x) else None


def has_len(dataloader: object) -> bool:
    """Whether the loader knows its length."""
    return length_of(dataloader) is not None


def has_iterable_dataset(dataloader: object) -> bool:
    """Whether the loader reads an `IterableDataset`."""
    return isinstance(getattr(dataloader, "dataset", None), IterableDataset)


def extract_batch_size(batch: Any) -> int:
    """The length of the batch's first tensor."""
    for length in batch_lengths(batch):
        return length
    raise MisconfigurationException(f"This {type(batch).__name__} holds no tensor to tell the batch size from.")


def is_overridden(method_name: str, instance: object = None, parent: type | None = None) -> bool:
    """Whether a module, data module or callback has its own version of a method."""
    bases = (LightningModule, LightningDataModule, Callback)
    parent = parent or next((base for base in bases if isinstance(instance, base)), None)
    if parent is None and instance is not None:
        raise MisconfigurationException(f"Pass the parent class to compare this {type(instance).__name__} with.")
    return parent is not None and hooks.is_overridden(method_name, instance, parent)


def lightning_hasattr(model: LightningModule, attribute: str) -> bool:
    """Whether the module, its data module or their hyperparameters have this setting."""
    return bool(holders_of(model, attribute))


def get_init_args(frame: FrameType) -> dict[str, Any]:
    """The arguments of the `__init__` that is running in this frame."""
    names, _, keywords, local = inspect.getargvalues(frame)
    if frame.f_code.co_name != "__init__":
        return {}
    return {name: local[name] for name in names[1:] if name in local} | dict(local.get(keywords or "", {}))


def reset_seed() -> None:
    """Seed again as `seed_everything` last did, if it was called."""
    if "PL_GLOBAL_SEED" in os.environ:
        seed_everything(workers=os.environ.get("PL_SEED_WORKERS") == "1", verbose=False)


def pl_worker_init_function(worker_id: int, rank: int | None = None) -> None:
    """A `worker_init_fn` that gives each worker of each rank a stream of its own in torch, NumPy and `random`."""
    seed_all(torch.initial_seed(), worker_id, process_rank() if rank is None else rank)


def load_hparams_from_yaml(config_yaml: Path, use_omegaconf: bool = True) -> Any:
    """The hyperparameters in a file: as an OmegaConf config, if that is installed and can hold them."""
    if not storage.exists(config_yaml):
        rank_zero_warn(f"There is no file {config_yaml}, so there are no hyperparameters.")
        return {}
    hparams = loading.read_hparams_file(config_yaml)
    if use_omegaconf and find_spec("omegaconf"):
        omegaconf = import_module("omegaconf")
        with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
            return omegaconf.OmegaConf.create(hparams)
    return hparams


def migrate_checkpoint(checkpoint: dict[str, Any], target_version: str | None = None) -> tuple[dict[str, Any], Any]:
    """The checkpoint and its migrations: none, as Fulmen reads those from Lightning 1.6 on as they are."""
    written = TorchVersion(checkpoint.get("pytorch-lightning_version", "2"))
    if written < "1.6" and written < (target_version or "2"):
        raise NotInFulmenError(
            f"This checkpoint is from Lightning {written}. Its state_dict loads as it is; to resume from it, first "
            "upgrade it with Lightning's utilities.upgrade_checkpoint."
        )
    return checkpoint, {}


def _load(path_or_url: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
    if hasattr(path_or_url, "read"):
        return serialization.load_stream(path_or_url, repr(path_or_url), map_location, weights_only)
    return serialization.load(path_or_url, map_location, weights_only)


def _lazy_load(filename: Path) -> Any:
    return torch.load(filename, map_location="cpu", mmap=True, weights_only=True)


def _materialize_tensors(collection: Any) -> Any:
    return apply_to_collection(collection, torch.Tensor, torch.Tensor.clone)


def _load_from_checkpoint(
    cls: type,
    checkpoint_path: Any,
    map_location: Any = None,
    hparams_file: Path | None = None,
    strict: bool | None = None,
    weights_only: bool | None = None,
    **kwargs: Any,
) -> Any:
    if issubclass(cls, LightningDataModule):
        return loading.load_datamodule(cls, checkpoint_path, map_location, hparams_file, weights_only, kwargs)
    return loading.load_module(cls, checkpoint_path, map_location, hparams_file, strict, weights_only, kwargs)
